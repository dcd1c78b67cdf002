import math

import mlx.core as mx

from mlx_optim.core.terms import DecoupledDecay
from mlx_optim.optimizers.adam import AdamFamily, moments
from mlx_optim.rules import *


class AdamP(DecoupledDecay, AdamFamily):
    """Adam without the steps that only lengthen scale-invariant weights (Heo et al. 2021,
    arXiv 2006.08217).

        u = m / (√(v / (1 − β₂ᵗ)) + ε)
        p = p·(1 − lr·weight_decay) − lr·u / (1 − β₁ᵗ)

    A tensor counts as scale-invariant if each of its rows, or else the whole tensor, is nearly
    orthogonal to its gradient. Then `u` loses its component along those rows.

    Args:
        delta: A row of length n counts as orthogonal if its |cosine| is below `delta / √n`.
        wd_ratio: Multiplies the weight decay of a scale-invariant tensor.
        nesterov: Use `β₁·m + (1 − β₁)·g` in place of `m`.
    """

    lr: NonNegative = 1e-3
    delta: NonNegative = 0.1
    wd_ratio: NonNegative = 0.1
    nesterov: bool = False

    @classmethod
    def coefficients(cls, t: mx.array, o: Values) -> dict[str, mx.array]:
        step_size, correction = o.lr / o.betas[0].bias(t), mx.rsqrt(o.betas[1].bias(t))
        return {"step_size": step_size, "correction": correction, "decay": o.lr * o.weight_decay}

    @classmethod
    def rule(cls, g: mx.array, p: mx.array, s: Slots, o: Values) -> Outcome:
        m, v = moments(g, s, o)
        direction = o.betas[0].average(m, g) if o.nesterov else m
        u = cautious(direction, g, o) / (mx.sqrt(v) * o.correction + o.eps)
        decaying = p
        if p.ndim >= 2:
            radial, invariant = _radial_part(g, p, u, o)
            u, decaying = u - radial * p, mx.where(invariant, o.wd_ratio, 1.0) * p
        return with_decay(o.step_size * u, decaying, o), {"m": m, "v": v}


def _radial_part(g: mx.array, p: mx.array, u: mx.array, o: Values) -> tuple[mx.array, mx.array]:
    """Return the multiple of `p` to subtract from `u`, and whether `p` is scale-invariant."""

    def view(sums: list[mx.array], length: int) -> tuple[mx.array, mx.array]:
        gp, gg, pp, up = sums
        norm = mx.sqrt(pp) + o.eps
        cosine = mx.abs(gp) / ((mx.sqrt(gg) + o.eps) * norm)
        return up / mx.square(norm), mx.all(cosine < o.delta / math.sqrt(length))

    axes = list(range(1, p.ndim))
    by_row = [mx.sum(x, axes, keepdims=True) for x in (g * p, g * g, p * p, u * p)]
    row_part, rows_orthogonal = view(by_row, p.size // p.shape[0])
    whole_part, whole_orthogonal = view([mx.sum(x) for x in by_row], p.size)
    radial = mx.where(rows_orthogonal, row_part, mx.where(whole_orthogonal, whole_part, 0.0))
    return boundary(radial), rows_orthogonal | whole_orthogonal
