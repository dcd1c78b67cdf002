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
from mlx_optim.quirks.fusion import boundary, choose
from mlx_optim.state.counters import signed
from mlx_optim.state.store import Change, Commit
from mlx_optim.storage.snapshot import COUNT, Snapshot
from mlx_optim.training.wrapper import SlotWrapper
from mlx_optim.tree.model import ModelIndex
from mlx_optim.tree.paths import Path

_AVERAGE, _LAG = "average", "lag"
_TOTAL = "total_share"
"""The sum of all updates' shares in the uncorrected average: `1 − decayᵗ` for a constant decay."""


class Ema(SlotWrapper[Inner]):
    """Trains as `optimizer` does, and keeps an exponential moving average of the weights.

    The average is corrected for its start, as Adam's moments are: after `t` updates it moves by
    `(1 − decay)/(1 − decayᵗ)·(weights − average)`. It stands still on a skipped step. `decay` may
    be a schedule. Evaluate it with `with ema.averaged(model):`.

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
        super().__init__(optimizer, precision or "float32")
        self._slot = _AVERAGE if self.precision == "float32" else _LAG

    def _settings(self) -> dict[str, Any]:
        return {"decay": "a schedule" if callable(self.decay) else self.decay}

    def _first_scalars(self, existing: Slots) -> Slots:
        return {_TOTAL: mx.array(0.0)}

    def _stored_name(self, stored: Slots) -> str:
        return _LAG if _LAG in map(slot_of, stored) else _AVERAGE

    def _value(self, stored: Slots, parameter: mx.array) -> mx.array | None:
        if self._slot == _AVERAGE:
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
        unstarted = self._unstarted.union(() if self._slot == _LAG else new)
        return [*super()._initialize(request), partial(setattr, self, "_unstarted", unstarted)]

    def _snapshot(self) -> Snapshot:
        snapshot = super()._snapshot()
        started = {path: x for path, x in snapshot.slots.items() if path not in self._unstarted}
        return replace(snapshot, slots=started)

    def _prepare(self, snapshot: Snapshot) -> list[Commit]:
        # A state that was saved without a total goes on uncorrected. An empty one starts again.
        if any(part.scalars for part in snapshot.walk()):
            snapshot = replace(snapshot, scalars={_TOTAL: mx.array(1.0)} | snapshot.scalars)
        held, saved = self._store.entries, snapshot.slots
        in_both = self._unstarted & held.keys() & saved.keys()
        unstarted = frozenset(p for p in in_both if saved[p].get(_AVERAGE) is held[p][_AVERAGE])
        return [*super()._prepare(snapshot), partial(setattr, self, "_unstarted", unstarted)]

    def _propose(self, request: Request) -> Proposal:
        kept = self._stored_slots(request)
        share = BETA.on_device(self.decay, self.step)["complement"]
        old_total = self._store.scalars()[_TOTAL]
        total = old_total + share * (1 - old_total)
        rate = boundary(mx.where(total == 0, 0.0, share / total))
        proposal = self.optimizer._propose(request)
        if starting := self._unstarted.intersection(request.paths):
            for at, path in enumerate(request.paths):
                if path in starting:
                    kept[at] = {_AVERAGE: _average({}, request.parameters[at])}
            unstarted = self._unstarted - starting
            proposal.commits.append(partial(setattr, self, "_unstarted", unstarted))
            proposal.commits.append(partial(self._store.apply, Change(changes_code=True)))
        numbers = {"rate": rate, COUNT: signed(self.step)}
        if proposal.applied is not None:
            numbers[APPLIED] = proposal.applied
        given = [{GRADIENT: weight} for weight in proposal.parameters]
        for arrays, path, old in zip(given, request.paths, request.parameters):
            if (residual := proposal.residual(path)) is not None:
                arrays[RESIDUAL] = residual
            if self._slot == _LAG:
                arrays[PARAMETER] = old
        formula = _update_lag if self._slot == _LAG else _update_average
        averages, _ = self._run_formula(formula, request, kept, given, numbers)
        total = choose(proposal.applied, total, old_total)
        self._add_to(proposal, request, averages, {_TOTAL: total})
        return proposal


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
