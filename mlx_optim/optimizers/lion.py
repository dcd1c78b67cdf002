"""Lion."""

from typing import Any

import mlx.core as mx

from mlx_optim.core.terms import DecoupledDecay
from mlx_optim.rules import *

__all__ = ["Lion"]


class Lion(DecoupledDecay, MomentumOptimizer):
    """Steps by the sign of a momentum (Chen et al. 2023, arXiv 2302.06675).

        c = β₁·m + (1 − β₁)·g
        m = β₂·m + (1 − β₂)·g
        p = p·(1 − lr·weight_decay) − lr·sign(c)

    β₂ defaults to 0.999 as in mlx-rs; the paper and MLX use 0.99.
    """

    DEFAULT_BETAS = (0.9, 0.999)
    DEFAULT_WEIGHT_DECAY = 0.0
    ELEMENTWISE = True

    lr: NonNegative
    betas: Betas = DEFAULT_BETAS
    weight_decay: Strength = DEFAULT_WEIGHT_DECAY

    @classmethod
    def slots(cls, shape: Shape, o: Values) -> dict[str, Slot]:
        return {"m": Slot.signed(shape)}

    @classmethod
    def coefficients(cls, t: mx.array, o: Values) -> dict[str, Any]:
        return {"decay": o.lr * o.weight_decay}

    @classmethod
    def rule(cls, g: mx.array, p: mx.array, s: Slots, o: Values) -> Outcome:
        direction = mx.sign(o.betas[0].average(s["m"], g))
        m = o.betas[1].average(s["m"], g)
        return with_decay(o.lr * cautious(direction, g, o), p, o), {"m": m}
