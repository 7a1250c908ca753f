"""Record a user's step at every call, so that no number, mode or weight goes stale."""

import contextlib
import gc
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import forward_ad

from rnn_layer.programs.builder import Named
from rnn_layer.programs.stand_ins import plain_copy
from rnn_layer.programs.tape import Entry, Recorder, Unsupported
from rnn_layer.programs.translate import (
    LARGEST_INTEGER,
    NUMBERS,
    Refusal,
    Tape,
    Translation,
    translate,
)

Step = Callable[[list[Tensor], list[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]

MOST_TAPES = 1024
_IMPURE = "Steps must be pure: pass what changes through the carry or xs, and return results as y"
_UNSEEN = "code that reads the step's values from outside PyTorch's operators"
_known: dict[tuple[Any, Tape], Translation | str] = {}


class Recorded(NamedTuple):
    named: Named
    dtype: torch.dtype
    given: dict[Any, Tensor]  # its constants and matrices, in that dtype
    following: tuple[Any, ...]  # the shape and dtype of each new carry
    outputs: tuple[Any, ...]


class _Run(NamedTuple):
    tape: Tape
    recorder: Recorder
    following: list[Tensor]  # copies of the new carries, if asked for


def record(
    step: Step,
    author: Any,
    carries: Sequence[Tensor],
    inputs: Sequence[Tensor],
    rows: int,
    widens_half: bool,
) -> Recorded | str:
    """The step as a program, or why the kernels cannot run it. `author` is the user's callable."""
    forward_mode = forward_ad._current_level >= 0
    transformed = forward_mode or torch._C._are_functorch_transforms_active()
    differentiable = forward_mode or torch.is_grad_enabled()

    def run(carries: Sequence[Tensor], is_check: bool = False) -> _Run:
        recorder = Recorder(is_check, transformed)
        given = [plain_copy(tensor) for tensor in (*carries, *inputs)]
        owns = tuple([recorder.add_own(tensor) for tensor in given])
        count, results, backwards = len(carries), ((), ()), ()
        copies: list[Tensor] = []
        try:
            with recorder:
                found = step(given[:count], given[count:])
                with torch._C.DisableTorchFunction():
                    results = recorder.describe(found)
                backwards = recorder.record_backwards()  # type: ignore[assignment]
            copies = [plain_copy(tensor).detach() for tensor in found[0]] if is_check else []
        except Unsupported:
            pass
        except Exception as error:  # if the fault is the step's, the plain loop will raise it
            recorder.refuse(f"a step that raised {error!r} while it was recorded")
        given = found = None  # type: ignore[assignment]
        _require_no_escape(recorder)
        tape = Tape(
            rows, widens_half, differentiable, forward_mode, owns[:count], owns[count:],
            tuple(recorder.entries), backwards, *results, len(recorder.numbers),
        )  # fmt: skip
        return _Run(tape, recorder, copies)

    with _set_apart(transformed, differentiable):
        first = run(carries)
        key = getattr(author, "__code__", type(author)), first.tape
        if (known := _known.get(key)) is None:
            known = _examine(first, lambda values: run(values or carries, True))
            if len(_known) == MOST_TAPES:
                _known.clear()
            _known[key] = known
        if isinstance(known, str):
            return known
        (named, dtype), recorder = known, first.recorder
        numbers = torch.tensor(recorder.numbers, dtype=dtype, device=(*carries, *inputs)[0].device)

    fixed = recorder.fixed
    fixed = list(map(recorder.stand_ins.original, fixed)) if recorder.stand_ins else fixed
    given = {NUMBERS: numbers}
    for name in (*named.constants, *named.matrices):
        if name != NUMBERS:
            tensor = name.of(fixed)
            if tensor.is_complex() or not is_exact(tensor):
                return f"a fixed tensor with complex numbers, or integers past {LARGEST_INTEGER},"
            given[name] = tensor.to(numbers.device, dtype)
    if any(type(n) is int and abs(n) > LARGEST_INTEGER for n in recorder.numbers) and any(
        not (tensor.is_floating_point() or tensor.dtype == torch.bool) for tensor in inputs
    ):
        return f"an integer past {LARGEST_INTEGER}"
    return Recorded(named, dtype, given, first.tape.following, first.tape.outputs)


def is_exact(tensor: Tensor) -> bool:
    """The kernels hold integers as floats, which is exact only for small ones."""
    if tensor.is_floating_point() or tensor.dtype.itemsize <= 2 or not tensor.numel():
        return True
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    with temporarily_clear_interpreter_stack():
        return all(abs(bound.item()) <= LARGEST_INTEGER for bound in tensor.aminmax())


@contextlib.contextmanager
def _set_apart(transformed: bool, differentiable: bool) -> Iterator[None]:
    """Hide the recording from whatever surrounds the call."""
    with contextlib.ExitStack() as stack:
        if transformed:
            stack.enter_context(temporarily_clear_interpreter_stack())
            stack.enter_context(forward_ad._set_fwd_grad_enabled(False))
        if torch.is_inference_mode_enabled():  # which would leave composite operators whole
            stack.enter_context(torch.inference_mode(False))
        if torch.is_grad_enabled() != differentiable:
            stack.enter_context(torch.set_grad_enabled(differentiable))
        # A checkpoint counts what is saved, and a first call is recorded more often than a second.
        if torch._C._autograd._top_saved_tensors_default_hooks(False):
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_detached, _detached))
        yield


def _detached(tensor: Tensor) -> Tensor:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return tensor.detach()


def _require_no_escape(recorder: Recorder) -> None:
    watched = recorder.release()

    def any_alive() -> bool:
        return any(reference() is not None for reference in watched)

    for generation in 1, 2:
        if not any_alive():
            return
        gc.collect(generation)  # a Function's context may hold its own result
    if any_alive():  # or else it is the history of a tensor that was taken for fixed
        recorder.fixed = [tensor.detach() for tensor in recorder.fixed]
        if any_alive():
            raise RuntimeError(f"the step keeps one of its tensors, as in a list. {_IMPURE}")
        recorder.entries.insert(0, Entry("refused", (_UNSEEN,)))


def _examine(first: _Run, run_again: Callable[[Any], _Run]) -> Translation | str:
    """Translate a tape that is new, and make sure that it is all there is to the step."""
    generators = _generators()
    second = run_again(None)
    found = translate(first.tape)
    if not _agree(first, second, found) or generators != _generators():
        raise RuntimeError(
            "the step did something else when it was called again with the same arguments: does "
            f"it keep a counter, or draw from Python's or NumPy's generator? {_IMPURE}"
        )
    if isinstance(found, Refusal):
        line = (second.recorder.lines or {}).get(found.entry)  # type: ignore[arg-type]
        return found.reason + (f" at {line}" if line else "")
    same_dtypes = all(
        old.dtype == new.dtype
        for old, new in zip(first.tape.carries, first.tape.following, strict=True)
    )
    if same_dtypes and not _agree(first, run_again(second.following), found):
        return _UNSEEN
    return found


def _generators() -> tuple[Any, ...]:
    _, words, *place = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), place


def _agree(first: _Run, second: _Run, found: Translation | Refusal) -> bool:
    if first.tape != second.tape or repr(first.recorder.numbers) != repr(second.recorder.numbers):
        return False
    pairs = list(zip(first.recorder.fixed, second.recorder.fixed, strict=True))
    if isinstance(found, Translation):
        names = {*found.named.constants, *found.named.matrices} - {NUMBERS}
        pairs = [pairs[name.number] for name in names]
    return all(
        a is b or a.layout != torch.strided or bool(((a == b) | ((a != a) & (b != b))).all())
        for a, b in pairs
    )
