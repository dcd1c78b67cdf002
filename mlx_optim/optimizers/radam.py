from dataclasses import KW_ONLY

import mlx.core as mx

from mlx_optim.core.terms import DecoupledDecay
from mlx_optim.optimizers.adam import AdamFamily, moments
from mlx_optim.rules import *


class RAdam(DecoupledDecay, AdamFamily):
    """Adam with a rectified variance, in place of a warm-up (Liu et al. 2020, arXiv 1908.03265).

        ρ∞ = 2/(1 − β₂) − 1;  ρ = ρ∞ − 2t·β₂ᵗ/(1 − β₂ᵗ)
        r = √((1 − β₂ᵗ)(ρ − 4)(ρ − 2)ρ∞ / ((ρ∞ − 4)(ρ∞ − 2)ρ))
        u = r·m / (√v + ε) if ρ ≥ 5, else m
        p = p·(1 − lr·weight_decay) − lr·u / (1 − β₁ᵗ)

    Args:
        degenerated_to_sgd: If false, only the moments change while ρ < 5.
        decoupled_weight_decay: If false, the decay is an L2 penalty, added to the gradient.
    """

    ELEMENTWISE = True

    lr: NonNegative = 1e-3
    degenerated_to_sgd: bool = True
    _: KW_ONLY
    decoupled_weight_decay: bool = True

    @classmethod
    def coefficients(cls, t: mx.array, o: Values) -> dict[str, mx.array]:
        beta1, beta2 = o.betas
        limit = 2 / beta2.complement - 1
        above_five = _rho_minus_five(t, beta2, limit)
        rho, rectified = above_five + 5, above_five > 0
        ratio = (rho - 4) / (limit - 4) * (rho - 2) / (limit - 2) * limit / rho
        r = mx.where(rectified, mx.sqrt(beta2.bias(t) * ratio), 1.0)
        lr = o.lr if o.degenerated_to_sgd else o.lr * rectified
        step_size = lr * r / beta1.bias(t)
        return {"rectified": rectified, "step_size": step_size, "decay": lr * o.weight_decay}

    @classmethod
    def rule(cls, g: mx.array, p: mx.array, s: Slots, o: Values) -> Outcome:
        g = g if o.decoupled_weight_decay else with_l2(g, p, o)
        m, v = moments(g, s, o)
        divisor = mx.where(o.rectified, mx.sqrt(v) + o.eps, 1.0)
        descent = o.step_size * cautious(m, g, o) / divisor
        return with_decay(descent, p, o) if o.decoupled_weight_decay else -descent, {"m": m, "v": v}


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
