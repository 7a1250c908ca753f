"""The equations, each written once, and the autograd Functions that run them on any back end.

`bptt` and `softmax` hold the mathematics. `recurrence`, `head` and `elman` make autograd nodes
of it, and `routing` decides in which form each call reaches PyTorch.
"""
