"""A module's layer, or a user's step, as a map of states (..., H), in float64 and without noise."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from rnn_layer import checks, dynamics
from rnn_layer.autograd.ranges import in_range
from rnn_layer.equations import elman
from rnn_layer.kernels import reference
from rnn_layer.nn.elman import ElmanNetwork
from rnn_layer.nn.rnn import RNN
from rnn_layer.trees import FlatStep, leaves, rebuilt

# The Jacobian (..., H, H), or given vectors (..., H, K) its product with them
Jacobian = Callable[[Tensor | None], Tensor]


class System(Protocol):
    def inputs(self, x: Any) -> Any:
        """The user's x for one step, as `linearised` takes it."""

    def constant(self, x: Any, guesses: Tensor) -> Callable[[int], Any]:
        """The same, from one row's x, for any number of rows."""

    def along(self, x: Any, h0: Any) -> tuple[Sequence[Any], Tensor]:
        """The same for each step of a sequence, and the first states."""

    def states(self, name: str, h: Any) -> Tensor: ...

    def carry(self, states: Tensor) -> Any:
        """The inverse of `states`."""

    def dtype_of(self, h: Any) -> torch.dtype: ...

    def without_leak(self) -> "System":
        """A system with the same fixed points, whose residuals no small leak hides."""

    def linearised(self, inputs: Any, h: Tensor) -> tuple[Tensor, Jacobian]:
        """The next states, and the Jacobian there."""


def system_of(subject: Any, layer: int, carry: Any) -> System:
    if isinstance(subject, RNN | ElmanNetwork):
        return _Layer.of(subject, layer)
    if isinstance(subject, nn.RNNBase | nn.RNNCellBase) or not callable(subject):
        advice = ": rnn_layer.convert makes one of it" if type(subject) is nn.RNN else ""
        raise TypeError(
            "expected an RNN or ElmanNetwork of rnn_layer, or a step, but got "
            f"{type(subject).__module__}.{type(subject).__name__}{advice}"
        )
    if not leaves("the carry", carry):
        raise ValueError("a step needs a carry to start from")
    return _Step(subject, carry)


class _Exact(TorchFunctionMode):
    """Widens every tensor to float64, makes normal draws their mean, and drops nothing out."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        if name in ("__get__", "__set__"):
            return function(*args, **kwargs)
        kept = int(name == "__setitem__" or (name.endswith("_") and not name.endswith("__")))
        widened, kwargs = tree_map_only(Tensor, _widened, (args[kept:], kwargs))
        args = *args[:kept], *widened
        if "dropout" in name:
            return args[0]
        if name.startswith(("rand", "normal", "bernoulli", "uniform")):
            with torch.random.fork_rng([]):
                drawn = function(*args, **kwargs)
            if not name.startswith(("randn", "normal")):
                raise ValueError(f"analysis can leave out normal noise and dropout, but not {name}")
            mean = kwargs.get(
                "mean", args[kept] if name.startswith("normal") and args[kept:] else 0
            )
            return (
                drawn.copy_(torch.as_tensor(mean))
                if kept
                else _widened(torch.zeros_like(drawn) + mean)
            )
        return _widened(args[0].double() if function is Tensor.float else function(*args, **kwargs))


def _widened(value: Any) -> Any:
    return value.double() if isinstance(value, Tensor) and value.is_floating_point() else value


class _Layer(NamedTuple):
    weight_ih: Tensor
    bias: Tensor
    weight_hh: Tensor
    leak: Tensor
    g: Callable[[Tensor], Tensor]

    @classmethod
    def of(cls, module: RNN | ElmanNetwork, layer: int) -> "_Layer":
        layers = module.num_layers if isinstance(module, RNN) else 1
        if not 0 <= layer < layers:
            raise ValueError(f"layer {layer} is out of range: it must be from 0 to {layers - 1}")
        if isinstance(module, RNN):
            names = module._all_weights[layer * (1 + module.bidirectional)]
        else:
            names = ["weight_ih", "weight_hh", "bias_h"]
        weight_ih, weight_hh, *biases = (getattr(module, name).double() for name in names)
        zeros, g = (
            weight_hh.new_zeros(module.hidden_size),
            dynamics.function_of(module.nonlinearity),
        )
        leak = checks.leak_in_range(
            module.effective_leak, len(zeros), checks.Precision.of(weight_hh)
        )
        return cls(
            weight_ih, sum(biases, zeros), weight_hh, zeros + (1 if leak is None else leak), g
        )

    def inputs(self, x: Any) -> Tensor:
        count = self.weight_ih.shape[1]
        checks.require_tensor("x", x, self.weight_ih.device)
        if not x.is_floating_point():
            ids = in_range(
                checks.integers("x", x), count - 1, "input id (an x of integers holds ids)"
            )
            return reference.look_up(ids, self.weight_ih, self.bias)
        if x.shape[-1:] != (count,):
            raise RuntimeError(f"x must have shape (..., {count}), but got {tuple(x.shape)}")
        return F.linear(x.double(), self.weight_ih, self.bias)

    def _require_fit(self, x: Tensor, fits: bool, wanted: str) -> None:
        if not fits:
            advice = (
                "" if x.is_floating_point() else ". Integers are ids: for a stimulus, give floats"
            )
            raise RuntimeError(f"expected {wanted}, but x has shape {tuple(x.shape)}{advice}")

    def constant(self, x: Any, guesses: Tensor) -> Callable[[int], Tensor]:
        drive = self.inputs(x)
        self._require_fit(x, drive.dim() == 1, "one input (I,) or one id")
        if guesses.dim() != 2:
            raise RuntimeError(f"guesses must have shape (B, H), but got {tuple(guesses.shape)}")
        return lambda _: drive

    def along(self, x: Any, h0: Any) -> tuple[Sequence[Any], Tensor]:
        drives = self.inputs(x)
        self._require_fit(x, drives.dim() == 3, "floats (T, B, I) or ids (T, B)")
        return drives.unbind(), drives.new_zeros(drives.shape[1:]) if h0 is None else self.states(
            "h0", h0
        )

    def states(self, name: str, h: Any) -> Tensor:
        checks.require_tensor(name, h, self.leak.device)
        if h.shape[-1:] != self.leak.shape:
            raise RuntimeError(
                f"{name} must have shape (..., {len(self.leak)}), but got {tuple(h.shape)}"
            )
        return h.double()

    def carry(self, states: Tensor) -> Tensor:
        return states

    def dtype_of(self, h: Tensor) -> torch.dtype:
        return h.dtype

    def without_leak(self) -> "_Layer":
        return self._replace(leak=torch.ones_like(self.leak))

    def _exact_g(self, s: Tensor) -> Tensor:
        with _Exact():  # on rows of units, as in the layer
            return self.g(s.reshape(-1, s.shape[-1]).clone()).view(s.shape)

    def linearised(self, inputs: Tensor, h: Tensor) -> tuple[Tensor, Jacobian]:
        try:
            torch.broadcast_shapes(inputs.shape, h.shape)
        except RuntimeError:
            raise RuntimeError(
                f"x has inputs for {tuple(inputs.shape[:-1])} rows, but there are "
                f"{tuple(h.shape[:-1])} states. An x of integers holds ids"
            ) from None
        following, s, _, _ = elman.step(h, inputs, self.weight_hh, self._exact_g, self.leak)

        def jacobian(vectors: Tensor | None) -> Tensor:
            has_history = s.requires_grad
            with torch.inference_mode(False), torch.enable_grad():
                at = s if has_history else s.clone().requires_grad_()
                a = self._exact_g(at) + 0 * at
                (slope,) = torch.autograd.grad(a.sum(), at, create_graph=has_history)
            slope, kept = (self.leak * slope).unsqueeze(-1), 1 - self.leak
            if vectors is None:
                return torch.diag(kept) + slope * self.weight_hh
            return kept[:, None] * vectors + slope * (self.weight_hh @ vectors)

        return following, jacobian


class _Step:
    def __init__(self, step: Callable[..., Any], like: Any) -> None:
        self.step, self.like = step, like
        self.shapes = [carry.shape[1:] for carry in leaves("the carry", like)]

    def inputs(self, x: Any) -> Any:
        return x

    def constant(self, x: Any, guesses: Tensor) -> Callable[[int], Any]:
        return lambda rows: rebuilt(x, (each.expand(rows, *each.shape) for each in leaves("x", x)))

    def along(self, x: Any, h0: Any) -> tuple[Sequence[Any], Tensor]:
        if isinstance(x, int):
            return [None] * x, self.states("h0", h0)
        steps = zip(*(each.unbind() for each in leaves("x", x)), strict=True)
        return [rebuilt(x, iter(now)) for now in steps], self.states("h0", h0)

    def states(self, name: str, h: Any) -> Tensor:
        carries = leaves(name, h, self.like)
        if len({carry.shape[:1] for carry in carries}) > 1 or not carries[0].dim():
            shapes = [tuple(carry.shape) for carry in carries]
            raise RuntimeError(f"{name} must hold tensors (B, ...) with one B, but got {shapes}")
        return torch.cat([c.reshape(len(c), c.shape[1:].numel()).double() for c in carries], 1)

    def carry(self, states: Tensor) -> Any:
        parts = zip(states.split([s.numel() for s in self.shapes], 1), self.shapes, strict=True)
        return rebuilt(self.like, (part.reshape(len(states), *shape) for part, shape in parts))

    def dtype_of(self, h: Any) -> torch.dtype:
        return leaves("h", h)[0].dtype

    def without_leak(self) -> "_Step":
        return self

    def linearised(self, inputs: Any, h: Tensor) -> tuple[Tensor, Jacobian]:
        keeps_history = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.enable_grad():
            at = h.clone() if h.requires_grad else h.clone().requires_grad_()
            carries = [each.clone() for each in leaves("h", self.carry(at))]
            with _Exact():
                found, _ = FlatStep(self.step, self.like, inputs, None)(
                    carries, leaves("x", inputs)
                )
            following = self.states("the carry", rebuilt(self.like, iter(found))) + 0 * at

        def jacobian(vectors: Tensor | None) -> Tensor:
            # Rows are independent, so one backward pass serves the same unit of all of them.
            if vectors is None:
                seeds = torch.diag(h.new_ones(h.shape[1]))[:, None].expand(-1, *h.shape)
                return _batched_grad(following, at, seeds, keeps_history).transpose(0, 1)
            with torch.enable_grad():  # the transpose of the transpose, which needs no forward mode
                probe = torch.zeros_like(following, requires_grad=True)
                (pulled,) = torch.autograd.grad(following, at, probe, create_graph=True)
            seeds = vectors.expand(len(h), -1, -1).movedim(-1, 0)
            return _batched_grad(pulled, probe, seeds, False).movedim(0, -1)

        return following.detach(), jacobian


def _batched_grad(result: Tensor, source: Tensor, seeds: Tensor, keeps_history: bool) -> Tensor:
    return torch.autograd.grad(
        result, source, seeds, create_graph=keeps_history, is_grads_batched=True
    )[0]
