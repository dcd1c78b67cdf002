"""Notices `update(model.parameters(), gradients)`, which trains a copy and not the model."""

import gc
import warnings
import weakref

import mlx.core as mx
from mlx.nn.layers.base import Module


class CopyWatcher:
    """Warns in the second update if a module still holds a weight that the first one replaced.

    That may be meant, as when a reference model keeps the first weights, so it is no error.
    """

    def __init__(self) -> None:
        self._updates = 0
        self._replaced: weakref.ref[mx.array] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return CopyWatcher, ()

    def __call__(self, old: list[mx.array], new: list[mx.array]) -> None:
        self._updates += 1
        if self._updates == 1 and old and old[0] is not new[0]:
            self._replaced = weakref.ref(old[0])
        if self._updates != 2 or (weight := self._replaced and self._replaced()) is None:
            return
        if any(isinstance(holder, Module) for holder in gc.get_referrers(weight)):
            warnings.warn(
                "A model still has the weights that the last update replaced. If it should be "
                "training, give `update` the model itself: `model.parameters()` is a copy.",
                stacklevel=4,
            )
