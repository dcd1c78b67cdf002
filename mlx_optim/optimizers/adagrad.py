"""AdaGrad."""

from typing import Any

import mlx.core as mx

from mlx_optim.rules import *

__all__ = ["AdaGrad"]


class AdaGrad(Optimizer):
    """Divides by the root of all squared gradients so far (Duchi et al. 2011).

        v = v + g²
        p = p − lr·g / (√v + ε)

    Args:
        weight_decay: An L2 penalty, added to the gradient.
        lr_decay: Divide the learning rate by `1 + (t − 1)·lr_decay`.
        initial_accumulator_value: Added to `v` under the root.
    """

    DEFAULT_EPS = 1e-8
    DEFAULT_WEIGHT_DECAY = 0.0
    DEFAULT_LR_DECAY = 0.0
    DEFAULT_INITIAL_ACCUMULATOR_VALUE = 0.0
    ELEMENTWISE = True

    lr: NonNegative
    eps: NonNegative = DEFAULT_EPS
    weight_decay: Strength = DEFAULT_WEIGHT_DECAY
    lr_decay: Strength = DEFAULT_LR_DECAY
    initial_accumulator_value: Strength = DEFAULT_INITIAL_ACCUMULATOR_VALUE

    @classmethod
    def slots(cls, shape: Shape, o: Values) -> dict[str, Slot]:
        return {"v": Slot.non_negative(shape)}

    @classmethod
    def coefficients(cls, t: mx.array, o: Values) -> dict[str, Any]:
        return {"lr": o.lr / (1 + (t - 1) * o.lr_decay)} if o.uses("lr_decay") else {}

    @classmethod
    def rule(cls, g: mx.array, p: mx.array, s: Slots, o: Values) -> Outcome:
        g = with_l2(g, p, o)
        v = s["v"] + mx.square(g)
        total = v + o.initial_accumulator_value if o.uses("initial_accumulator_value") else v
        return -(o.lr * g / (mx.sqrt(total) + o.eps)), {"v": v}
