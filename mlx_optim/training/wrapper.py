"""The base class of wrappers that keep a slot for each parameter."""

from abc import abstractmethod
from collections.abc import Iterable
from functools import partial
from typing import cast, get_args

import mlx.core as mx

from mlx_optim import kernels
from mlx_optim.core.composite import Composite, Inner, check_optimizer
from mlx_optim.engine.request import Proposal, Request
from mlx_optim.kernels.formula_step import RESULT, Formula, formula_executor
from mlx_optim.kernels.rule import Slots
from mlx_optim.kernels.step import GRADIENT, SEED
from mlx_optim.options import checks
from mlx_optim.options.values import Numbers
from mlx_optim.precision.rounding import rounding_seed
from mlx_optim.precision.slots import (
    Precision,
    Shape,
    Slot,
    blank,
    converted,
    decode,
    has_layout,
    is_shape_record,
    layout_of,
    mismatch_of,
    storage_of,
)
from mlx_optim.quirks.fusion import both, choose
from mlx_optim.state.layout import copied
from mlx_optim.state.store import UNCAPTURED, Change, Commit, commit
from mlx_optim.tree.paths import Path


class SlotWrapper(Composite[Inner]):
    """Wraps one optimizer, and keeps one array for each parameter."""

    def __init__(self, optimizer: Inner, precision: Precision = "float32") -> None:
        self.optimizer = check_optimizer(optimizer)
        self.precision = cast(Precision, checks.Choice(get_args(Precision))("precision", precision))
        super().__init__()

    def __repr__(self) -> str:
        shown = (
            self._settings() | {"precision": self.precision}
            if self._is_low_precision
            else self._settings()
        )
        settings = "".join(f", {name}={value!r}" for name, value in shown.items())
        return f"{type(self).__name__}({self.optimizer!r}{settings})"

    @property
    def _is_low_precision(self) -> bool:
        return self.precision != "float32"

    @property
    @abstractmethod
    def _slot(self) -> str:
        """The name of the wrapper's slot."""

    def _value(self, stored: Slots, parameter: mx.array) -> mx.array | None:
        """The array in float32, from an entry of any precision. None stands for zeros."""
        return decode(stored, self._slot, parameter.shape) if stored else None

    def _stored_name(self, stored: Slots) -> str:
        return self._slot

    def _initialize(self, request: Request) -> list[Commit]:
        keep = self._commit_slots(request, self._stored_slots(request), Change())
        return [*self.optimizer._initialize(request), keep]

    def _stored_slots(self, request: Request) -> list[Slots]:
        """The stored arrays for each of the request's parameters, at this wrapper's precision."""
        store = self._store
        request.require_whole(f"{self.KIND} counts whole steps")
        if store.begin_step(request.parameters, request.gradients).is_uncaptured:
            raise RuntimeError(UNCAPTURED)
        if not store.is_intact(request.paths):  # `state` was edited from outside
            commit([store.prepare(store.read(store.tree), store.scalars())])
        store.align(request.paths, request.index, is_single=False)
        return list(map(self._entry_at_precision, request.paths, request.parameters))

    def _entry_at_precision(self, path: Path, parameter: mx.array) -> Slots:
        stored, shape = self._store.entries.get(path, {}), parameter.shape
        storage = storage_of(Slot.signed(shape), self.precision)
        if has_layout(stored, layout_of(self._slot, shape, storage)):
            return stored
        if stored and mismatch_of(stored, name := self._stored_name(stored), shape):
            raise self._store.misfit(path, f"it has no {name} of shape {shape}")
        if (value := self._value(stored, parameter)) is None:
            return self._zeros(shape)
        return converted(value, self._slot, storage)

    def _zeros(self, shape: Shape) -> Slots:
        """A slot of zeros, broadcast so that they take no memory."""
        layout = layout_of(self._slot, shape, storage_of(Slot.signed(shape), self.precision))
        return {
            key: blank(key, layout, shape)
            if is_shape_record(key)
            else mx.broadcast_to(mx.array(0, dtype), own)
            for key, (own, dtype) in layout.items()
        }

    def _run_formula(
        self,
        formula: Formula,
        request: Request,
        kept: list[Slots],
        given: Iterable[Slots],
        numbers: Numbers,
    ) -> tuple[list[Slots], list[mx.array]]:
        """Run `formula` on each slot and its `given` arrays. Return the new slots and results."""
        tensors = [
            {key: x for key, x in stored.items() if not is_shape_record(key)} | more
            for stored, more in zip(kept, given)
        ]
        for path, arrays in zip(request.paths, tensors if self._is_low_precision else ()):
            arrays[SEED] = rounding_seed((self._slot, *path))
        kinds = [(x[GRADIENT].shape, *((k, a.dtype) for k, a in x.items())) for x in tensors]
        batches = [members for _, members in kernels.batches(kinds, request.parameters)]
        work = []
        for members in batches:
            first = tensors[members[0]]
            executor = formula_executor(formula, self._slot, first[GRADIENT].shape, self.precision)
            work.append((executor, {k: [tensors[at][k] for at in members] for k in first}, numbers))
        new: list[Slots] = [{} for _ in tensors]
        for members, columns in zip(batches, kernels.update(work, self._store.begin_step())):
            for at, row in zip(members, zip(*columns.values())):
                new[at] = dict(zip(columns, row))
        results = [arrays.pop(RESULT) for arrays in new if RESULT in arrays]
        return [stored | arrays for stored, arrays in zip(kept, new)], results

    def _commit_slots(self, request: Request, entries: list[Slots], change: Change) -> Commit:
        store = self._store
        for path, entry in zip(request.paths, entries):
            if path in store.entries and store.entries[path].keys() == entry.keys():
                change.columns.append(([store.entries[path]], {k: [x] for k, x in entry.items()}))
            else:
                change.entries[path] = copied(entry)
        return partial(store.apply, change)

    def _add_to(
        self, proposal: Proposal, request: Request, entries: list[Slots], **scalars: mx.array
    ) -> Proposal:
        proposal.commits.append(self._commit_slots(request, entries, Change(scalars)))
        proposal.also_evaluate += [array for each in (*entries, scalars) for array in each.values()]
        return proposal

    def _advance_position(self, steps: int, counts: mx.array | None) -> tuple[mx.array, mx.array]:
        """For a wrapper that acts every `steps` calls: whether it is due, and its next position."""
        position = self._store.scalars()["position"]
        return both(position == steps - 1, counts), choose(counts, (position + 1) % steps, position)  # type: ignore[return-value]
