"""Note the allocations, operators and launches of a piece of Python, and write them as a function.

The function does the same work on any tensors of the same shapes and strides, with none of the
checking and planning in between.
"""

import array
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

LARGE_BYTES = 2 << 20
_empty_strided_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
_ALLOCATIONS = "empty", "new_empty", "empty_like", "empty_strided", "new_empty_strided"


class _Active(threading.local):
    script: "Script | None" = None


active = _Active()


class Differs(Exception):
    """A script has met other values than those that it was written for."""


def repeated(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that reads a tensor's values: a script calls it, and needs the same answer."""

    @functools.wraps(function)
    def run(*arguments: Any) -> Any:
        return (
            function(*arguments)
            if active.script is None
            else active.script.call(function, arguments)
        )

    return run


def forbid() -> None:
    """The code that is running cannot be replayed."""
    if active.script is not None:
        active.script.is_complete = False


class _Line(NamedTuple):
    text: str  # root n is vn; empty for an allocation
    reads: set[int]
    makes: Sequence[int] = ()  # if it is there only for these


class Script(TorchDispatchMode):
    """A *root* is the first tensor that was seen on a storage. All others are views of roots."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __init__(self) -> None:
        self.is_complete, self.is_random, self.bytes = True, False, 0
        self._roots: list[Tensor] = []  # alive, so that no address is used again
        self._numbers: dict[int, int] = {}  # by the address of the storage
        self._lines: list[_Line] = []
        self._blank: set[int] = set()  # roots that were merely allocated
        self._viewed: set[int] = set()  # roots that an operator reads, so that their shape matters
        self._names: dict[str, Any] = {"array": array.array, "Differs": Differs}
        self._workspaces: dict[int, Tensor] = {}

    def __enter__(self) -> "Script":
        torch._C._push_on_torch_dispatch_stack(self)  # unseen by `routing`, which reads the flags
        active.script = self
        return self

    def __exit__(self, *_: Any) -> None:
        active.script = None
        torch._C._pop_torch_dispatch_stack(None)

    def root_of(self, tensor: Tensor) -> int:
        """A tensor from nowhere could change unseen, so it spoils the script."""
        self.is_complete &= _storage(tensor) in self._numbers
        return self.add(tensor)

    def add(self, tensor: Tensor) -> int:
        if _storage(tensor) not in self._numbers:
            self._numbers[_storage(tensor)] = len(self._roots)
            self._roots.append(tensor)
            self.bytes += tensor.untyped_storage().nbytes()
        return self._numbers[_storage(tensor)]

    def _name(self, value: Any) -> str:
        name = f"c{len(self._names)}"
        self._names[name] = value
        return name

    def _spell(self, value: Any, reads: set[int]) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(self._spell(each, reads) for each in value)}]"
        if not isinstance(value, Tensor):
            return repr(value) if value is None or type(value) in (bool, int) else self._name(value)
        n = self.root_of(value)
        root, offset = self._roots[n], value.storage_offset() - self._roots[n].storage_offset()
        self.is_complete &= value.dtype == root.dtype and not value.is_neg()
        reads.add(n)
        self._viewed.add(n)
        if (value.shape, value.stride(), offset) == (root.shape, root.stride(), 0):
            return f"v{n}"
        where = f", v{n}.storage_offset() + {offset}" if offset else ""
        return f"v{n}.as_strided({tuple(value.shape)}, {value.stride()}{where})"

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        name, results = operator.overloadpacket.__name__, tree_leaves(result)
        if not all(isinstance(each, Tensor) and each.is_cpu for each in results):
            self.is_complete = False  # Python has read a value
            return result
        is_new = [_storage(each) not in self._numbers for each in results]
        is_random = torch.Tag.nondeterministic_seeded in operator.tags
        self.is_random |= is_random
        self.is_complete &= torch.Tag.dynamic_output_shape not in operator.tags or name == "index"
        self.is_complete &= name != "lift_fresh" and torch.Tag.inplace_view not in operator.tags
        if name in _ALLOCATIONS:
            self._blank.add(self.add(result))
            self._lines.append(_Line("", set(), [self.add(result)]))
        elif any(is_new) or operator._schema.is_mutable:
            reads: set[int] = set()
            spelled = [self._spell(each, reads) for each in args]
            spelled += [f"{key}={self._spell(each, reads)}" for key, each in (kwargs or {}).items()]
            targets = [
                f"v{self.add(each)}" if new else "_"
                for each, new in zip(results, is_new, strict=True)
            ]
            left = targets[0] if isinstance(result, Tensor) else f"[{', '.join(targets)}]"
            is_pure = not (is_random or operator._schema.is_mutable)
            made = [self.add(each) for each in results] if is_pure else []
            self._lines.append(
                _Line(f"{left} = {self._name(operator._op)}({', '.join(spelled)})", reads, made)
            )
        return result

    def call(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        reads: set[int] = set()
        with torch._C._DisableTorchDispatch():
            answer = function(*arguments)
        spelled = ", ".join(self._spell(each, reads) for each in arguments)
        self._lines.append(
            _Line(f"if {self._name(function)}({spelled}) != {answer!r}: raise Differs", reads)
        )
        return answer

    def borrow(self, memory: Tensor, lend: Callable[[int], Tensor], size: int) -> None:
        """`memory` is a workspace, which `lend(size)` gives."""
        self._workspaces[_storage(memory)] = memory
        self._lines.append(
            _Line(f"memory = {self._name(lend)}({size}); start = memory.data_ptr()", set())
        )

    def launch(
        self,
        run: Callable[..., None],
        words: "array.array[int]",
        pointers: Sequence[tuple[int, Tensor | None]],
        alive: Any,
    ) -> None:
        """`run(words, alive)` launches. Words point into tensors or, with None, into `words`."""
        reads, steps = set(), [f"words = {self._name(words[:])}[:]"]
        for place, tensor in pointers:
            if tensor is None:
                base, origin = "words.buffer_info()[0]", words.buffer_info()[0]
            elif _storage(tensor) in self._workspaces:
                base, origin = "start", tensor.data_ptr()
            else:
                reads.add(n := self.root_of(tensor))
                base, origin = f"v{n}.data_ptr()", self._roots[n].data_ptr()
            offset = words[place] - origin
            steps.append(f"words[{place}] = {base}" + (f" + {offset}" if offset else ""))
        kept = "".join(f"v{n}, " for n in reads) + ("memory, " if self._workspaces else "")
        steps.append(f"{self._name(run)}(words, ({kept}{self._name(alive)}))")
        self._lines.append(_Line("; ".join(steps), reads))

    def function(
        self, parameters: Sequence[int], results: Sequence[Any], kept: Sequence[int], allocate: Any
    ) -> Callable[..., tuple[Any, ...]]:
        """From the lines since the last call: a function of some roots, which returns the results,
        none as a view, and then the roots that are `kept`. `allocate` makes the large tensors."""
        live, shapes, returned = set(kept), dict[int, Tensor](), []
        for result in results:
            n = -1 if result is None else self.root_of(result)
            fills = (
                n in self._blank
                and result.is_contiguous()
                and result.numel() == self._roots[n].numel()
            )
            if fills and n not in {
                *self._viewed,
                *kept,
                *shapes,
            }:  # it is made in the result's shape
                shapes[n] = result
                live.add(n)
                returned.append(f"v{n}")
            else:
                self.is_complete &= n not in shapes or result.shape == shapes[n].shape
                spelled = f"v{n}" if n in shapes else self._spell(result, live)
                returned.append(spelled + ".detach()" * spelled.endswith(")"))
        body = [
            f"return ({''.join(f'{each}, ' for each in (*returned, *(f'v{n}' for n in kept)))})"
        ]
        for text, reads, makes in reversed(self._lines):
            if makes and live.isdisjoint(makes):
                continue
            if not text:
                like = shapes.get(makes[0], self._roots[makes[0]])
                make = _empty_strided_cpu if like.nbytes < LARGE_BYTES or not allocate else allocate
                layout = f"{tuple(like.shape)}, {like.stride()}, {self._name(like.dtype)}"
                text = f"v{makes[0]} = {self._name(make)}({layout})"
            body += [f"del {', '.join(f'v{n}' for n in reads - live)}"] if reads - live else []
            body.append(text)
            live |= reads
        source = f"def script({', '.join(f'v{n}' for n in parameters)}):\n    " + "\n    ".join(
            body[::-1]
        )
        self._lines, self._workspaces, names = [], {}, dict(self._names)
        exec(source, names)
        return names["script"]


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata
