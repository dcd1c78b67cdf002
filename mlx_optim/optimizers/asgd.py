"""Averaged SGD."""

from typing import Any

import mlx.core as mx

from mlx_optim.rules import *

__all__ = ["ASGD"]


class ASGD(AveragingOptimizer):
    """SGD with an average of its iterates (Polyak and Juditsky 1992).

        η = lr / (1 + lambd·lr·(t − 1))^alpha
        p = p·(1 − lambd·η) − η·g
        average = average + (p − average) / max(1, t − 1 − t0)

    Evaluate and export the average, from `averaged` or `averaged_parameters`.

    Args:
        lambd: Decays both the learning rate and the weights.
        t0: The updates before averaging begins. Until then the average is the weight.
        weight_decay: An L2 penalty, added to the gradient.
    """

    DEFAULT_LR = 1e-2
    DEFAULT_LAMBD = 1e-4
    DEFAULT_ALPHA = 0.75
    DEFAULT_T0 = 1e6
    DEFAULT_WEIGHT_DECAY = 0.0
    ELEMENTWISE = True
    EXACT_WEIGHTS = True

    lr: NonNegative = DEFAULT_LR
    lambd: NonNegative = DEFAULT_LAMBD
    alpha: NonNegative = DEFAULT_ALPHA
    t0: NonNegative = DEFAULT_T0
    weight_decay: Strength = DEFAULT_WEIGHT_DECAY

    @classmethod
    def slots(cls, shape: Shape, o: Values) -> dict[str, Slot]:
        return {"average": Slot.exact(shape)}

    @classmethod
    def coefficients(cls, t: mx.array, o: Values) -> dict[str, Any]:
        eta = o.lr / (1 + o.lambd * o.lr * (t - 1)) ** o.alpha
        return {"eta": eta, "decay": o.lambd * eta, "share": 1 / mx.maximum(1, t - 1 - o.t0)}

    @classmethod
    def rule(cls, g: mx.array, p: mx.array, s: Slots, o: Values) -> Outcome:
        change = -(o.decay * p + o.eta * with_l2(g, p, o))
        return change, {"average": s["average"] + o.share * (p - s["average"] + change)}

    @classmethod
    def average(cls, p: mx.array, s: Slots, o: Values) -> mx.array:
        return mx.where(s["count"] > 0, s["average"], p)
