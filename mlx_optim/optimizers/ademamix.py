from typing import Any

import mlx.core as mx

from mlx_optim.core.terms import DecoupledDecay
from mlx_optim.options.types import ThreeBetas
from mlx_optim.rules import *


class AdEMAMix(DecoupledDecay, MomentumOptimizer):
    """AdamW with a second, much slower momentum (Pagliardini et al. 2024, arXiv 2409.03137).

        m = β₁·m + (1 − β₁)·g
        v = β₂·v + (1 − β₂)·g²
        slow = β₃·slow + (1 − β₃)·g
        u = (m / (1 − β₁ᵗ) + alpha·slow) / (√(v / (1 − β₂ᵗ)) + ε)
        p = p·(1 − lr·weight_decay) − lr·u

    Args:
        alpha: The weight of the slow momentum.
        alpha_warmup: The number of updates over which `alpha` grows linearly from 0.
        beta3_warmup: The number of updates over which β₃'s half-life grows linearly from β₁'s.
    """

    ELEMENTWISE = True

    lr: NonNegative = 1e-3
    betas: ThreeBetas = (0.9, 0.999, 0.9999)
    alpha: NonNegative = 5.0
    eps: NonNegative = 1e-8
    weight_decay: Strength = 0.0
    alpha_warmup: int = 0
    beta3_warmup: int = 0

    @classmethod
    def slots(cls, shape: Shape, o: Values) -> dict[str, Slot]:
        return {"m": Slot.signed(shape), "v": Slot.non_negative(shape), "slow": Slot.signed(shape)}

    @classmethod
    def coefficients(cls, t: mx.array, o: Values) -> dict[str, Any]:
        beta1, beta2, beta3 = o.betas
        alpha = o.alpha * mx.minimum(t / o.alpha_warmup, 1) if o.alpha_warmup else o.alpha
        if o.beta3_warmup:
            done = mx.minimum(t / o.beta3_warmup, 1)
            log = 1 / ((1 - done) / beta1.log() + done / beta3.log())
            beta3 = Decay(mx.exp(log), -mx.expm1(log))
        # As in Adam, fold both bias corrections into scalars.
        bias, root = beta1.bias(t), mx.sqrt(beta2.bias(t))
        return {
            "beta3": beta3,
            "mix": alpha * bias,
            "step_size": o.lr * root / bias,
            "eps": o.eps * root,
            "decay": o.lr * o.weight_decay,
        }

    @classmethod
    def rule(cls, g: mx.array, p: mx.array, s: Slots, o: Values) -> Outcome:
        m = o.betas[0].average(s["m"], g)
        v = o.betas[1].average(s["v"], mx.square(g))
        slow = o.beta3.average(s["slow"], g)
        descent = o.step_size * cautious(m + o.mix * slow, g, o) / (mx.sqrt(v) + o.eps)
        return with_decay(descent, p, o), {"m": m, "v": v, "slow": slow}
