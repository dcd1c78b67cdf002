"""Adamax."""

from typing import Any

import mlx.core as mx

from mlx_optim.rules import *

__all__ = ["Adamax"]


class Adamax(MomentumOptimizer):
    """Adam with the infinity norm (Kingma and Ba 2015, arXiv 1412.6980, section 7).

        m = β₁·m + (1 − β₁)·g
        v = max(β₂·v, |g|)
        p = p − lr·m / (v + ε)

    Args:
        weight_decay: An L2 penalty, added to the gradient.
        bias_correction: Divide `m` by `1 − β₁ᵗ`, as the paper and PyTorch do.
    """

    DEFAULT_BETAS = (0.9, 0.999)
    DEFAULT_EPS = 1e-8
    DEFAULT_WEIGHT_DECAY = 0.0
    DEFAULT_BIAS_CORRECTION = False
    ELEMENTWISE = True

    lr: NonNegative
    betas: Betas = DEFAULT_BETAS
    eps: NonNegative = DEFAULT_EPS
    weight_decay: Strength = DEFAULT_WEIGHT_DECAY
    bias_correction: bool = DEFAULT_BIAS_CORRECTION

    @classmethod
    def slots(cls, shape: Shape, o: Values) -> dict[str, Slot]:
        return {"m": Slot.signed(shape), "v": Slot.non_negative(shape)}

    @classmethod
    def coefficients(cls, t: mx.array, o: Values) -> dict[str, Any]:
        return {"lr": o.lr / o.betas[0].bias(t)} if o.bias_correction else {}

    @classmethod
    def rule(cls, g: mx.array, p: mx.array, s: Slots, o: Values) -> Outcome:
        g = with_l2(g, p, o)
        m = o.betas[0].average(s["m"], g)
        v = mx.maximum(o.betas[1].value * s["v"], mx.abs(g))
        return -(o.lr * cautious(m, g, o) / (v + o.eps)), {"m": m, "v": v}
