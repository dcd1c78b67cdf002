"""Notices `update(model.parameters(), gradients)`, which trains a copy and not the model."""

import gc
import warnings
from itertools import count

import mlx.core as mx
from mlx.nn.layers.base import Module

from mlx_optim.engine.request import Proposal, Request
from mlx_optim.quirks.tracing import is_transforming

_LARGEST = 1 << 16  # the watched tensor is held from the first update to the second
# Searching the heap can take 0.1 s, and a program may make an optimizer for every task.
_MOST_SEARCHES, _SEARCHES = 4, count()


class CopyWatcher:
    """Warns if the second update starts from a module's weight, which the first did not change.

    That may be meant, as in meta-learning, so it is no error.
    """

    def __init__(self) -> None:
        self._updates = 0
        self._watched: tuple[int, mx.array, mx.array] | None = None
        """A parameter's position, and its values before and after the first update."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return CopyWatcher, ()

    def __call__(self, request: Request, proposal: Proposal) -> None:
        self._updates += 1
        watched, self._watched, given = self._watched, None, request.parameters
        if self._updates > 2 or not given or request.shardings or is_transforming():
            return
        at = min(range(len(given)), key=lambda position: given[position].size)
        if self._updates == 1 and given[at].size <= _LARGEST:
            self._watched = at, given[at], proposal.parameters[at]
        if watched and watched[0] == at and _is_left_behind(given[at], *watched[1:]):
            warnings.warn(
                "The model still has the weights that the last update replaced. If it should be "
                "training, give `update` the model itself: `model.parameters()` is a copy.",
                stacklevel=4,
            )


def _is_left_behind(weight: mx.array, old: mx.array, new: mx.array) -> bool:
    """Values are compared last, since `nn.value_and_grad` gives a module new array objects."""
    if weight is new or next(_SEARCHES) >= _MOST_SEARCHES:
        return False
    if not any(isinstance(holder, Module) for holder in gc.get_referrers(weight)):
        return False
    return bool(mx.array_equal(weight, old) and not mx.array_equal(weight, new))
