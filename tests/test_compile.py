"""torch.compile, torch.export, the operators beneath them, and ONNX."""

import io

import onnxruntime
import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.export import Dim
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from rnn_layer import RNN, ElmanNetwork, SoftmaxHead, scan, trace, use_backend
from tests import oracle

# Dynamo and opcheck read it themselves.
pytestmark = pytest.mark.filterwarnings("ignore:The .grad attribute")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Tagger(torch.nn.Module):
    def __init__(self, reduction="mean"):
        super().__init__()
        self.rnn = RNN(3, 5, 2, bidirectional=True, leak=torch.nn.Parameter(torch.full((5,), 0.5)))
        self.head = SoftmaxHead(10, 4, reduction=reduction)

    def forward(self, x, targets, lengths):
        output, h_n = self.rnn(x, lengths=lengths, resets=x[..., 0] > 1)
        return self.head(output, targets), h_n


class Network(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.net = ElmanNetwork(3, 5, 4, **options)

    def forward(self, x, targets, lengths):
        return self.net(x, targets, lengths=lengths)


MODELS = {
    "layer and head": Tagger,
    "unreduced": lambda: Tagger("none"),
    "network": Network,
    "segments": lambda: Network(segment=2, leak=0.5),
}


def batch(steps, rows):
    return (
        torch.randn(steps, rows, 3),
        torch.randint(4, (steps, rows)),
        torch.randint(steps + 1, (rows,)),
    )


@pytest.mark.parametrize("name", MODELS)
def test_one_compiled_graph_serves_every_size(name):
    model = MODELS[name]()
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for index, sizes in enumerate([(7, 6), (9, 2), (3, 11)]):
        inputs = batch(*sizes)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            oracle.assert_same_values_and_gradients(
                compiled(*inputs), model(*inputs), list(model.parameters())
            )
    x, targets, lengths = batch(7, 6)
    with pytest.raises(ValueError, match="length 8 "):
        compiled(x, targets, torch.full_like(lengths, 8))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_export_with_free_sizes(name, strict):
    model, steps, rows, file = MODELS[name](), Dim("steps"), Dim("rows"), io.BytesIO()
    shapes = {0: steps, 1: rows}, {0: steps, 1: rows}, {0: rows}
    torch.export.save(
        torch.export.export(model, batch(7, 6), dynamic_shapes=shapes, strict=strict), file
    )
    loaded = torch.export.load(file).module()
    for sizes in (9, 2), (2, 11):
        inputs = batch(*sizes)
        inputs[0].requires_grad_()
        oracle.assert_same_values_and_gradients(loaded(*inputs), model(*inputs), inputs[:1])


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16])
def test_exported_program_refuses_another_dtype(dtype):
    x = torch.randn(50, 8, 30)
    exported = torch.export.export(RNN(30, 50), (x,)).module()
    with pytest.raises(RuntimeError, match="dtype"):
        exported(x.to(dtype))


def test_exported_program_refuses_forward_mode():
    x = torch.randn(4, 2, 3)
    exported = torch.export.export(RNN(3, 5).requires_grad_(False), (x,)).module()
    with pytest.raises(RuntimeError, match="no forward-mode derivative"):
        torch.func.jvp(exported, (x,), (x,))


@pytest.mark.parametrize("name", ["layer and head", "network"])
@pytest.mark.parametrize("transform", ["jvp", "grad", "vmap"])
def test_compiled_transform(name, transform):
    model, (x, *rest) = MODELS[name](), batch(4, 3)

    def loss(x):
        return model(x, *rest)[0]

    run = {
        "jvp": lambda x: torch.func.jvp(loss, (x,), (x.cos(),))[1],
        "grad": torch.func.grad(loss),
        "vmap": lambda x: torch.func.vmap(loss)(torch.stack([x, -x])),
    }[transform]
    assert run(x).abs().max() > 1e-4
    assert_close(torch.compile(run, fullgraph=True, backend="aot_eager")(x), run(x))


@pytest.mark.parametrize(
    "make", [Tagger, lambda: Network(noise_std=0.3), lambda: Network(noise_std=0.3, segment=2)]
)
def test_compiled_with_autocast_and_noise(make):
    model, inputs, results = make(), batch(5, 3), []
    for run in torch.compile(model, fullgraph=True, backend="aot_eager"), model:
        torch.manual_seed(1)
        with torch.autocast("cpu", torch.bfloat16):
            results.append(run(*inputs))
    oracle.assert_same_values_and_gradients(*results, list(model.parameters()))


@pytest.mark.parametrize(
    ("steps", "case", "unrolls"),
    [(1, "", True), (5, "", True), (6, "", False)]
    + [(3, case, False) for case in ("free sizes", "autocast", "noise", "numba", "export")],
)
def test_a_brief_compiled_call_is_plain_torch(steps, case, unrolls, monkeypatch):
    monkeypatch.undo()
    leak = torch.nn.Parameter(torch.full((5,), 0.5))
    rnn = RNN(3, 5, 2, bidirectional=True, leak=leak, noise_std=0.2 * (case == "noise"))
    graphs, results = [], []
    x, hx, lengths = torch.randn(steps, 7, 3), torch.randn(4, 7, 5), torch.arange(7) % (steps + 1)
    x[torch.arange(steps)[:, None] >= lengths] = torch.nan
    keywords = {"lengths": lengths, "resets": torch.rand(steps, 7) < 0.3}

    def backend(graph, _):
        graphs.append(graph.code)
        return make_boxed_func(graph)

    if case == "export":
        compiled = torch.export.export(rnn, (x, hx), keywords).module()
        graphs.append(compiled.code)
    else:
        noting = aot_autograd(fw_compiler=backend)
        compiled = torch.compile(rnn, fullgraph=True, backend=noting, dynamic=case == "free sizes")
    for run in compiled, rnn:
        torch.manual_seed(1)
        with (
            torch.autocast("cpu", torch.float16, case == "autocast"),
            use_backend("numba" if case == "numba" else "auto"),
        ):
            results.append(run(x.requires_grad_(), hx.requires_grad_(), **keywords))
    assert ("rnn_layer.recurrence" not in graphs[0]) == unrolls
    oracle.assert_same_values_and_gradients(*results, [x, hx, *rnn.parameters()])


def test_compiled_step():
    rnn, x, h = RNN(3, 5, 2, leak=0.5), torch.randn(2, 3), torch.randn(2, 2, 5)
    assert_close(torch.compile(rnn.step, fullgraph=True, backend="eager")(x, h), rnn.step(x, h))


def test_compiled_module_follows_use_backend_and_trace(monkeypatch):
    rnn, x = RNN(3, 5), torch.randn(4, 2, 3)
    compiled = torch.compile(rnn, backend="aot_eager")
    expected, _ = compiled(x)
    monkeypatch.setattr("rnn_layer.kernels.cpu.time_loop", None)
    with use_backend("reference"):
        assert_close(compiled(x)[0], expected)
        with trace(rnn) as seen:
            compiled(x)[1].sum().backward()
    assert_close(seen.state_grads[0, -1], torch.ones(2, 5))


class OurCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "rnn_layer":
            self.calls[operator] = args
        return operator(*args, **kwargs or {})


def test_opcheck(backend):
    with OurCalls() as seen:
        for model in Network(noise_std=0.1), Network(segment=2), Tagger("none"):
            model(*batch(4, 3))[0].sum().backward()
        torch.autograd.grad(model(*batch(4, 3))[1].sum(), model.rnn.leak, create_graph=True)
    assert len(seen.calls) == 8
    for operator, arguments in seen.calls.items():
        differentiable = operator._opname in (
            "recurrence",
            "linear_cross_entropy",
            "elman_segments",
        )
        arguments = tree_map_only(
            torch.Tensor,
            lambda t, d=differentiable: t.detach().requires_grad_(d and t.requires_grad),
            arguments,
        )
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


class WithLengths(torch.nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x, hx, lengths):
        return self.module(x, hx=hx, lengths=lengths)


def to_onnx(model, inputs, shapes=None):
    return torch.onnx.export(model.eval(), inputs, dynamic_shapes=shapes, verbose=False).model_proto


def assert_runtime_agrees(proto, model, inputs):
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    feed = {
        given.name: value.numpy() for given, value in zip(session.get_inputs(), inputs, strict=True)
    }
    assert_close(tuple(map(torch.from_numpy, session.run(None, feed))), model(*inputs))


@pytest.mark.parametrize("nonlinearity", oracle.ACTIVATIONS)
def test_onnx_at_other_sizes(nonlinearity):
    model = WithLengths(RNN(3, 5, 2, nonlinearity, batch_first=True, bidirectional=True))
    free = Dim.DYNAMIC

    def inputs(steps, lengths):
        return (
            torch.randn(len(lengths), steps, 3),
            torch.randn(4, len(lengths), 5),
            torch.tensor(lengths),
        )

    proto = to_onnx(model, inputs(7, [7, 2]), ({0: free, 1: free}, {1: free}, {0: free}))
    assert [node.op_type for node in proto.graph.node].count("RNN") == 4
    assert_runtime_agrees(proto, model, inputs(11, [3, 0, 11]))


def test_onnx_with_ids():
    net = ElmanNetwork(6, 5, 4, noise_std=0.1)
    proto = to_onnx(net, (torch.randint(6, (7, 2)),), ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},))
    assert_runtime_agrees(proto, net, (torch.randint(6, (1, 9)),))


class WithResets(WithLengths):
    def forward(self, x, hx, lengths):
        return self.module(x, hx=hx, lengths=lengths, resets=x[..., 0] > 1)


@pytest.mark.parametrize(
    ("wrapper", "options"),
    [
        (WithLengths, {"leak": 0.5}),
        (WithResets, {"leak": torch.nn.Parameter(torch.linspace(0.1, 0.9, 5))}),
        (WithLengths, {"nonlinearity": torch.nn.PReLU(5)}),
        (WithResets, {"nonlinearity": torch.sin}),
        (WithLengths, {"dtype": torch.float64}),
    ],
    ids=["leak", "learned leak and resets", "module", "function and resets", "float64"],
)
def test_onnx_scan_where_the_rnn_node_cannot_serve(wrapper, options):
    model, free = wrapper(RNN(3, 5, bidirectional=True, **options)), Dim.DYNAMIC

    def inputs(steps, lengths):
        x, hx = torch.randn(steps, len(lengths), 3), torch.randn(2, len(lengths), 5)
        return x.to(options.get("dtype")), hx.to(options.get("dtype")), torch.tensor(lengths)

    proto = to_onnx(model, inputs(7, [7, 2]), ({0: free, 1: free}, {1: free}, {0: free}))
    assert [node.op_type for node in proto.graph.node].count("Scan") == 2
    assert_runtime_agrees(proto, model, inputs(11, [3, 0, 11]))


@pytest.mark.filterwarnings("ignore:Exporting a model while it is in training mode")
def test_onnx_refuses_noise_by_name():
    with pytest.raises(torch.onnx.OnnxExporterError, match="cannot express noise_std"):
        torch.onnx.export(RNN(3, 5, noise_std=0.1), (torch.randn(4, 2, 3),), verbose=False)


class Scanning(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.recurrent, self.rate = torch.nn.Linear(3, 3), 0.3

    def forward(self, x, lengths):
        def step(carry, u):
            v = carry["v"] + self.rate * (self.recurrent(carry["v"].tanh()) + u - carry["v"])
            return {"v": v, "mean": 0.9 * carry["mean"] + v}, v

        start = {"v": torch.zeros_like(x[0]), "mean": torch.zeros_like(x[0])}
        last, vs = scan(step, start, x * 2, lengths=lengths, reverse=True)
        return vs.sin(), last["mean"]


def test_compiled_scan_is_not_unrolled():
    model, graphs = Scanning(), []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    for model.rate, sizes in (0.3, (40, 6)), (0.6, (50, 2)):
        inputs = batch(*sizes)[::2]
        with use_backend("numba"):
            oracle.assert_same_values_and_gradients(
                compiled(*inputs), model(*inputs), list(model.parameters())
            )
    assert 0 < max(len(graph.graph.nodes) for graph in graphs) < 25


def test_exported_scan_has_free_sizes():
    model, free = Scanning().eval(), Dim.DYNAMIC
    shapes, inputs = ({0: free, 1: free}, {0: free}), batch(11, 4)[::2]
    program = torch.export.export(model, batch(7, 6)[::2], dynamic_shapes=shapes)
    assert_close(program.module()(*inputs), model(*inputs))
    proto = to_onnx(model, batch(7, 6)[::2], shapes)
    assert [node.op_type for node in proto.graph.node].count("Scan") == 1
    assert_runtime_agrees(proto, model, inputs)


@pytest.mark.parametrize(
    ("g", "whole"), [(torch.nn.functional.gelu, True), (torch.nn.PReLU(5), False)]
)
def test_compiled_with_a_callable(g, whole):
    rnn, x = RNN(3, 5, nonlinearity=g), torch.randn(4, 2, 3)
    compiled = torch.compile(rnn, fullgraph=whole, backend="aot_eager")
    with use_backend("numba"):
        oracle.assert_same_values_and_gradients(compiled(x), rnn(x), list(rnn.parameters()))
    assert_close(torch.export.export(rnn, (x,)).module()(x), rnn(x))


def test_trace_around_a_compiled_training_step():
    rnn, x = RNN(3, 5), torch.randn(12, 2, 3)

    def train():
        rnn(x)[0].square().sum().backward()

    results = []
    for run in train, torch.compile(train, backend="aot_eager"):
        with trace(rnn) as seen:
            run()
        results.append((seen.state_grads, rnn.weight_hh_l0.grad))
        rnn.zero_grad()
    assert_close(*results)


@pytest.mark.parametrize("segment", [None, 5])
def test_compiled_autograd(segment):
    net, ids = ElmanNetwork(4, 5, 4, segment=segment), torch.randint(4, (12, 2))
    expected, (loss, _) = (
        torch.autograd.grad(net(ids, ids)[0], list(net.parameters())),
        net(ids, ids),
    )
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()
    assert_close([parameter.grad for parameter in net.parameters()], list(expected))
