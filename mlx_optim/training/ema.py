"""An exponential moving average of the weights."""

from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx

from mlx_optim.core.composite import Inner
from mlx_optim.engine.request import Proposal, Request
from mlx_optim.kernels.rule import Slots
from mlx_optim.kernels.step import APPLIED, GRADIENT, PARAMETER
from mlx_optim.options.scalars import Scalar
from mlx_optim.options.types import BETA
from mlx_optim.options.values import Numbers
from mlx_optim.precision.residual import RESIDUAL, exact_weight, finite_part, remainder
from mlx_optim.precision.slots import Precision, decode, slot_of
from mlx_optim.state.counters import signed
from mlx_optim.state.store import Change, Commit
from mlx_optim.storage.snapshot import COUNT, Snapshot
from mlx_optim.training.wrapper import SlotWrapper
from mlx_optim.tree.model import ModelIndex
from mlx_optim.tree.paths import Path

__all__ = ["Ema"]

_AVERAGE, _LAG = "average", "lag"


class Ema(SlotWrapper[Inner]):
    """Trains as `optimizer` does, and keeps `average += (1 − decay)·(weights − average)`.

    The average starts at the first weights, and stands still on a skipped step. `decay` may be a
    schedule. Evaluate it with `with ema.averaged(model):`.

    Args:
        precision: How the average is stored. Rounding the average would undo the averaging, so
            any precision but "float32" stores `lag = average − weights` instead. Changing the
            weights from outside then also shifts the average.
    """

    def __init__(
        self, optimizer: Inner, decay: Scalar = 0.999, *, precision: Precision = "float32"
    ) -> None:
        self.decay = BETA("decay", decay)
        self._unstarted: frozenset[Path] = frozenset()
        """Paths whose average `init` made. The first update resets it, as weights may change."""
        super().__init__(optimizer, precision)

    def _settings(self) -> dict[str, Any]:
        return {"decay": "a schedule" if callable(self.decay) else self.decay}

    @property
    def _slot(self) -> str:
        return _LAG if self._is_low_precision else _AVERAGE

    def _stored_name(self, stored: Slots) -> str:
        return _LAG if _LAG in map(slot_of, stored) else _AVERAGE

    def _value(self, stored: Slots, parameter: mx.array) -> mx.array | None:
        if not self._is_low_precision:
            return _average(stored, parameter)
        if _AVERAGE in stored:
            return _average(stored, parameter) - finite_part(parameter.astype(mx.float32))
        return super()._value(stored, parameter)

    def _averages(self, model: ModelIndex) -> dict[int, mx.array]:
        self._store.require()
        return {
            at: _average(stored, model.arrays[at])
            for at, path in enumerate(model.paths)
            if (stored := self._store.entry(path, model)) and path not in self._unstarted
        }

    def _initialize(self, request: Request) -> list[Commit]:
        new = [path for path in request.paths if not self._store.entry(path, request.model)]
        unstarted = self._unstarted.union(() if self._is_low_precision else new)
        return [*super()._initialize(request), partial(setattr, self, "_unstarted", unstarted)]

    def _snapshot(self) -> Snapshot:
        snapshot = super()._snapshot()
        return replace(
            snapshot, slots={p: s for p, s in snapshot.slots.items() if p not in self._unstarted}
        )

    def _prepare(self, snapshot: Snapshot) -> list[Commit]:
        entries = self._store.entries
        unstarted = frozenset(
            path
            for path in self._unstarted & snapshot.slots.keys() & entries.keys()
            if snapshot.slots[path].get(_AVERAGE) is entries[path][_AVERAGE]
        )
        return [*super()._prepare(snapshot), partial(setattr, self, "_unstarted", unstarted)]

    def _propose(self, request: Request) -> Proposal:
        kept = self._stored_slots(request)
        if starting := self._unstarted.intersection(request.paths):
            for at, path in enumerate(request.paths):
                if path in starting:
                    kept[at] = {_AVERAGE: _average({}, request.parameters[at])}
        numbers = {"rate": BETA.on_device(self.decay, self.step)["complement"]}
        proposal = self.optimizer._propose(request)
        if starting:
            proposal.commits.append(
                partial(setattr, self, "_unstarted", self._unstarted - starting)
            )
            proposal.commits.append(partial(self._store.apply, Change(changes_code=True)))
        if proposal.applied is not None:
            numbers[APPLIED] = proposal.applied
        given = [{GRADIENT: weight} for weight in proposal.parameters]
        for arrays, path, old in zip(given, request.paths, request.parameters):
            if (residual := proposal.residual(path)) is not None:
                arrays[RESIDUAL] = residual
            if self._is_low_precision:
                arrays[PARAMETER] = old
        numbers[COUNT] = signed(self.step)
        formula = _update_lag if self._is_low_precision else _update_average
        return self._add_to(
            proposal, request, self._run_formula(formula, request, kept, given, numbers)[0]
        )


def _average(stored: Slots, parameter: mx.array) -> mx.array:
    if _AVERAGE in stored:
        return decode(stored, _AVERAGE)
    weight = finite_part(parameter.astype(mx.float32))
    return weight + decode(stored, _LAG, parameter.shape) if stored else weight


# In these formulas, `arrays[GRADIENT]` holds the new weight, which is the value being averaged.


def _update_average(average: mx.array, arrays: Slots, numbers: Numbers) -> tuple[mx.array, None]:
    weight = finite_part(exact_weight(arrays[GRADIENT], arrays.get(RESIDUAL)))
    return average + numbers["rate"] * (weight - average), None


def _update_lag(lag: mx.array, arrays: Slots, numbers: Numbers) -> tuple[mx.array, None]:
    new, old = arrays[GRADIENT], arrays[PARAMETER]
    lag = lag + (finite_part(old.astype(mx.float32)) - finite_part(new.astype(mx.float32)))
    owed = remainder(new, arrays[RESIDUAL]) if RESIDUAL in arrays else 0.0
    return lag + numbers["rate"] * (owed - lag), None
