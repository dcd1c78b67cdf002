import mlx.core as mx

from mlx_optim.errors import AdaDeltaBuildError
from mlx_optim.rules import *


class AdaDelta(Optimizer):
    """Scales by the ratio of past steps to past gradients (Zeiler 2012, arXiv 1212.5701).

        v = ρ·v + (1 − ρ)·g²
        d = g·√(u + ε) / √(v + ε)
        u = ρ·u + (1 − ρ)·d²
        p = p − lr·d

    Args:
        weight_decay: An L2 penalty, added to the gradient.
    """

    BUILD_ERROR = AdaDeltaBuildError
    ELEMENTWISE = True

    lr: NonNegative
    rho: Fraction = 0.99
    eps: Positive = 1e-6
    weight_decay: Strength = 0.0

    @classmethod
    def slots(cls, shape: Shape, o: Values) -> dict[str, Slot]:
        return {"v": Slot.non_negative(shape), "u": Slot.non_negative(shape)}

    @classmethod
    def rule(cls, g: mx.array, p: mx.array, s: Slots, o: Values) -> Outcome:
        g = with_l2(g, p, o)
        v = o.rho.average(s["v"], mx.square(g))
        d = g * mx.sqrt(s["u"] + o.eps) / mx.sqrt(v + o.eps)
        u = o.rho.average(s["u"], mx.square(d))
        return -(o.lr * d), {"v": v, "u": u}
