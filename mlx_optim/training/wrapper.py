"""The base of the optimizers that wrap one other."""

from abc import abstractmethod
from collections.abc import Iterable
from functools import partial
from typing import cast, get_args

import mlx.core as mx

from mlx_optim.core.composite import Composite, Inner, check_optimizer
from mlx_optim.engine.request import Proposal, Request
from mlx_optim.kernels.rule import Slots
from mlx_optim.kernels.step import SALT
from mlx_optim.options import checks
from mlx_optim.options.values import Numbers
from mlx_optim.precision.rounding import salt_for
from mlx_optim.precision.slots import (
    Precision,
    Shape,
    Slot,
    blank,
    converted,
    decode,
    has_layout,
    is_fixed,
    layout_of,
    misfit_of,
    storage_of,
)
from mlx_optim.quirks.fusion import both, choose
from mlx_optim.state.commit import Commit, commit
from mlx_optim.state.layout import copied
from mlx_optim.state.store import UNCAPTURED, Change
from mlx_optim.training.kept import RESULT, Formula, follow
from mlx_optim.tree.paths import Path


class Wrapper(Composite[Inner]):
    """Adds to what one optimizer does, and keeps one array for each parameter."""

    def __init__(self, optimizer: Inner, precision: Precision = "float32") -> None:
        self.optimizer = check_optimizer(optimizer)
        self.precision = cast(Precision, checks.Choice(get_args(Precision))("precision", precision))
        super().__init__()

    def __repr__(self) -> str:
        shown = (
            self._settings() | {"precision": self.precision}
            if self._is_compact
            else self._settings()
        )
        settings = "".join(f", {name}={value!r}" for name, value in shown.items())
        return f"{type(self).__name__}({self.optimizer!r}{settings})"

    @property
    def _is_compact(self) -> bool:
        return self.precision != "float32"

    @property
    @abstractmethod
    def _slot(self) -> str:
        """The name of the array."""

    def _value(self, stored: Slots, parameter: mx.array) -> mx.array | None:
        """The array in float32, from an entry of any precision. None stands for zeros."""
        return decode(stored, self._slot, parameter.shape) if stored else None

    def _held_name(self, stored: Slots) -> str:
        return self._slot

    def _initialize(self, request: Request) -> list[Commit]:
        keep = self._keep(request, self._kept(request), Change())
        return [*self.optimizer._initialize(request), keep]

    def _kept(self, request: Request) -> list[Slots]:
        """The stored arrays for each of the request's parameters, at this wrapper's precision."""
        store = self._store
        request.require_whole(f"{self.KIND} counts whole steps")
        if store.begin_step(request.parameters, request.gradients):
            raise RuntimeError(UNCAPTURED)
        if not store.is_intact(request.paths):  # `state` was edited from outside
            commit([store.prepare(store.read(store.tree), store.scalars())])
        homes = store.homes(request.paths, request.model)
        return list(map(self._conformed, request.paths, homes, request.parameters))

    def _conformed(self, path: Path, home: Path | None, parameter: mx.array) -> Slots:
        stored, shape = self._store.entries[home] if home else {}, parameter.shape
        storage = storage_of(Slot.signed(shape), self.precision)
        if has_layout(stored, layout_of(self._slot, shape, storage)):
            return stored
        if home and misfit_of(stored, name := self._held_name(stored), shape):
            raise self._store.misfit(path, f"it has no {name} of shape {shape}")
        if (value := self._value(stored, parameter)) is None:
            return self._zeros(shape)
        return converted(value, self._slot, storage)

    def _zeros(self, shape: Shape) -> Slots:
        """They take no memory."""
        layout = layout_of(self._slot, shape, storage_of(Slot.signed(shape), self.precision))
        return {
            key: blank(key, layout, shape)
            if is_fixed(key)
            else mx.broadcast_to(mx.array(0, dtype), own)
            for key, (own, dtype) in layout.items()
        }

    def _follow(
        self,
        formula: Formula,
        request: Request,
        kept: list[Slots],
        given: Iterable[Slots],
        numbers: Numbers,
    ) -> tuple[list[Slots], list[mx.array]]:
        """The new stored arrays and the results of a formula, given more arrays for each tensor."""
        tensors = [
            {key: x for key, x in stored.items() if not is_fixed(key)} | more
            for stored, more in zip(kept, given)
        ]
        for path, arrays in zip(request.paths, tensors if self._is_compact else ()):
            arrays[SALT] = salt_for((self._slot, *path))
        new = follow(
            formula, self._slot, self.precision, tensors, numbers, self._store.is_captured()
        )
        results = [arrays.pop(RESULT) for arrays in new if RESULT in arrays]
        return [stored | arrays for stored, arrays in zip(kept, new)], results

    def _keep(self, request: Request, entries: list[Slots], change: Change) -> Commit:
        store = self._store
        for path, entry in zip(request.paths, entries):
            if path in store.entries and store.entries[path].keys() == entry.keys():
                change.columns.append(([store.entries[path]], {k: [x] for k, x in entry.items()}))
            else:
                change.entries.append((path, copied(entry), store.find(path, request.model)))
        return partial(store.apply, change)

    def _add_to(
        self, proposal: Proposal, request: Request, entries: list[Slots], **scalars: mx.array
    ) -> Proposal:
        proposal.commits.append(self._keep(request, entries, Change(scalars)))
        proposal.also_evaluate += [array for each in (*entries, scalars) for array in each.values()]
        return proposal

    def _tick(self, steps: int, counts: mx.array | None) -> tuple[mx.array, mx.array]:
        """For one that acts once in `steps` calls: whether it is due, and its next `position`."""
        position = self._store.scalars()["position"]
        return both(position == steps - 1, counts), choose(counts, (position + 1) % steps, position)  # type: ignore[return-value]
