"""How the equations reach PyTorch.

`recurrence`, `head`, `network` and `loop` each hold a `Rule`: a forward and a backward that call
`rnn_layer.equations`. `rule` makes Functions and operators of them, and `routing` picks one.
`replay` takes the Python out of a call that repeats.
"""
