"""A model and its closure, seen as a function of one flat vector."""

from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import Any

import mlx.core as mx

from mlx_optim.engine.pairing import locate, pair
from mlx_optim.engine.request import Request
from mlx_optim.errors import GradientError
from mlx_optim.quirks.tracing import is_placeholder
from mlx_optim.tree.model import ModelIndex, Tag
from mlx_optim.tree.paths import Tree, flatten
from mlx_optim.tree.shards import shardings_of

Closure = Callable[[], tuple[Any, Tree]]


class Objective:
    """The constructor calls the closure. The vector holds the parameters that get gradients."""

    def __init__(self, index: ModelIndex, closure: Closure) -> None:
        if shardings_of(index):
            raise GradientError("LBFGS cannot train a model whose weights are sharded.")
        self._index, self._closure = index, closure
        self.first_loss, self.request, self._positions = self._call()
        index.require_writable(self._positions)
        self._masks = list(map(_fixed_mask, self.request.parameters, self.request.tags))

    def __call__(self, x: mx.array) -> tuple[float, mx.array]:
        """Move the model to `x`, and return the loss and the gradient there."""
        self.move_to(x)
        loss, request, positions = self._call()
        if positions != self._positions:
            raise GradientError("The closure must give gradients of the same parameters each time.")
        gradient = self.join(request.gradients)
        mx.eval(loss, gradient)
        return float(loss), gradient

    def move_to(self, x: mx.array) -> None:
        moved = []
        for new, old, mask in zip(self.split(x), self.request.parameters, self._masks):
            new = new.astype(old.dtype)
            moved.append(new if mask is None else mx.where(mask, old, new))
        self._index.write(self._positions, moved)

    def join(self, arrays: Iterable[mx.array], leading: int = 0) -> mx.array:
        """Flatten and concatenate one array per parameter, with zeros for frozen elements."""
        free = (a if mask is None else mx.where(mask, 0, a) for a, mask in zip(arrays, self._masks))
        flat = [a.reshape(*a.shape[:leading], -1).astype(mx.float32) for a in free]
        return mx.concatenate(flat, axis=-1)

    def split(self, joined: mx.array) -> list[mx.array]:
        parameters = self.request.parameters
        ends = accumulate(parameter.size for parameter in parameters)
        return [
            joined[..., end - parameter.size : end].reshape(joined.shape[:-1] + parameter.shape)
            for parameter, end in zip(parameters, ends)
        ]

    def _call(self) -> tuple[Any, Request, list[int]]:
        result = self._closure()
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise GradientError("The closure must return (loss, gradients).")
        loss, leaves = result[0], flatten(result[1])
        if not (isinstance(loss, int | float) or getattr(loss, "size", None) == 1):
            raise GradientError(f"The closure's loss must be one number, but is {loss!r}.")
        request, positions = pair(self._index, leaves, locate(self._index, leaves))
        if any(
            isinstance(a, mx.array) and is_placeholder(a) for a in (loss, *request.gradients[:1])
        ):
            raise RuntimeError(
                "LBFGS reads the loss on the host, so `minimize` cannot run inside mx.compile. "
                "Compile the closure instead."
            )
        return loss, request, positions


def _fixed_mask(parameter: mx.array, tag: Tag | None) -> mx.array | None:
    """The elements that must not move: those that are frozen, or infinite."""
    mask, infinite = (tag or {}).get("mask"), mx.isinf(parameter)
    if is_placeholder(infinite) or not infinite.any():
        return mask
    return infinite if mask is None else mask | infinite
