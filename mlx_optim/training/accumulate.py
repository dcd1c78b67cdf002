"""Gradient accumulation."""

from dataclasses import replace
from typing import Any

import mlx.core as mx

from mlx_optim import checks
from mlx_optim.core.request import Commit, Proposal, Request
from mlx_optim.core.rule import Slots
from mlx_optim.core.updatable import Updatable
from mlx_optim.fusion import choose
from mlx_optim.snapshot import Snapshot
from mlx_optim.training.wrapper import Wrapper

__all__ = ["Accumulate"]


class Accumulate(Wrapper):
    """Hands `optimizer` the mean of every `steps` micro-batches, summed in float32.

    Transforms, the guard and schedules see only that mean, as they would one large batch. Inside
    `mx.compile` the optimizer's kernels run for every micro-batch, and their results are kept on
    the last. A parameter that the last micro-batch lacks keeps its sum until its next update.
    """

    _slot = "sum"

    def __init__(self, optimizer: Updatable, steps: int) -> None:
        self.steps = checks.Integer(1)("steps", steps)
        super().__init__(optimizer)
        self._read_position()

    def _settings(self) -> dict[str, Any]:
        return {"steps": self.steps}

    def _first_scalars(self, at_hand: Slots) -> Slots:
        return {"position": mx.array(0, mx.int32)}

    def _first_value(self, parameter: mx.array) -> mx.array:
        return mx.zeros(parameter.shape)

    def _read_position(self) -> None:
        position = self._store.scalars()["position"]
        self._known = (position, int(position))

    def _prepare(self, snapshot: Snapshot) -> list[Commit]:
        return [*super()._prepare(snapshot), self._read_position]

    def _propose(self, request: Request) -> Proposal:
        weight = mx.array(1 / self.steps)
        old = self._kept(request)
        sums = [_add(total, g, weight) for total, g in zip(old, request.gradients)]
        position = self._store.scalars()["position"]
        # The host knows the position for as long as the state holds the array that it put there.
        if position is self._known[0] and request.when is None:
            return self._decide_on_host(request, sums)

        following = choose(request.when, (position + 1) % self.steps, position)
        due = position == self.steps - 1
        due = due if request.when is None else due & request.when
        proposal = self.optimizer._propose(replace(request, gradients=sums, when=due))
        sums = [mx.where(due, 0.0, choose(request.when, new, kept)) for new, kept in zip(sums, old)]
        return self._add_to(proposal, request, sums, position=following)

    def _decide_on_host(self, request: Request, sums: list[mx.array]) -> Proposal:
        following = (self._known[1] + 1) % self.steps
        if following:
            proposal = Proposal(list(request.parameters), applied=mx.array(False))
        else:
            proposal = self.optimizer._propose(replace(request, gradients=sums))
            sums = [mx.broadcast_to(mx.array(0.0), total.shape) for total in sums]
        position = mx.array(following, mx.int32)
        proposal.commits.append(lambda: setattr(self, "_known", (position, following)))
        return self._add_to(proposal, request, sums, position=position)


@mx.compile
def _add(total: mx.array, gradient: mx.array, weight: mx.array) -> mx.array:
    return total + weight * gradient.astype(mx.float32)
