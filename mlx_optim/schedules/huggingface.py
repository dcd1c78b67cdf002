"""The values of `lr_scheduler_type` in a config for Hugging Face's `Trainer`.

Each rises from 0 to `peak` over `warmup_steps`, which `total_steps` includes. Past `total_steps`,
where that trainer never goes, each keeps its last value.
"""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import mlx.core as mx

from mlx_optim.errors import BuildError
from mlx_optim.options import checks
from mlx_optim.options.checks import count
from mlx_optim.options.scalars import Schedule
from mlx_optim.schedules import curves
from mlx_optim.schedules.base import Count, NonNegative, Positive, curve
from mlx_optim.schedules.shapes import fall, rise

_Fraction = Annotated[float, checks.fraction]
_DECAYS = {"linear": "linear", "cosine": "cosine", "1-sqrt": "sqrt"}


@curve
def constant_with_warmup(peak: float, warmup_steps: int) -> Schedule:
    """A warm-up, then `peak`."""
    return lambda step: rise(step, 0.0, peak, warmup_steps)


@curve
def linear(peak: float, warmup_steps: int, total_steps: Count) -> Schedule:
    """A warm-up, then a line down to 0."""
    return warmup_polynomial(peak, warmup_steps, total_steps, lr_end=0.0)


@curve
def warmup_polynomial(
    peak: float, warmup_steps: int, total_steps: Count, lr_end: float = 1e-7, power: Positive = 1.0
) -> Schedule:
    """A warm-up, then `lr_end + (peak − lr_end)·(1 − x)^power`, as `x` goes from 0 to 1."""

    def falling(step: mx.array) -> mx.array:
        return fall(step, peak, lr_end, warmup_steps, total_steps, lambda left: left**power)

    return _after_warmup(peak, warmup_steps, falling)


@curve
def cosine(
    peak: float, warmup_steps: int, total_steps: Count, num_cycles: Positive = 0.5
) -> Schedule:
    """A warm-up, then `peak·(1 + cos(2π·num_cycles·x))/2`, as `x` goes from 0 to 1."""
    span = max(total_steps - warmup_steps, 1)

    def waves(step: mx.array) -> mx.array:
        return peak * _wave(2 * num_cycles * mx.minimum(step - warmup_steps, span), span)

    return _after_warmup(peak, warmup_steps, waves)


@curve
def cosine_with_restarts(
    peak: float, warmup_steps: int, total_steps: Count, num_cycles: Count = 1
) -> Schedule:
    """A warm-up, then `num_cycles` equal half cosines, each from `peak` to 0."""
    span = max(total_steps - warmup_steps, 1)

    def waves(step: mx.array) -> mx.array:
        done = step - warmup_steps
        wide = done.astype(mx.int64) if mx.issubdtype(done.dtype, mx.integer) else done
        return mx.where(done < span, peak * _wave(wide * num_cycles % span, span), 0.0)

    return _after_warmup(peak, warmup_steps, waves)


@curve
def warmup_inverse_sqrt(
    peak: float, warmup_steps: int, timescale: Positive | None = None
) -> Schedule:
    """A warm-up, then `peak/√(1 + steps since/timescale)`.

    The timescale is `warmup_steps` unless it is given, and 10,000 if there is no warm-up.
    """
    scale = float(timescale or warmup_steps or 10_000)
    return _after_warmup(
        peak, warmup_steps, lambda t: peak / mx.sqrt(1 + mx.maximum(t - warmup_steps, 0) / scale)
    )


@curve
def cosine_with_min_lr(
    peak: float,
    warmup_steps: int,
    total_steps: Count,
    num_cycles: Positive = 0.5,
    min_lr: NonNegative | None = None,
    min_lr_rate: _Fraction | None = None,
) -> Schedule:
    """As `cosine`, but down to `min_lr`, or to `min_lr_rate` times `peak`."""
    least = _min_lr(peak, min_lr, min_lr_rate)
    above = cosine(peak - least, warmup_steps, total_steps, num_cycles)
    return _after_warmup(peak, warmup_steps, lambda step: least + above(step))


@curve
def cosine_warmup_with_min_lr(
    peak: float,
    warmup_steps: int,
    total_steps: Count,
    num_cycles: Positive = 0.5,
    min_lr: NonNegative | None = None,
    min_lr_rate: _Fraction | None = None,
    warmup_lr_rate: _Fraction | None = None,
) -> Schedule:
    """As `cosine_with_min_lr`, one step ahead. The warm-up may start at a fraction of `peak`."""
    least, span = _min_lr(peak, min_lr, min_lr_rate), max(total_steps - warmup_steps, 1)
    start = peak / max(warmup_steps, 1) if warmup_lr_rate is None else peak * warmup_lr_rate

    def formula(step: mx.array) -> mx.array | float:
        done = mx.minimum(step - warmup_steps, span) + 1
        falling = least + (peak - least) * _wave(2 * num_cycles * done, span)
        rising = rise(step, start, peak, max(warmup_steps - 1, 1))
        return mx.where(step < warmup_steps, rising, falling)

    return formula


def _min_lr(peak: float, min_lr: float | None, min_lr_rate: float | None) -> float:
    if (min_lr is None) == (min_lr_rate is None):
        raise BuildError("A cosine with a minimum needs either min_lr or min_lr_rate.")
    return peak * (min_lr_rate or 0.0) if min_lr is None else min_lr


def _after_warmup(peak: float, steps: int, later: Schedule) -> Schedule:
    return lambda step: mx.where(step < steps, rise(step, 0.0, peak, steps), later(step))


def _wave(done: mx.array, span: int) -> mx.array:
    """(1 + cos(π·done/span))/2, in a form that does not cancel near its first zero."""
    return mx.square(mx.sin((span - done) * (math.pi / 2 / span)))


def _stable_decay(
    peak: float,
    warmup_steps: int,
    total_steps: int,
    num_decay_steps: int,
    num_stable_steps: int | None = None,
    decay_type: str = "cosine",
    min_lr_ratio: float = 0.0,
) -> Schedule:
    decay_steps = count("num_decay_steps", num_decay_steps)
    if num_stable_steps is None:
        fitting = checks.Integer(0, room := total_steps - warmup_steps)
        num_stable_steps = room - fitting("num_decay_steps, to fit after the warm-up,", decay_steps)
    stable_steps = count("num_stable_steps", num_stable_steps)
    least = peak * checks.fraction("min_lr_ratio", min_lr_ratio)
    decay = _DECAYS[checks.Choice(tuple(_DECAYS))("decay_type", decay_type)]
    return curves.warmup_stable_decay(
        peak, warmup_steps, stable_steps, decay_steps, least, least, decay
    )


TYPES: dict[str, Callable[..., Schedule]] = {
    "constant": lambda peak: curves.constant(peak),
    "constant_with_warmup": constant_with_warmup,
    "cosine": cosine,
    "cosine_warmup_with_min_lr": cosine_warmup_with_min_lr,
    "cosine_with_min_lr": cosine_with_min_lr,
    "cosine_with_restarts": cosine_with_restarts,
    "inverse_sqrt": warmup_inverse_sqrt,
    "linear": linear,
    "polynomial": warmup_polynomial,
    "warmup_stable_decay": _stable_decay,
}
"""Four of these names are also those of our own schedules, which take other arguments."""


def from_scheduler_type(
    name: str, peak: float, warmup_steps: int, total_steps: int, kwargs: Mapping[str, Any]
) -> Schedule:
    """The schedule that `Trainer` makes of `lr_scheduler_type` and `lr_scheduler_kwargs`."""
    name = checks.Choice(tuple(TYPES))("lr_scheduler_type", name)
    accepted = inspect.signature(TYPES[name]).parameters
    run_arguments = {"peak": peak, "warmup_steps": warmup_steps, "total_steps": total_steps}
    own = {key: p.default for key, p in accepted.items() if key not in run_arguments}
    checks.reject_unknown(f"lr_scheduler_type {name!r}", kwargs, own)
    for key, default in own.items():
        if default is inspect.Parameter.empty and key not in kwargs:
            raise BuildError(f"lr_scheduler_type {name!r} needs {key} in lr_scheduler_kwargs.")
    return TYPES[name](**{key: x for key, x in run_arguments.items() if key in accepted}, **kwargs)
