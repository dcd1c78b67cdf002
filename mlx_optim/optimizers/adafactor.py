"""Adafactor."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import mlx.core as mx

from mlx_optim.core.terms import DecoupledDecay, where_decaying
from mlx_optim.errors import AdafactorBuildError
from mlx_optim.options import checks
from mlx_optim.options.scalars import Scalar
from mlx_optim.options.types import Numeric, Several
from mlx_optim.rules import *

__all__ = ["Adafactor"]


_Epsilons = Annotated[Sequence[Scalar], Several((Numeric(checks.non_negative),) * 2)]
_Exponent = Annotated[Scalar, Numeric(checks.Number(-math.inf, 0, "(]"))]


class Adafactor(DecoupledDecay):
    """Keeps a matrix's second moment as one row and one column (Shazeer and Stern 2018,
    arXiv 1804.04235).

        β = 1 − t^decay_rate;  row, col = β-averages of the means of g² + eps[0]
        u = g / √(row ⊗ col / mean(row))
        u = a·u / max(1, rms(u) / clip_threshold)
        p = p·(1 − a·weight_decay) − u

    Args:
        lr: The step size `a`. It needs `relative_step=False`.
        beta1: If given, `u` is replaced by its own running average.
        scale_parameter: Multiply `a` by `max(eps[1], rms(p))`.
        relative_step: Use `a = min(0.01, 1/√t)`.
        warmup_init: With `relative_step`, use `1e-6·t` in place of 0.01.
    """

    DEFAULT_LR = None
    DEFAULT_EPS = (1e-30, 1e-3)
    DEFAULT_CLIP_THRESHOLD = 1.0
    DEFAULT_DECAY_RATE = -0.8
    DEFAULT_BETA1 = None
    DEFAULT_WEIGHT_DECAY = 0.0
    DEFAULT_SCALE_PARAMETER = True
    DEFAULT_RELATIVE_STEP = True
    DEFAULT_WARMUP_INIT = False
    BUILD_ERROR = AdafactorBuildError

    lr: NonNegative | None = DEFAULT_LR
    eps: _Epsilons = DEFAULT_EPS
    clip_threshold: Positive = DEFAULT_CLIP_THRESHOLD
    decay_rate: _Exponent = DEFAULT_DECAY_RATE
    beta1: Beta | None = DEFAULT_BETA1
    weight_decay: Strength = DEFAULT_WEIGHT_DECAY
    scale_parameter: bool = DEFAULT_SCALE_PARAMETER
    relative_step: bool = DEFAULT_RELATIVE_STEP
    warmup_init: bool = DEFAULT_WARMUP_INIT

    @classmethod
    def validate(cls, options: Mapping[str, Any]) -> None:
        if options["lr"] is None and not options["relative_step"]:
            raise AdafactorBuildError("lr is None, but relative_step=False needs one in [0, inf).")
        if options["lr"] is not None and options["relative_step"]:
            warnings.warn("Adafactor ignores lr unless you pass relative_step=False.", stacklevel=2)

    @classmethod
    def slots(cls, shape: Shape, o: Values) -> dict[str, Slot]:
        slots = {"exp_avg_sq": Slot.non_negative(shape)}
        if len(shape) >= 2:
            rows, columns = shape[:-1], shape[:-2] + shape[-1:]
            slots = {"exp_avg_sq_row": Slot.exact(rows), "exp_avg_sq_col": Slot.exact(columns)}
        return slots | ({"exp_avg": Slot.signed(shape)} if o.uses("beta1") else {})

    @classmethod
    def coefficients(cls, t: mx.array, o: Values) -> dict[str, Any]:
        newest = t**o.decay_rate
        coefficients: dict[str, Any] = {"beta2": Decay(1 - newest, newest)}
        if o.relative_step:
            ceiling = 1e-6 * t if o.warmup_init else 1e-2
            coefficients["lr"] = mx.minimum(ceiling, mx.rsqrt(t)) * o.lr_scale
        return coefficients

    @classmethod
    def rule(cls, g: mx.array, p: mx.array, s: Slots, o: Values) -> Outcome:
        squares = mx.square(g)
        new: Slots = {}
        if g.ndim >= 2:
            row = o.beta2.average(s["exp_avg_sq_row"], mx.mean(squares, axis=-1) + o.eps[0])
            col = o.beta2.average(s["exp_avg_sq_col"], mx.mean(squares, axis=-2) + o.eps[0])
            new |= {"exp_avg_sq_row": row, "exp_avg_sq_col": col}
            # Roots first: row / mean(row) itself can underflow to zero.
            by_row = mx.rsqrt(row) * mx.sqrt(mx.mean(row, axis=-1, keepdims=True))
            u = g * mx.expand_dims(by_row, -1) * mx.expand_dims(mx.rsqrt(col), -2)
        else:
            new["exp_avg_sq"] = o.beta2.average(s["exp_avg_sq"], squares + o.eps[0])
            u = g * mx.rsqrt(new["exp_avg_sq"])

        a = o.lr * mx.maximum(o.eps[1], _rms(p)) if o.scale_parameter else o.lr
        u = u * boundary(a / mx.maximum(1.0, _rms(u) / o.clip_threshold))
        if o.uses("beta1"):
            u = new["exp_avg"] = o.beta1.average(s["exp_avg"], u)
        if o.uses("weight_decay"):
            u = u + boundary(a * o.weight_decay) * where_decaying(p, u, p, o)
        return -u, new


def _rms(x: mx.array) -> mx.array:
    return mx.sqrt(mx.mean(mx.square(x)))
