"""Gradient accumulation."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx

from mlx_optim.core.composite import Inner
from mlx_optim.engine.request import Proposal, Request
from mlx_optim.errors import GradientError
from mlx_optim.kernels.rule import Slots
from mlx_optim.kernels.step import APPLIED, GRADIENT, PARAMETER, SEED
from mlx_optim.options import checks
from mlx_optim.options.values import Numbers
from mlx_optim.precision.residual import HALF
from mlx_optim.precision.slots import Precision, Slot, converted, decode, precision_for, storage_of
from mlx_optim.quirks.fusion import both, choose
from mlx_optim.quirks.tracing import is_placeholder
from mlx_optim.state.counters import signed
from mlx_optim.state.store import Change, Commit
from mlx_optim.storage.snapshot import COUNT, Snapshot
from mlx_optim.training.wrapper import SlotWrapper
from mlx_optim.tree.paths import Path, dotted

_MEAN_WEIGHT = "mean_weight"


class Accumulate(SlotWrapper[Inner]):
    """Hands `optimizer` the mean of every `steps` micro-batches.

    Transforms, the guard and schedules see only that mean, as if it were one large batch. Give
    `update` a `weight` if micro-batches differ in size, and `flush` a last batch that is short.
    The micro-batches of one batch need gradients for the same parameters.

    A compiled step cannot branch, so there the optimizer's work is done for every micro-batch, and
    thrown away for all but the last.

    Args:
        precision: How the sum is stored. Unset, it follows the weights as an optimizer's does.
            With any but "float32", a half-precision parameter's mean is handed over in bfloat16.
    """

    _slot = "sum"
    """The mean of the micro-batches so far, times `position / steps`."""

    def __init__(self, optimizer: Inner, steps: int, *, precision: Precision | None = None) -> None:
        self.steps = checks.Integer(1)("steps", steps)
        super().__init__(optimizer, precision)
        self._read_position()

    def _settings(self) -> dict[str, Any]:
        return {"steps": self.steps}

    def _fixed_settings(self, snapshot: Snapshot) -> dict[str, Any]:
        return self._settings() if mx.any(snapshot.scalars.get("position", mx.array(0))) else {}

    def _first_scalars(self, existing: Slots) -> Slots:
        weighted = {_MEAN_WEIGHT: mx.array(1.0)} if _MEAN_WEIGHT in existing else {}
        return {"position": mx.array(0, mx.int32), **weighted}

    def _accumulates(self) -> bool:
        return True

    @contextmanager
    def _saving(self, snapshot: Snapshot) -> Iterator[bool]:
        """Save the mean of the ranks' sums. Loaded on every rank, it gives the same update."""
        if self._is_sharded() and snapshot.scalars["position"]:
            held, scalars = snapshot.slots, snapshot.scalars
            paths, weight = sorted(held, key=dotted), scalars.get(_MEAN_WEIGHT, mx.array(1.0))
            sums = self._mean_over_ranks([decode(held[p], "sum") for p in paths], weight)
            snapshot.slots = {p: self._stored_like(held[p], x) for p, x in zip(paths, sums)}
            if _MEAN_WEIGHT in scalars:
                scalars[_MEAN_WEIGHT] = self._mean_over_ranks([weight], mx.array(1.0))[0]
        with super()._saving(snapshot) as writes:
            yield writes

    def _stored_like(self, old: Slots, total: mx.array) -> Slots:
        """Store a sum at the precision of an old one."""
        slot = Slot.signed(total.shape)
        storage = storage_of(slot, precision_for(mx.float32, old, {self._slot: slot}))
        return converted(total, self._slot, storage)

    def _read_position(self) -> None:
        position = self._store.scalars()["position"]
        self._known = (position, int(position))

    def _prepare(self, snapshot: Snapshot) -> list[Commit]:
        return [*super()._prepare(snapshot), self._read_position]

    def _propose(self, request: Request) -> Proposal:
        if request.flush and self not in request.flush:
            return self.optimizer._propose(request)
        if request.when_each is not None:  # a skipped tensor adds nothing to its sum
            gradients, key = request.applied_gradients(), (request.key, self.KIND)
            request = replace(request, gradients=gradients, when_each=None, when_any=None, key=key)
        old, position = self._stored_slots(request), self._store.scalars()["position"]
        finished = self._dropped_paths(request, position)
        due, following = self._next(request, position)
        numbers, scalars, weight = self._sum_factors(request, position)
        numbers |= {"due": due, COUNT: signed(self.step) * self.steps + position}
        given = [{GRADIENT: g, PARAMETER: p} for g, p in zip(request.gradients, request.parameters)]
        sums, means = self._run_formula(_add, request, old, given, numbers)
        if due is False:
            proposal = Proposal(list(request.parameters), applied=mx.array(False))
        else:
            when = None if due is True else due
            if weight is not None and not self._is_sharded():  # other ranks may have weight
                when = both(when, weight != 0)
            means = self._means_to_apply(means)
            batch = replace(request, gradients=means, when=when, weight=weight, flush=())
            proposal = self.optimizer._propose(batch)
        if due is True:
            sums = list(map(self._zeros, request.paths, request.parameters))
        if isinstance(following, int):
            remembered = (mx.array(following, mx.int32), following)
            proposal.commits.append(partial(setattr, self, "_known", remembered))
            following = remembered[0]
        self._add_to(proposal, request, sums, {"position": following, **scalars})
        proposal.commits.append(partial(self._store.apply, Change(dropped=finished)))
        return proposal

    def _means_to_apply(self, means: list[mx.array]) -> list[mx.array]:
        return means

    def _next(self, request: Request, position: mx.array) -> tuple[bool | mx.array, int | mx.array]:
        """Whether the batch ends here, and the next position. Python values where known."""
        # The position cached on the host is valid while the state still holds the cached array.
        known = self._known[1] if position is self._known[0] and request.when is None else None
        if request.flush:
            if self._is_sharded():  # the ranks' last batches may differ in length
                return ~self._on_all_ranks(position == 0, request.parameters), 0
            return (position > 0, position * 0) if known is None else (known > 0, 0)
        if known is None:
            return self._advance_position(self.steps, request.when)
        return known + 1 == self.steps, (known + 1) % self.steps

    def _sum_factors(
        self, request: Request, position: mx.array
    ) -> tuple[Numbers, Slots, mx.array | None]:
        """The factors of the old sum and of the gradient, new scalars, and the batch's weight."""
        mean_weight = self._store.scalars().get(_MEAN_WEIGHT)
        if request.flush:
            if mean_weight is None:
                weight = position / self.steps
            else:
                weight = mx.where(position > 0, position * mean_weight, 0.0)
            is_nested = self._is_sharded() or any(p._accumulates() for p in self._walk()[1:])
            numbers = {"keep": self.steps / mx.maximum(position, 1), "gain": mx.array(0.0)}
            return numbers, {}, weight if mean_weight is not None or is_nested else None
        counts = {} if request.when is None else {APPLIED: request.when}
        if request.weight is None and mean_weight is None:
            return {"gain": mx.array(1 / self.steps), **counts}, {}, None
        # Reset the mean weight for each batch, so that a non-finite weight does not carry over.
        mean_weight = mx.where(position > 0, 1.0 if mean_weight is None else mean_weight, 1.0)
        own = mx.array(1.0) if request.weight is None else request.weight
        total = position * mean_weight + own
        new_mean = total / (position + 1)
        divisor = mx.where(total == 0, 1.0, new_mean)
        numbers = {"keep": mean_weight / divisor, "gain": own / divisor / self.steps, **counts}
        return numbers, {_MEAN_WEIGHT: choose(request.when, new_mean, mean_weight)}, total

    def _dropped_paths(self, request: Request, position: mx.array) -> set[Path]:
        """The paths that no longer get gradients. Their sums must be dropped, never applied."""
        absent = self._store.entries.keys() - request.paths
        if absent and not request.flush and (is_placeholder(position) or position > 0):
            model = request.model
            trainable = {dotted(p) for at, p in enumerate(model.paths) if at not in model.frozen}
            if missing := trainable.intersection(map(dotted, absent)):
                raise GradientError(
                    f"This micro-batch has no gradient for {min(missing)!r}, but earlier ones did. "
                    "Pass zeros, or freeze the parameter."
                )
        return absent


def _add(old: mx.array, arrays: Slots, numbers: Numbers) -> tuple[mx.array | None, mx.array | None]:
    """Return the sum to store and the mean to apply. If `due` is a bool, one of them is None."""
    added, due = numbers["gain"] * arrays[GRADIENT].astype(mx.float32), numbers["due"]
    if "keep" in numbers:  # a micro-batch of no tokens has no weight, and a gradient of 0/0
        old, added = numbers["keep"] * old, mx.where(numbers["gain"] == 0, 0.0, added)
    total = old + added
    is_halved = SEED in arrays and arrays[PARAMETER].dtype in HALF  # only a rounded sum has a seed
    mean = total.astype(mx.bfloat16) if is_halved else total
    if isinstance(due, bool):
        return (None, mean) if due else (total, None)
    return mx.where(due, 0.0, total), mean
