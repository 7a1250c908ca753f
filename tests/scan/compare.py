import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from rnn_layer import scan
from tests import oracle

TIGHT = {"rtol": 1e-9, "atol": 1e-10}


def floats(results):
    return [t for t in tree_leaves(results) if t is not None and t.is_floating_point()]


def assert_same_results(ours, theirs, learned, **tolerances):
    assert_close(ours, theirs, **tolerances or TIGHT)
    oracle.assert_same_values_and_gradients(
        floats(ours), floats(theirs), learned, **tolerances or TIGHT
    )


def assert_scan_is_the_loop(step, init, xs, learned, segment=None, **options):
    ours, theirs = (
        scan(step, init, xs, segment=segment, **options),
        oracle.scan(step, init, xs, **options),
    )
    assert_same_results(ours, theirs, learned)


def leaves(*shapes):
    return [(torch.randn(shape) / 2).requires_grad_() for shape in shapes]
