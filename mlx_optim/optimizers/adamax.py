import mlx.core as mx

from mlx_optim.optimizers.adam import AdamFamily
from mlx_optim.rules import *


class Adamax(AdamFamily):
    """Adam with the infinity norm (Kingma and Ba 2015, arXiv 1412.6980, section 7).

        m = β₁·m + (1 − β₁)·g
        v = max(β₂·v, |g|)
        p = p − lr·m / (v + ε)

    Args:
        weight_decay: An L2 penalty, added to the gradient.
        bias_correction: Divide `m` by `1 − β₁ᵗ`, as the paper and PyTorch do.
    """

    ELEMENTWISE = True

    bias_correction: bool = False

    @classmethod
    def coefficients(cls, t: mx.array, o: Values) -> dict[str, mx.array]:
        return {"lr": o.lr / o.betas[0].bias(t)} if o.bias_correction else {}

    @classmethod
    def rule(cls, g: mx.array, p: mx.array, s: Slots, o: Values) -> Outcome:
        g = with_l2(g, p, o)
        m = o.betas[0].average(s["m"], g)
        v = mx.maximum(cls._decayed(s["v"], o), mx.abs(g))
        return -(o.lr * cautious(m, g, o) / (v + o.eps)), {"m": m, "v": v}

    @classmethod
    def _decayed(cls, v: mx.array, o: Values) -> mx.array:
        return o.betas[1].value * v  # type: ignore[no-any-return]
