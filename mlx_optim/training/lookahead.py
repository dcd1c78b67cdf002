"""Lookahead."""

from functools import partial
from typing import Any

import mlx.core as mx

from mlx_optim.core.composite import Holder, Inner
from mlx_optim.core.updatable import Updatable
from mlx_optim.engine.request import Proposal, Request
from mlx_optim.errors import BuildError
from mlx_optim.options import checks
from mlx_optim.precision.residual import HALF, RESIDUAL, add, exact_weight, remainder
from mlx_optim.precision.rounding import Dither, round_stochastically
from mlx_optim.training.ema import Ema
from mlx_optim.training.wrapper import Periodic

__all__ = ["Lookahead"]

_Weight = tuple[mx.array, mx.array | None]
"""A parameter, with its residual if it has one."""


class Lookahead(Periodic[Inner]):
    """Every `steps` updates, `slow += alpha·(weights − slow)` and the weights return to `slow`.

    Zhang et al. 2019, arXiv 1907.08610. Skipped steps do not count. Only the `lead`, `weights −
    slow`, is stored, so weights that are changed from outside take the slow ones along.
    """

    _slot = "lead"

    def __init__(self, optimizer: Inner, steps: int = 5, alpha: float = 0.5) -> None:
        self.alpha = checks.fraction("alpha", alpha)
        super().__init__(optimizer, steps)
        if _holds_a_lag(optimizer):
            raise BuildError(
                "Lookahead moves the weights, which would take a compact Ema's average along. "
                "Put the Ema outside: Ema(Lookahead(...), precision=...)."
            )

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | {"alpha": self.alpha}

    def _propose(self, request: Request) -> Proposal:
        leads = [stored["lead"] for stored in self._kept(request)]
        proposal = self.optimizer._propose(request)
        due, following = self._tick(proposal.applied)
        given_back, step = mx.array(1 - self.alpha), self.step
        for i, (path, tag) in enumerate(zip(request.paths, request.tags)):
            residual, slots = proposal.residuals.get(path, (None, {}))
            before, after = (
                (request.parameters[i], slots.get(RESIDUAL)),
                (proposal.parameters[i], residual),
            )
            moves = due & ~tag["mask"] if tag and "mask" in tag else due
            lead = _lengthened(leads[i], before, after)
            proposal.parameters[i], residual = _moved(after, -given_back, lead, moves, step)
            leads[i] = mx.where(due, 0.0, lead)
            if residual is not None:
                proposal.residuals[path] = (residual, slots)
                proposal.commits.append(partial(slots.__setitem__, RESIDUAL, residual))
        return self._add_to(proposal, request, [{"lead": x} for x in leads], position=following)


def _holds_a_lag(optimizer: Updatable) -> bool:
    if isinstance(optimizer, Ema) and optimizer.precision != "float32":
        return True
    return isinstance(optimizer, Holder) and any(map(_holds_a_lag, optimizer._parts().values()))


@mx.compile
def _lengthened(lead: mx.array, before: _Weight, after: _Weight) -> mx.array:
    return lead + (exact_weight(*after) - exact_weight(*before))


@mx.compile
def _moved(
    weight: _Weight, factor: mx.array, lead: mx.array, moves: mx.array, step: mx.array
) -> _Weight:
    (parameter, residual), change = weight, factor * lead
    if residual is not None:
        moved, rest = add(parameter, remainder(parameter, residual) + change)
        residual = mx.where(moves, rest, residual)
    elif parameter.dtype in HALF:
        noise = Dither(~step).draw(lead.shape)  # not the noise that the optimizer has just used
        moved = round_stochastically(parameter + change, parameter.dtype, noise)
    else:
        moved = parameter + change
    return mx.where(moves, moved, parameter), residual
