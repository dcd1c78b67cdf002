"""Terms that many rules share. Each costs nothing while its option is off."""

from dataclasses import KW_ONLY

import mlx.core as mx

from mlx_optim.core.optimizer import Optimizer
from mlx_optim.options.values import Values
from mlx_optim.quirks.fusion import boundary


def with_l2(g: mx.array, p: mx.array, o: Values) -> mx.array:
    """The gradient with weight decay as an L2 penalty: `g + weight_decay·p`."""
    return g + o.weight_decay * p if o.uses("weight_decay") else g


def with_decay(descent: mx.array, p: mx.array, o: Values) -> mx.array:
    """The change `−descent − lr·weight_decay·p`. A coefficient `decay` replaces that product."""
    if not o.uses("weight_decay"):
        return -descent
    return -descent - (o.decay if hasattr(o, "decay") else boundary(o.lr * o.weight_decay)) * p


def cautious(direction: mx.array, g: mx.array, o: Values) -> mx.array:
    """With `o.cautious`, only the elements that agree with `g`, scaled up to compensate."""
    if not o.cautious:
        return direction
    agrees = mx.sign(direction) * g > 0
    return direction * agrees / mx.maximum(mx.mean(agrees), 1e-3)


class MomentumOptimizer(Optimizer):
    """An optimizer whose direction may disagree with the latest gradient.

    Args:
        cautious: Leave out the elements that do (Liang et al. 2024, arXiv 2411.16085).
    """

    DEFAULT_CAUTIOUS = False

    _: KW_ONLY
    cautious: bool = DEFAULT_CAUTIOUS

    @classmethod
    def is_elementwise(cls, o: Values) -> bool:
        return cls.ELEMENTWISE and not o.cautious
