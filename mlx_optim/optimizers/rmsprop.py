import mlx.core as mx

from mlx_optim.errors import RmsPropBuildError
from mlx_optim.rules import *


class RmsProp(Optimizer):
    """Divides by a running root mean square (Tieleman and Hinton 2012).

        v = α·v + (1 − α)·g²
        p = p − lr·g / (√v + ε)

    Args:
        weight_decay: An L2 penalty, added to the gradient.
        momentum: Step along a sum of the normalised gradients that decays by this factor.
        centered: Subtract the squared running mean of `g` from `v` before the root.
    """

    BUILD_ERROR = RmsPropBuildError
    ELEMENTWISE = True

    lr: NonNegative
    alpha: Fraction = 0.99
    epsilon: NonNegative = 1e-8
    weight_decay: Strength = 0.0
    momentum: Momentum = 0.0
    centered: bool = False

    @classmethod
    def slots(cls, shape: Shape, o: Values) -> dict[str, Slot]:
        slots = {"v": Slot.non_negative(shape)}
        if o.centered:  # both stay float32, or v − mean² would be mostly rounding noise
            slots = {"v": Slot.exact(shape), "mean": Slot.exact(shape)}
        return slots | ({"velocity": Slot.signed(shape)} if o.uses("momentum") else {})

    @classmethod
    def rule(cls, g: mx.array, p: mx.array, s: Slots, o: Values) -> Outcome:
        g = with_l2(g, p, o)
        new = {"v": (variance := o.alpha.average(s["v"], mx.square(g)))}
        if o.centered:
            new["mean"] = o.alpha.average(s["mean"], g)
            variance = mx.maximum(variance - mx.square(new["mean"]), 0.0)
        direction = g / (mx.sqrt(variance) + o.epsilon)
        if o.uses("momentum"):
            direction = new["velocity"] = o.momentum * s["velocity"] + direction
        return -(o.lr * direction), new
