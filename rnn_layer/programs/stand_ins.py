"""Plain tensors in place of those that `torch.func` or forward mode has wrapped.

A recorder sees only what lies under the wrappers. So a step is recorded on stand-ins, and what it
computed from them alone is computed again from the originals.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.utils._pytree import tree_leaves, tree_map_only


def plain_copy(tensor: Tensor) -> Tensor:
    """A contiguous copy with a history of its own. Of a batch of tensors, the first."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        axis = _functorch.maybe_get_bdim(tensor)
        tensor = _functorch.get_unwrapped(tensor)
        tensor = tensor if axis < 0 else tensor.select(axis, 0)
    leaf = tensor.detach()
    if torch.is_grad_enabled() and leaf.is_floating_point():
        leaf = (leaf.clone() if leaf.is_inference() else leaf).requires_grad_()
    return leaf.clone(memory_format=torch.contiguous_format)


class StandIns:
    def __init__(self) -> None:
        self._stand_ins: dict[int, Tensor] = {}
        self._origins: dict[int, tuple[Tensor, Callable[[], Tensor]]] = {}

    def knows(self, tensor: Tensor) -> bool:
        return id(tensor) in self._origins

    def for_tensor(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._stand_ins:
            with torch._C._DisableTorchDispatch(), torch.enable_grad():
                plain = self._stand_ins[id(tensor)] = plain_copy(tensor)
            self._origins[id(plain)] = plain, lambda: tensor
        return self._stand_ins[id(tensor)]

    def derive(self, results: list[Tensor], operator: Any, args: Any, kwargs: Any) -> None:
        @functools.cache
        def again() -> list[Tensor]:
            real_args, real_kwargs = tree_map_only(Tensor, self.original, (args, kwargs))
            return tree_leaves(operator(*real_args, **real_kwargs))

        for k, result in enumerate(results):
            self._origins[id(result)] = result, lambda k=k: again()[k]  # type: ignore[misc]

    def original(self, tensor: Tensor) -> Tensor:
        """Call this with the transform in force again."""
        return self._origins[id(tensor)][1]() if self.knows(tensor) else tensor
