from typing import ClassVar

import mlx.core as mx

from mlx_optim.core.terms import DecoupledDecay
from mlx_optim.optimizers.adam import AdamFamily, moments
from mlx_optim.rules import *


class NAdam(DecoupledDecay, AdamFamily):
    """Adam with Nesterov momentum (Dozat 2016). `m` and `v` are Adam's.

        μₜ = β₁·(1 − 0.96^(t·momentum_decay) / 2);  Πₜ = μ₁·μ₂·…·μₜ
        u = μₜ₊₁·m / (1 − Πₜ₊₁) + (1 − μₜ)·g / (1 − Πₜ)
        p = p − lr·u / (√(v / (1 − β₂ᵗ)) + ε)

    Args:
        weight_decay: An L2 penalty, added to the gradient.
        momentum_decay: How fast μ rises from β₁/2 to β₁.
        decoupled_weight_decay: Multiply `p` by `1 − lr·weight_decay` instead, as AdamW does.
    """

    ELEMENTWISE = True
    RUNNING: ClassVar = {"mu_product": 1.0}

    lr: NonNegative = 2e-3
    momentum_decay: NonNegative = 4e-3
    decoupled_weight_decay: bool = False

    @classmethod
    def coefficients(cls, t: mx.array, o: Values) -> dict[str, mx.array]:
        beta1, beta2 = o.betas
        mu, next_mu = (beta1.value * (1 - 0.96 ** (n * o.momentum_decay) / 2) for n in (t, t + 1))
        product, root = o.mu_product * mu, mx.sqrt(beta2.bias(t))
        return {
            "mu_product": product,
            "m_rate": o.lr * root * next_mu / (1 - product * next_mu),
            "g_rate": o.lr * root * (1 - mu) / (1 - product),
            "eps": o.eps * root,
            "decay": o.lr * o.weight_decay,
        }

    @classmethod
    def rule(cls, g: mx.array, p: mx.array, s: Slots, o: Values) -> Outcome:
        g = g if o.decoupled_weight_decay else with_l2(g, p, o)
        m, v = moments(g, s, o)
        descent = cautious(o.m_rate * m + o.g_rate * g, g, o) / (mx.sqrt(v) + o.eps)
        return with_decay(descent, p, o) if o.decoupled_weight_decay else -descent, {"m": m, "v": v}
