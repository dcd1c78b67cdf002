import mlx.core as mx

from mlx_optim.rules import *


class Sgd(MomentumOptimizer):
    """Gradient descent with momentum (Sutskever et al. 2013).

        v = μ·v + (1 − dampening)·g
        p = p − lr·v,  or  p − lr·(g + μ·v) with Nesterov

    Args:
        momentum: μ. At 0 the step is `lr·g`, and there is no slot.
        weight_decay: An L2 penalty, added to the gradient.
    """

    ELEMENTWISE = True

    lr: NonNegative
    momentum: Momentum = 0.0
    weight_decay: Strength = 0.0
    dampening: Fraction = 0.0
    nesterov: bool = False

    @classmethod
    def slots(cls, shape: Shape, o: Values) -> dict[str, Slot]:
        return {"v": Slot.signed(shape)} if o.uses("momentum") else {}

    @classmethod
    def rule(cls, g: mx.array, p: mx.array, s: Slots, o: Values) -> Outcome:
        g = with_l2(g, p, o)
        if not o.uses("momentum"):
            return -(o.lr * g), {}
        v = o.momentum * s["v"] + o.dampening.complement * g
        direction = g + o.momentum * v if o.nesterov else v
        return -(o.lr * cautious(direction, g, o)), {"v": v}
