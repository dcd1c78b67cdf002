"""Lookahead."""

from typing import Any

import mlx.core as mx

from mlx_optim.core.composite import Inner
from mlx_optim.engine.request import Proposal, Request
from mlx_optim.errors import BuildError
from mlx_optim.kernels.rule import Slots
from mlx_optim.options import checks
from mlx_optim.precision.residual import add_to_weight, exact_weight, finite_part, remainder
from mlx_optim.precision.rounding import Dither
from mlx_optim.training.ema import Ema
from mlx_optim.training.wrapper import SlotWrapper

_Weight = tuple[mx.array, mx.array | None]
"""A parameter, with its residual if it has one."""


class Lookahead(SlotWrapper[Inner]):
    """Every `steps` updates, `slow += alpha·(weights − slow)` and the weights return to `slow`.

    Zhang et al. 2019, arXiv 1907.08610. Skipped steps do not count. Only `lead = weights − slow`
    is stored, so changing the weights from outside also shifts the slow weights.
    """

    _slot = "lead"

    def __init__(self, optimizer: Inner, steps: int = 5, alpha: float = 0.5) -> None:
        self.alpha = checks.fraction("alpha", alpha)
        self.steps = checks.Integer(1)("steps", steps)
        super().__init__(optimizer)
        if any(isinstance(p, Ema) and p.precision != "float32" for p in optimizer._walk()):
            raise BuildError(
                "Lookahead moves the weights, which would shift a low-precision Ema's average. "
                "Put the Ema outside: Ema(Lookahead(...), precision=...)."
            )

    def _settings(self) -> dict[str, Any]:
        return {"steps": self.steps, "alpha": self.alpha}

    def _first_scalars(self, existing: Slots) -> Slots:
        return {"position": mx.array(0, mx.int32)}

    def _propose(self, request: Request) -> Proposal:
        leads = [stored["lead"] for stored in self._stored_slots(request)]
        proposal = self.optimizer._propose(request)
        due, following = self._advance_position(self.steps, proposal.applied)
        given_back, step = mx.array(1 - self.alpha), self.step
        for i, (path, tag) in enumerate(zip(request.paths, request.tags)):
            before = (request.parameters[i], proposal.residual(path, old=True))
            after = (proposal.parameters[i], proposal.residual(path))
            moves = due & ~tag["mask"] if tag and "mask" in tag else due
            lead = _updated_lead(leads[i], before, after)
            proposal.parameters[i], residual = _moved(after, -given_back, lead, moves, step)
            leads[i] = mx.where(due, 0.0, lead)
            if residual is not None:
                proposal.replace_residual(path, residual)
        self._add_to(proposal, request, [{"lead": x} for x in leads], {"position": following})
        return proposal


@mx.compile
def _updated_lead(lead: mx.array, before: _Weight, after: _Weight) -> mx.array:
    return lead + (finite_part(exact_weight(*after)) - finite_part(exact_weight(*before)))


@mx.compile
def _moved(
    weight: _Weight, factor: mx.array, lead: mx.array, moves: mx.array, step: mx.array
) -> _Weight:
    parameter, residual = weight
    change = factor * lead + (0.0 if residual is None else remainder(parameter, residual))
    # `~step` gives other rounding noise than the optimizer has just used.
    moved, rest = add_to_weight(parameter, change, Dither(~step) if residual is None else None)
    if rest is not None and residual is not None:
        residual = mx.where(moves, rest, residual)
    return mx.where(moves, moved, parameter), residual
