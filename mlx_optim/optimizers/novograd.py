import mlx.core as mx

from mlx_optim.rules import *


class Novograd(MomentumOptimizer):
    """Momentum of gradients that are normalised tensor by tensor (Ginsburg et al. 2019,
    arXiv 1905.11286).

        v = β₂·v + (1 − β₂)·‖g‖², starting at ‖g‖²
        m = β₁·m + g / (√v + ε) + weight_decay·p
        p = p − lr·m

    Args:
        grad_averaging: Multiply what is added to `m` by `1 − β₁`.
        amsgrad: Divide by the largest `v` so far.
    """

    lr: NonNegative = 1e-3
    betas: Betas = (0.95, 0.0)
    eps: NonNegative = 1e-8
    weight_decay: Strength = 0.0
    grad_averaging: bool = False
    amsgrad: bool = False

    @classmethod
    def slots(cls, shape: Shape, o: Values) -> dict[str, Slot]:
        slots = {"m": Slot.signed(shape), "v": Slot.exact(())}
        return slots | ({"v_max": Slot.exact(())} if o.amsgrad else {})

    @classmethod
    def rule(cls, g: mx.array, p: mx.array, s: Slots, o: Values) -> Outcome:
        beta1, beta2 = o.betas
        size = mx.sum(mx.square(g))
        new = {"v": (v := mx.where(s["v"] == 0, size, beta2.average(s["v"], size)))}
        if o.amsgrad:
            v = new["v_max"] = mx.maximum(s["v_max"], v)
        u = with_l2(g / boundary(mx.sqrt(v) + o.eps), p, o)
        new["m"] = beta1.average(s["m"], u) if o.grad_averaging else beta1.value * s["m"] + u
        return -(o.lr * cautious(new["m"], g, o)), new
