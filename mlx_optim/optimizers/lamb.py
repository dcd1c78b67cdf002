import mlx.core as mx

from mlx_optim.core.terms import DecoupledDecay, where_decaying
from mlx_optim.optimizers.adam import AdamFamily, moments
from mlx_optim.rules import *


class LAMB(DecoupledDecay, AdamFamily):
    """AdamW whose step for each tensor is `lr` times that tensor's norm (You et al. 2020,
    arXiv 1904.00962).

        m = β₁·m + (1 − β₁)·g
        v = β₂·v + (1 − β₂)·g²
        u = m / (1 − β₁ᵗ) / (√(v / (1 − β₂ᵗ)) + ε) + weight_decay·p
        p = p − lr·(‖p‖ / ‖u‖)·u

    The ratio is 1 while either norm is zero.

    Args:
        bias_correction: If false, leave out the divisions by `1 − βᵗ`.
    """

    lr: NonNegative = 1e-3
    eps: NonNegative = 1e-6
    weight_decay: Strength = 0.01
    bias_correction: bool = True

    @classmethod
    def coefficients(cls, t: mx.array, o: Values) -> dict[str, mx.array | float]:
        if not o.bias_correction:
            return {"correction": 1.0}
        root = mx.sqrt(o.betas[1].bias(t))
        return {"correction": root / o.betas[0].bias(t), "eps": o.eps * root}

    @classmethod
    def rule(cls, g: mx.array, p: mx.array, s: Slots, o: Values) -> Outcome:
        m, v = moments(g, s, o)
        u = o.correction * cautious(m, g, o) / (mx.sqrt(v) + o.eps)
        u = with_l2(u, where_decaying(p, u, p, o), o)
        p_size, u_size = mx.sum(mx.square(p)), mx.sum(mx.square(u))
        trust = mx.where(mx.minimum(p_size, u_size) > 0, mx.sqrt(p_size) / mx.sqrt(u_size), 1.0)
        return boundary(-o.lr * trust) * u, {"m": m, "v": v}
