"""Gradient accumulation."""

from dataclasses import replace
from functools import partial

import mlx.core as mx

from mlx_optim.core.composite import Inner
from mlx_optim.core.request import Commit, Proposal, Request
from mlx_optim.errors import GradientError
from mlx_optim.fusion import choose
from mlx_optim.snapshot import Snapshot
from mlx_optim.training.wrapper import Periodic
from mlx_optim.trees import Path, dotted

__all__ = ["Accumulate"]


class Accumulate(Periodic[Inner]):
    """Hands `optimizer` the mean of every `steps` micro-batches, summed in float32.

    Transforms, the guard and schedules see only that mean, as they would one large batch. Inside
    `mx.compile` the optimizer's kernels run for every micro-batch, and their results are kept on
    the last. The micro-batches of one batch need gradients for the same parameters.
    """

    _slot = "sum"

    def __init__(self, optimizer: Inner, steps: int) -> None:
        super().__init__(optimizer, steps)
        self._read_position()

    def _read_position(self) -> None:
        position = self._store.scalars()["position"]
        self._known = (position, int(position))

    def _prepare(self, snapshot: Snapshot) -> list[Commit]:
        return [*super()._prepare(snapshot), self._read_position]

    def _propose(self, request: Request) -> Proposal:
        weight = mx.array(1 / self.steps)
        old = self._kept(request)
        sums = [_add(total, g, weight) for total, g in zip(old, request.gradients)]
        # The host knows the position for as long as the state holds the array that it put there.
        is_known = self._store.scalars()["position"] is self._known[0]
        finished = self._finished(request, is_between_batches=is_known and self._known[1] == 0)
        if is_known and request.when is None:
            proposal = self._decide_on_host(request, sums)
        else:
            due, following = self._tick(request.when)
            proposal = self.optimizer._propose(replace(request, gradients=sums, when=due))
            sums = [mx.where(due, 0.0, choose(request.when, *pair)) for pair in zip(sums, old)]
            self._add_to(proposal, request, sums, position=following)
        proposal.commits += [partial(self._store.drop, path) for path in finished]
        return proposal

    def _finished(self, request: Request, is_between_batches: bool) -> set[Path]:
        """The sums of parameters that no longer get gradients, which must never be applied."""
        store, model = self._store, request.model
        absent = store.entries.keys() - {store.find(path, model) for path in request.paths}
        if absent and model and not is_between_batches:
            trainable = {dotted(p) for at, p in enumerate(model.paths) if at not in model.frozen}
            if missing := trainable.intersection(map(dotted, absent)):
                raise GradientError(
                    f"This micro-batch has no gradient for {min(missing)!r}, as earlier ones had. "
                    "Pass zeros, or freeze the parameter."
                )
        return absent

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
