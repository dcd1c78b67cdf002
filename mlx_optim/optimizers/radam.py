"""RAdam."""

from typing import Any

import mlx.core as mx

from mlx_optim.core.terms import DecoupledDecay
from mlx_optim.rules import *

__all__ = ["RAdam"]


class RAdam(DecoupledDecay, MomentumOptimizer):
    """Adam with a rectified variance, in place of a warm-up (Liu et al. 2020, arXiv 1908.03265).

        ρ∞ = 2/(1 − β₂) − 1;  ρ = ρ∞ − 2t·β₂ᵗ/(1 − β₂ᵗ)
        r = √((1 − β₂ᵗ)(ρ − 4)(ρ − 2)ρ∞ / ((ρ∞ − 4)(ρ∞ − 2)ρ))
        u = r·m / (√v + ε) if ρ ≥ 5, else m
        p = p·(1 − lr·weight_decay) − lr·u / (1 − β₁ᵗ)

    Args:
        degenerated_to_sgd: If false, only the moments change while ρ < 5.
    """

    DEFAULT_LR = 1e-3
    DEFAULT_BETAS = (0.9, 0.999)
    DEFAULT_EPS = 1e-8
    DEFAULT_WEIGHT_DECAY = 0.0
    DEFAULT_DEGENERATED_TO_SGD = True
    ELEMENTWISE = True

    lr: NonNegative = DEFAULT_LR
    betas: Betas = DEFAULT_BETAS
    eps: NonNegative = DEFAULT_EPS
    weight_decay: Strength = DEFAULT_WEIGHT_DECAY
    degenerated_to_sgd: bool = DEFAULT_DEGENERATED_TO_SGD

    @classmethod
    def slots(cls, shape: Shape, o: Values) -> dict[str, Slot]:
        return {"m": Slot.signed(shape), "v": Slot.non_negative(shape)}

    @classmethod
    def coefficients(cls, t: mx.array, o: Values) -> dict[str, Any]:
        beta1, beta2 = o.betas
        limit = 2 / beta2.complement - 1
        above_five = _rho_minus_five(t, beta2, limit)
        rho, rectified = above_five + 5, above_five > 0
        ratio = (rho - 4) / (limit - 4) * (rho - 2) / (limit - 2) * limit / rho
        r = mx.where(rectified, mx.sqrt(beta2.bias(t) * ratio), 1.0)
        lr = o.lr if o.degenerated_to_sgd else o.lr * rectified
        return {
            "rectified": rectified,
            "step_size": lr * r / beta1.bias(t),
            "decay": lr * o.weight_decay,
        }

    @classmethod
    def rule(cls, g: mx.array, p: mx.array, s: Slots, o: Values) -> Outcome:
        m = o.betas[0].average(s["m"], g)
        v = o.betas[1].average(s["v"], mx.square(g))
        divisor = mx.where(o.rectified, mx.sqrt(v) + o.eps, 1.0)
        return with_decay(o.step_size * cautious(m, g, o) / divisor, p, o), {"m": m, "v": v}


def _rho_minus_five(t: mx.array, beta2: Decay, limit: mx.array) -> mx.array:
    """ρ − 5, without the float32 cancellation that the paper's formula has in early steps.

    With x = −ln(β₂)/2, ρ = `t + L(x) − t·L(t·x)`, where `L(y) = coth y − 1/y` has a stable series.
    """
    x = -0.5 * beta2.log()
    early = (t - 5) - (t * _langevin(t * x) - _langevin(x))
    late = (limit - 5) - 2 * t * mx.exp(-2 * t * x) / beta2.bias(t)
    return mx.where(t * x < 0.5, early, late)


def _langevin(y: mx.array) -> mx.array:
    z = mx.square(y)
    return y * (1 / 3 - z * (1 / 45 - z * (2 / 945 - z / 4725)))
