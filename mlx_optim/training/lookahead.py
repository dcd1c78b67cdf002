"""Lookahead."""

from functools import partial
from typing import Any

import mlx.core as mx

from mlx_optim import checks
from mlx_optim.core.request import Proposal, Request
from mlx_optim.core.rule import Slots
from mlx_optim.core.updatable import Updatable
from mlx_optim.fusion import choose
from mlx_optim.precision.residual import HALF, RESIDUAL, add, exact_weight
from mlx_optim.precision.rounding import Dither, round_stochastically
from mlx_optim.training.wrapper import Wrapper

__all__ = ["Lookahead"]


class Lookahead(Wrapper):
    """Every `steps` updates, `slow += alpha·(weights − slow)` and the weights return to `slow`.

    Zhang et al. 2019, arXiv 1907.08610. The slow weights are float32. Skipped steps do not count.
    """

    _slot = "slow"

    def __init__(self, optimizer: Updatable, steps: int = 5, alpha: float = 0.5) -> None:
        self.steps = checks.Integer(1)("steps", steps)
        self.alpha = checks.fraction("alpha", alpha)
        super().__init__(optimizer)

    def _settings(self) -> dict[str, Any]:
        return {"steps": self.steps, "alpha": self.alpha}

    def _first_scalars(self, at_hand: Slots) -> Slots:
        return {"position": mx.array(0, mx.int32)}

    def _propose(self, request: Request) -> Proposal:
        slows, step = self._kept(request), self.step
        proposal = self.optimizer._propose(request)
        position = self._store.scalars()["position"]
        following = choose(proposal.applied, (position + 1) % self.steps, position)
        due = position == self.steps - 1
        due = due if proposal.applied is None else due & proposal.applied
        alpha = mx.array(self.alpha)
        for i, (path, tag) in enumerate(zip(request.paths, request.tags)):
            moves = due & ~tag["mask"] if tag and "mask" in tag else due
            slows[i], proposal.parameters[i], residual = _pull_back(
                slows[i], proposal.parameters[i], proposal.residual(path), moves, alpha, step
            )
            if residual is not None:
                slots = proposal.residuals[path][1]
                proposal.residuals[path] = (residual, slots)
                proposal.commits.append(partial(slots.__setitem__, RESIDUAL, residual))
        return self._add_to(proposal, request, slows, position=following)


@mx.compile
def _pull_back(
    slow: mx.array,
    fast: mx.array,
    residual: mx.array | None,
    moves: mx.array,
    alpha: mx.array,
    step: mx.array,
) -> tuple[mx.array, mx.array, mx.array | None]:
    slow = mx.where(moves, slow + alpha * (exact_weight(fast, residual) - slow), slow)
    if residual is not None:
        rounded, rest = add(fast, slow - fast.astype(mx.float32))
        residual = mx.where(moves, rest, residual)
    elif fast.dtype in HALF:
        rounded = round_stochastically(slow, fast.dtype, Dither(step).draw(slow.shape))
    else:
        rounded = slow.astype(fast.dtype)
    return slow, mx.where(moves, rounded, fast), residual
