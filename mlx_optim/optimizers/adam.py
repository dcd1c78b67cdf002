"""Adam and AdamW, and what their relatives share."""

import mlx.core as mx

from mlx_optim.core.terms import DecoupledDecay
from mlx_optim.rules import *


class AdamFamily(MomentumOptimizer):
    """The first four options of Adam and its relatives, and the slots of their two moments."""

    lr: NonNegative
    betas: Betas = (0.9, 0.999)
    eps: NonNegative = 1e-8
    weight_decay: Strength = 0.0

    @classmethod
    def slots(cls, shape: Shape, o: Values) -> dict[str, Slot]:
        return {"m": Slot.signed(shape), "v": Slot.non_negative(shape)}


def moments(g: mx.array, s: Slots, o: Values) -> tuple[mx.array, mx.array]:
    return o.betas[0].average(s["m"], g), o.betas[1].average(s["v"], mx.square(g))


class Adam(AdamFamily):
    """Adaptive moment estimation (Kingma and Ba 2015, arXiv 1412.6980).

        m = β₁·m + (1 − β₁)·g
        v = β₂·v + (1 − β₂)·g²
        p = p − lr·m / (√v + ε)

    Args:
        weight_decay: An L2 penalty, added to the gradient.
        bias_correction: Divide `m` by `1 − β₁ᵗ` and `v` by `1 − β₂ᵗ`, as the paper and PyTorch
            do. It is off by default, as in mlx-rs and MLX.
        amsgrad: Divide by the largest `v` so far (Reddi et al. 2018).
    """

    ELEMENTWISE = True

    bias_correction: bool = False
    amsgrad: bool = False

    @classmethod
    def slots(cls, shape: Shape, o: Values) -> dict[str, Slot]:
        return super().slots(shape, o) | ({"v_max": Slot.non_negative(shape)} if o.amsgrad else {})

    @classmethod
    def coefficients(cls, t: mx.array, o: Values) -> dict[str, mx.array]:
        if not o.bias_correction:
            return {"step_size": o.lr}
        # Fold both bias corrections into two scalars, so that they cost nothing per element.
        root = mx.sqrt(o.betas[1].bias(t))
        return {"step_size": o.lr * root / o.betas[0].bias(t), "eps": o.eps * root}

    @classmethod
    def rule(cls, g: mx.array, p: mx.array, s: Slots, o: Values) -> Outcome:
        descent, slots = cls._descent(with_l2(g, p, o), s, o)
        return -descent, slots

    @staticmethod
    def _descent(g: mx.array, s: Slots, o: Values) -> Outcome:
        m, v = moments(g, s, o)
        slots = {"m": m, "v": v}
        if o.amsgrad:
            v = slots["v_max"] = mx.maximum(s["v_max"], v)
        return o.step_size * cautious(m, g, o) / (mx.sqrt(v) + o.eps), slots


class AdamW(DecoupledDecay, Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter 2019, arXiv 1711.05101).

        p = p·(1 − lr·weight_decay) − lr·m / (√v + ε)

    The moments and the other options are `Adam`'s.
    """

    weight_decay: Strength = 0.01

    @classmethod
    def rule(cls, g: mx.array, p: mx.array, s: Slots, o: Values) -> Outcome:
        descent, slots = cls._descent(g, s, o)
        return with_decay(descent, p, o), slots
