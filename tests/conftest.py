import pytest
import torch
from hypothesis import HealthCheck, settings

from rnn_layer import plain_loops, use_backend
from rnn_layer.autograd import replay
from rnn_layer.kernels.cpu import products

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

PLACES = [("reference", "cpu"), ("numba", "cpu"), ("auto", "cpu")]
if torch.cuda.is_available():
    PLACES += [("reference", "cuda"), ("triton", "cuda")]


@pytest.fixture(autouse=True)
def _fresh_start(monkeypatch):
    # So that the tests reach our own products on every processor.
    monkeypatch.setattr(products, "PREFERS_BLAS", False)
    monkeypatch.setattr(plain_loops, "MOST_BRIEF_STEPS", 0)  # and the kernels with short calls
    torch.manual_seed(0)
    replay._plans.clear()


@pytest.fixture(params=PLACES, ids="-".join)
def backend(request):
    """Run the test on each back end. On a GPU, new tensors go there by default."""
    name, device = request.param
    torch.set_default_device(None if device == "cpu" else device)
    with use_backend(name):
        yield name
    torch.set_default_device(None)


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def threads():
    """A function that sets torch's thread count until the test ends."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
