import mlx.core as mx

from mlx_optim.rules import *


class AdaGrad(Optimizer):
    """Divides by the root of all squared gradients so far (Duchi et al. 2011).

        v = v + g²
        p = p − lr·g / (√v + ε)

    Args:
        weight_decay: An L2 penalty, added to the gradient.
        lr_decay: Divide the learning rate by `1 + (t − 1)·lr_decay`.
        initial_accumulator_value: Added to `v` under the root.
    """

    ELEMENTWISE = True

    lr: NonNegative
    eps: NonNegative = 1e-8
    weight_decay: Strength = 0.0
    lr_decay: Strength = 0.0
    initial_accumulator_value: Strength = 0.0

    @classmethod
    def slots(cls, shape: Shape, o: Values) -> dict[str, Slot]:
        return {"v": Slot.non_negative(shape)}

    @classmethod
    def coefficients(cls, t: mx.array, o: Values) -> dict[str, mx.array]:
        return {"lr": o.lr / (1 + (t - 1) * o.lr_decay)} if o.uses("lr_decay") else {}

    @classmethod
    def rule(cls, g: mx.array, p: mx.array, s: Slots, o: Values) -> Outcome:
        g = with_l2(g, p, o)
        v = s["v"] + mx.square(g)
        total = v + o.initial_accumulator_value if o.uses("initial_accumulator_value") else v
        return -(o.lr * g / (mx.sqrt(total) + o.eps)), {"v": v}
