"""The mathematics, in plain torch and numbered as in docs/derivation.md. This is what runs.

elman.py        one step forward, and one step of (7) and (8) back
bptt.py         those two steps through all of time, and the sums (9) to (12)
softmax.py      the head, (1) to (6)
network.py      the layer and the head together, a segment at a time
activations.py  each named g, with its slope
"""
