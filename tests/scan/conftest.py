import pytest

from rnn_layer import use_backend


@pytest.fixture
def in_kernels():
    """Under a back end chosen by name, a step that falls to the plain loop is an error."""
    with use_backend("numba"):
        yield
