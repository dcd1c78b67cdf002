"""The base class of wrappers that keep a slot for each parameter."""

from functools import partial

import mlx.core as mx

from mlx_optim import kernels
from mlx_optim.core.composite import Composite, Inner, check_optimizer
from mlx_optim.engine.request import Proposal, Request
from mlx_optim.kernels.executor import formula_executor
from mlx_optim.kernels.rule import Slots
from mlx_optim.kernels.step import GRADIENT, RESULT, SEED, Formula
from mlx_optim.options.types import Option
from mlx_optim.options.values import Numbers
from mlx_optim.precision import slots
from mlx_optim.precision.rounding import rounding_seed
from mlx_optim.precision.slots import Precision, Slot, is_shape_record, layout_of, storage_of
from mlx_optim.quirks.fusion import both, choose
from mlx_optim.state.layout import copied
from mlx_optim.state.store import UNCAPTURED, Change, Commit, commit
from mlx_optim.tree.paths import Path

_PRECISION = Option.declared_by(Precision | None)
Entries = list[Slots]
"""Named arrays for each of a request's parameters."""


class SlotWrapper(Composite[Inner]):
    """Wraps one optimizer, and keeps one array for each parameter, under the name `_slot`."""

    _slot: str

    def __init__(self, optimizer: Inner, precision: Precision | None = "float32") -> None:
        self.optimizer = check_optimizer(optimizer)
        self.precision: Precision | None = _PRECISION.clean("precision", precision)
        super().__init__()

    def __repr__(self) -> str:
        is_low = self.precision not in (None, "float32")
        shown = self._settings() | ({"precision": self.precision} if is_low else {})
        settings = "".join(f", {name}={value!r}" for name, value in shown.items())
        return f"{type(self).__name__}({self.optimizer!r}{settings})"

    def _precision_of(self, path: Path, parameter: mx.array) -> Precision:
        loaded = self._store.entries.get(path, {}) if self._store.restored else {}
        declared = {self._slot: Slot.signed(parameter.shape)}
        return self.precision or slots.precision_for(parameter.dtype, loaded, declared)

    def _value(self, stored: Slots, parameter: mx.array) -> mx.array | None:
        """The array in float32, from an entry of any precision. None stands for zeros."""
        return slots.decode(stored, self._slot, parameter.shape) if stored else None

    def _stored_name(self, stored: Slots) -> str:
        return self._slot

    def _initialize(self, request: Request) -> list[Commit]:
        own = Proposal([])
        self._add_to(own, request, self._stored_slots(request), {})
        return [*self.optimizer._initialize(request), *own.commits]

    def _stored_slots(self, request: Request) -> Entries:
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
        storage = storage_of(Slot.signed(shape), self._precision_of(path, parameter))
        if slots.has_layout(stored, layout_of(self._slot, shape, storage)):
            return stored
        if stored and slots.mismatch_of(stored, name := self._stored_name(stored), shape):
            raise self._store.misfit(path, f"it has no {name} of shape {shape}")
        if (value := self._value(stored, parameter)) is None:
            return self._zeros(path, parameter)
        return slots.converted(value, self._slot, storage)

    def _zeros(self, path: Path, parameter: mx.array) -> Slots:
        """A slot of zeros, broadcast so that they take no memory."""
        shape, precision = parameter.shape, self._precision_of(path, parameter)
        layout = layout_of(self._slot, shape, storage_of(Slot.signed(shape), precision))
        return {
            key: slots.blank(key, layout, shape)
            if is_shape_record(key)
            else mx.broadcast_to(mx.array(0, dtype), own)
            for key, (own, dtype) in layout.items()
        }

    def _run_formula(
        self, formula: Formula, request: Request, kept: Entries, given: Entries, numbers: Numbers
    ) -> tuple[Entries, list[mx.array]]:
        """Run `formula` on each slot and its `given` arrays. Return the new slots and results."""
        precisions = list(map(self._precision_of, request.paths, request.parameters))
        tensors = []
        for path, stored, more, precision in zip(request.paths, kept, given, precisions):
            seed = {} if precision == "float32" else {SEED: rounding_seed((self._slot, *path))}
            tensors.append({k: stored[k] for k in stored if not is_shape_record(k)} | more | seed)
        kinds = [(x[GRADIENT].shape, *((k, a.dtype) for k, a in x.items())) for x in tensors]
        batches = [members for _, members in kernels.batches(kinds, request.parameters)]
        work = []
        for members in batches:
            first, precision = tensors[members[0]], precisions[members[0]]
            executor = formula_executor(formula, self._slot, first[GRADIENT].shape, precision)
            work.append((executor, {k: [tensors[at][k] for at in members] for k in first}, numbers))
        new: Entries = [{} for _ in tensors]
        for members, columns in zip(batches, kernels.update(work, self._store.begin_step())):
            for at, row in zip(members, zip(*columns.values())):
                new[at] = dict(zip(columns, row))
        results = [arrays.pop(RESULT) for arrays in new if RESULT in arrays]
        return [stored | arrays for stored, arrays in zip(kept, new)], results

    def _add_to(self, proposal: Proposal, request: Request, new: Entries, scalars: Slots) -> None:
        held, change = self._store.entries, Change(scalars)
        for path, entry in zip(request.paths, new):
            if path in held and held[path].keys() == entry.keys():
                change.columns.append(([held[path]], {k: [x] for k, x in entry.items()}))
            else:
                change.entries[path] = copied(entry)
        proposal.commits.append(partial(self._store.apply, change))
        proposal.also_evaluate += [array for each in (*new, scalars) for array in each.values()]

    def _advance_position(self, steps: int, counts: mx.array | None) -> tuple[mx.array, mx.array]:
        """For a wrapper that acts every `steps` calls: whether it is due, and its next position."""
        position = self._store.scalars()["position"]
        return both(position == steps - 1, counts), choose(counts, (position + 1) % steps, position)  # type: ignore[return-value]
