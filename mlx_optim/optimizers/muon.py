"""Muon."""

import math
from typing import Any, ClassVar, Literal

import mlx.core as mx

from mlx_optim.rules import *

__all__ = ["Muon"]


class Muon(MomentumOptimizer):
    """Momentum, orthogonalised by Newton-Schulz iterations (Jordan et al. 2024).

        v = μ·v + (1 − μ)·g
        u = μ·v + (1 − μ)·g with Nesterov, else v
        p = p·(1 − lr·weight_decay) − lr·√max(1, rows/columns)·orthogonalise(u)

    A tensor is viewed as a matrix with one row for each index of axis 0. Vectors get the plain
    momentum step; `muon_with_adamw` gives them, and the embeddings, to AdamW instead.

    Args:
        ns_steps: The number of iterations.
        decoupled_weight_decay: If false, the decay is an L2 penalty in the gradient, as in MLX.
        scale_by: Whether rows and columns are those of the "matrix", or as in MLX the
            "last_axes" of the tensor. They differ for convolutions.
    """

    DEFAULT_MOMENTUM = 0.95
    DEFAULT_WEIGHT_DECAY = 0.01
    DEFAULT_NESTEROV = True
    DEFAULT_NS_STEPS = 5
    DEFAULT_DECOUPLED_WEIGHT_DECAY = True
    DEFAULT_SCALE_BY: ClassVar[Literal["matrix", "last_axes"]] = "matrix"

    lr: NonNegative
    momentum: Beta = DEFAULT_MOMENTUM
    weight_decay: Strength = DEFAULT_WEIGHT_DECAY
    nesterov: bool = DEFAULT_NESTEROV
    ns_steps: int = DEFAULT_NS_STEPS
    decoupled_weight_decay: bool = DEFAULT_DECOUPLED_WEIGHT_DECAY
    scale_by: Literal["matrix", "last_axes"] = DEFAULT_SCALE_BY

    @classmethod
    def slots(cls, shape: Shape, o: Values) -> dict[str, Slot]:
        return {"v": Slot.signed(shape)}

    @classmethod
    def coefficients(cls, t: mx.array, o: Values) -> dict[str, Any]:
        return {"decay": o.lr * o.weight_decay}

    @classmethod
    def rule(cls, g: mx.array, p: mx.array, s: Slots, o: Values) -> Outcome:
        g = g if o.decoupled_weight_decay else with_l2(g, p, o)
        v = o.momentum.average(s["v"], g)
        u = o.momentum.average(v, g) if o.nesterov else v
        rate = o.lr
        if u.ndim >= 2:
            matrix = u.reshape(u.shape[0], -1)
            rows, columns = matrix.shape if o.scale_by == "matrix" else u.shape[-2:]
            u = _orthogonalise(matrix, o.ns_steps).reshape(u.shape)
            rate = boundary(rate * boundary(mx.array(math.sqrt(max(1, rows / columns)))))
        descent = rate * cautious(u, g, o)
        return with_decay(descent, p, o) if o.decoupled_weight_decay else -descent, {"v": v}


def _orthogonalise(x: mx.array, steps: int) -> mx.array:
    """Push every singular value towards 1 with the quintic `a·σ + b·σ³ + c·σ⁵`."""
    if x.shape[0] > x.shape[1]:
        return _orthogonalise(x.T, steps).T
    x = x / boundary(mx.sqrt(mx.sum(mx.square(x))) + 1e-7)
    a, b, c = 3.4445, -4.7750, 2.0315
    # Recent GPUs round a product's factors to 11 bits. So `a·x` stays out of the product, and the
    # Gram matrix, whose condition number is squared, is made anew in every step.
    for _ in range(steps):
        gram = x @ x.T
        x = mx.addmm(x, mx.addmm(gram, gram, gram, alpha=c, beta=b), x, beta=a)
    return x
