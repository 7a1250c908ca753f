"""How the equations reach PyTorch.

`recurrence`, `head`, `network` and `loop` each hold a `Rule`: a forward and a backward, one step away
from `rnn_layer.equations`. `rule` makes Functions and operators of them, and `routing` picks one.
"""
