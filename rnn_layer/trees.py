"""Tensors in tuples, lists and dicts, as a step takes and returns them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor


def leaves(name: str, tree: Any, like: Any = ...) -> list[Tensor]:
    """The tensors, with None left out. Given `like`, in its order, and the builds must agree."""
    like = tree if like is ... else like
    if isinstance(tree, Tensor) and isinstance(like, Tensor):
        return [tree]
    if tree is None and like is None:
        return []
    if isinstance(tree, dict) and isinstance(like, dict) and tree.keys() == like.keys():
        return [leaf for key in like for leaf in leaves(name, tree[key], like[key])]
    if isinstance(tree, tuple | list) and isinstance(like, tuple | list) and len(tree) == len(like):
        return [leaf for pair in zip(tree, like, strict=True) for leaf in leaves(name, *pair)]
    if tree is like:
        raise TypeError(
            f"{name} must hold tensors in tuples, lists or dicts, but has {_build(tree)}"
        )
    raise TypeError(f"{name} must keep its structure, but has {_build(tree)} for {_build(like)}")


def _build(tree: Any) -> str:
    kind = type(tree).__name__
    if isinstance(tree, dict):
        return f"a {kind} of {list(tree)}"
    return f"a {kind} of {len(tree)}" if isinstance(tree, tuple | list) else f"a {kind}"


def rebuilt(like: Any, tensors: Iterator[Any]) -> Any:
    if isinstance(like, dict):
        return {key: rebuilt(value, tensors) for key, value in like.items()}
    if isinstance(like, tuple | list):
        parts = [rebuilt(value, tensors) for value in like]
        return like._make(parts) if hasattr(like, "_make") else type(like)(parts)
    return None if like is None else next(tensors)


class FlatStep:
    """A user's step, on lists of tensors. Once it has run, `y` has the build of its output."""

    def __init__(self, step: Callable[..., Any], init: Any, xs: Any, rows: int | None) -> None:
        """With `rows`, each result must have that many."""
        self.step, self.init, self.xs, self.rows = step, init, xs, rows
        self.y: Any = ...

    def __call__(
        self, carries: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        result = self.step(rebuilt(self.init, iter(carries)), rebuilt(self.xs, iter(inputs)))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(f"the step must return (carry, y), but gave {_build(result)}")
        following, outputs = (
            leaves("the carry", result[0], self.init),
            leaves("y", result[1], self.y),
        )
        if self.y is ...:  # with other tensors in it, so that none of the step's is kept
            self.y = rebuilt(result[1], iter([_PLACEHOLDER] * len(outputs)))
        for tensor in () if self.rows is None else (*following, *outputs):
            if tensor.shape[:1] != (self.rows,):
                raise ValueError(
                    f"with lengths, the step's results must have shape ({self.rows}, ...), but one "
                    f"has {tuple(tensor.shape)}"
                )
        return following, outputs


_PLACEHOLDER = Tensor()
