"""Terms that many rules share. Each costs nothing while its option is off."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any

import mlx.core as mx

from mlx_optim.core.optimizer import Optimizer
from mlx_optim.errors import BuildError
from mlx_optim.options.values import Values
from mlx_optim.quirks.fusion import boundary


def with_l2(g: mx.array, p: mx.array, o: Values) -> mx.array:
    """The gradient with weight decay as an L2 penalty: `g + weight_decay·p`."""
    return g + o.weight_decay * p if o.uses("weight_decay") else g


def with_decay(descent: mx.array, p: mx.array, o: Values) -> mx.array:
    """The change `−descent − lr·weight_decay·p`. A coefficient `decay` replaces that product.

    If the rule has a flag `cautious_decay` and it is set, only some elements decay.
    """
    if not o.uses("weight_decay"):
        return -descent
    decay = o.decay if hasattr(o, "decay") else boundary(o.lr * o.weight_decay)
    if not getattr(o, "cautious_decay", False):
        return -descent - decay * p
    # In this form the step is shallow enough for one of `mx.compile`'s kernels.
    return mx.where(_agree(descent, p), -decay * p - descent, -descent)


def where_decaying(x: mx.array, descent: mx.array, p: mx.array, o: Values) -> mx.array:
    """`x`, but with `o.cautious_decay` zero wherever `descent` does not have the sign of `p`."""
    return mx.where(_agree(descent, p), x, 0.0) if getattr(o, "cautious_decay", False) else x


def _agree(x: mx.array, y: mx.array) -> mx.array:
    return x * mx.sign(y) > 0  # `x * y` could underflow


def cautious(direction: mx.array, g: mx.array, o: Values) -> mx.array:
    """With `o.cautious`, only the elements that agree with `g`, scaled up to compensate."""
    if not o.cautious:
        return direction
    agrees = _agree(g, direction)
    return direction * agrees / mx.maximum(mx.mean(agrees), 1e-3)


class MomentumOptimizer(Optimizer):
    """An optimizer whose direction may disagree with the latest gradient.

    Args:
        cautious: Leave out the elements that do (Liang et al. 2024, arXiv 2411.16085).
    """

    _: KW_ONLY
    cautious: bool = False

    @classmethod
    def is_elementwise(cls, o: Values) -> bool:
        return cls.ELEMENTWISE and not o.cautious


class DecoupledDecay(Optimizer):
    """An optimizer whose weight decay is, or can be, a step of its own.

    Args:
        cautious_decay: Decay only the elements that the rest of the step moves towards zero too.
    """

    _: KW_ONLY
    cautious_decay: bool = False

    @classmethod
    def validate(cls, options: Mapping[str, Any]) -> None:
        super().validate(options)
        if options["cautious_decay"] and not options.get("decoupled_weight_decay", True):
            raise BuildError(
                f"cautious_decay needs decoupled_weight_decay=True. Without it, {cls.__name__}'s "
                "weight decay is an L2 penalty in the gradient."
            )

    @classmethod
    def coefficients(cls, t: mx.array, o: Values) -> dict[str, Any]:
        return super().coefficients(t, o) | {"decay": o.lr * o.weight_decay}
