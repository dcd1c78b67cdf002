"""Gradient accumulation."""

from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx

from mlx_optim.core.composite import Inner
from mlx_optim.engine.request import Proposal, Request
from mlx_optim.errors import GradientError
from mlx_optim.kernels.rule import Slots
from mlx_optim.kernels.step import APPLIED, GRADIENT, PARAMETER
from mlx_optim.options import checks
from mlx_optim.options.scalars import signed
from mlx_optim.options.values import Numbers
from mlx_optim.precision.residual import HALF
from mlx_optim.precision.slots import Precision
from mlx_optim.state.commit import Commit
from mlx_optim.state.store import Change
from mlx_optim.storage.snapshot import COUNT, Snapshot
from mlx_optim.training.wrapper import Wrapper
from mlx_optim.tree.paths import Path, dotted

__all__ = ["Accumulate"]


class Accumulate(Wrapper[Inner]):
    """Hands `optimizer` the mean of every `steps` micro-batches, summed in float32.

    Transforms, the guard and schedules see only that mean, as they would one large batch. Inside
    `mx.compile` the optimizer's kernels run for every micro-batch, and their results are kept on
    the last. The micro-batches of one batch need gradients for the same parameters.

    Args:
        precision: How the sum is stored. With any but "float32", the mean for half-precision
            parameters is handed over in bfloat16.
    """

    _slot = "sum"

    def __init__(self, optimizer: Inner, steps: int, *, precision: Precision = "float32") -> None:
        self.steps = checks.Integer(1)("steps", steps)
        super().__init__(optimizer, precision)
        self._read_position()

    def _settings(self) -> dict[str, Any]:
        return {"steps": self.steps}

    def _first_scalars(self, at_hand: Slots) -> Slots:
        return {"position": mx.array(0, mx.int32)}

    def _read_position(self) -> None:
        position = self._store.scalars()["position"]
        self._known = (position, int(position))

    def _prepare(self, snapshot: Snapshot) -> list[Commit]:
        return [*super()._prepare(snapshot), self._read_position]

    def _propose(self, request: Request) -> Proposal:
        old = self._kept(request)
        # The host knows the position for as long as the state holds the array that it put there.
        is_known = self._store.scalars()["position"] is self._known[0]
        finished = self._finished(request, is_between_batches=is_known and self._known[1] == 0)
        if is_known and request.when is None:
            proposal = self._decide_on_host(request, old)
        else:
            due, following = self._tick(self.steps, request.when)
            counts = {} if request.when is None else {APPLIED: request.when}
            sums, means = self._added(request, old, due=due, **counts)
            proposal = self.optimizer._propose(replace(request, gradients=means, when=due))
            self._add_to(proposal, request, sums, position=following)
        proposal.commits.append(partial(self._store.apply, Change(dropped=finished)))
        return proposal

    def _finished(self, request: Request, is_between_batches: bool) -> set[Path]:
        """The sums of parameters that no longer get gradients, which must never be applied."""
        store, model = self._store, request.model
        absent = store.entries.keys() - {store.find(path, model) for path in request.paths}
        if absent and not is_between_batches:
            trainable = {dotted(p) for at, p in enumerate(model.paths) if at not in model.frozen}
            if missing := trainable.intersection(map(dotted, absent)):
                raise GradientError(
                    f"This micro-batch has no gradient for {min(missing)!r}, as earlier ones had. "
                    "Pass zeros, or freeze the parameter."
                )
        return absent

    def _decide_on_host(self, request: Request, old: list[Slots]) -> Proposal:
        following = (self._known[1] + 1) % self.steps
        sums, means = self._added(request, old, due=not following)
        if following:
            proposal = Proposal(list(request.parameters), applied=mx.array(False))
        else:
            proposal = self.optimizer._propose(replace(request, gradients=means))
            sums = [self._zeros(parameter.shape) for parameter in request.parameters]
        position = mx.array(following, mx.int32)
        proposal.commits.append(lambda: setattr(self, "_known", (position, following)))
        return self._add_to(proposal, request, sums, position=position)

    def _added(
        self, request: Request, old: list[Slots], **numbers: Any
    ) -> tuple[list[Slots], list[mx.array]]:
        numbers |= {"weight": mx.array(1 / self.steps), "is_compact": self._is_compact}
        numbers[COUNT] = signed(self.step) * self.steps + self._store.scalars()["position"]
        given = ({GRADIENT: g, PARAMETER: p} for g, p in zip(request.gradients, request.parameters))
        return self._follow(_add, request, old, given, numbers)


def _add(old: mx.array, arrays: Slots, numbers: Numbers) -> tuple[mx.array | None, mx.array | None]:
    """The sum to keep and the mean to hand over. The host may know that only one is needed."""
    total, due = old + numbers["weight"] * arrays[GRADIENT].astype(mx.float32), numbers["due"]
    is_halved = numbers["is_compact"] and arrays[PARAMETER].dtype in HALF
    mean = total.astype(mx.bfloat16) if is_halved else total
    if isinstance(due, bool):
        return (None, mean) if due else (total, None)
    return mx.where(due, 0.0, total), mean
