import mlx.core as mx

from mlx_optim.core.terms import DecoupledDecay
from mlx_optim.rules import *


class Lion(DecoupledDecay, MomentumOptimizer):
    """Steps by the sign of a momentum (Chen et al. 2023, arXiv 2302.06675).

        c = β₁·m + (1 − β₁)·g
        m = β₂·m + (1 − β₂)·g
        p = p·(1 − lr·weight_decay) − lr·sign(c)

    β₂ defaults to 0.999 as in mlx-rs; the paper and MLX use 0.99.
    """

    ELEMENTWISE = True

    lr: NonNegative
    betas: Betas = (0.9, 0.999)
    weight_decay: Strength = 0.0

    @classmethod
    def slots(cls, shape: Shape, o: Values) -> dict[str, Slot]:
        return {"m": Slot.signed(shape)}

    @classmethod
    def rule(cls, g: mx.array, p: mx.array, s: Slots, o: Values) -> Outcome:
        direction = mx.sign(o.betas[0].average(s["m"], g))
        m = o.betas[1].average(s["m"], g)
        return with_decay(o.lr * cautious(direction, g, o), p, o), {"m": m}
