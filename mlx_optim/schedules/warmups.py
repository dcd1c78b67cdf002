"""Schedules that rise linearly from `init` to `peak` over `warmup_steps`, then come down.

With `warmup_steps=0` each starts at `peak`.
"""

import mlx.core as mx

from mlx_optim.errors import BuildError
from mlx_optim.options.checks import (
    Check,
    Choice,
    count,
    finite,
    optional,
    positive,
    positive_count,
)
from mlx_optim.options.scalars import Schedule
from mlx_optim.schedules.base import curve
from mlx_optim.schedules.shapes import Ease, cosine, fall, linear, power_of, rise

__all__ = [
    "inverse_sqrt",
    "tri_stage",
    "warmup_cosine",
    "warmup_exponential",
    "warmup_stable_decay",
]

_DECAYS: dict[str, Ease] = {
    "linear": linear,
    "cosine": cosine,
    "sqrt": lambda left: left / (1 + mx.sqrt(1 - left)),  # 1 − √(1 − left), without cancelling
}
_WARMUP: dict[str, Check] = {"peak": finite, "warmup_steps": count, "init": finite}
_EXPONENTIAL: dict[str, Check] = {
    "decay_steps": positive_count,
    "final_scale": positive,
    "final": optional(finite),
}


@curve(**_WARMUP, total_steps=positive_count, end=finite)
def warmup_cosine(
    peak: float, warmup_steps: int, total_steps: int, end: float = 0.0, init: float = 0.0
) -> Schedule:
    """A warm-up, then half a cosine from `peak` to `end`.

    `total_steps` includes the warm-up. From there on the value is `end`.
    """
    if total_steps < warmup_steps:
        raise BuildError(
            f"total_steps includes the warm-up, so it must be at least warmup_steps "
            f"({warmup_steps}), but is {total_steps}."
        )
    return _warm_up_and_fall(init, peak, end, warmup_steps, warmup_steps, total_steps, cosine)


@curve(**_WARMUP, stable_steps=count, decay_steps=count, end=finite, decay=Choice(tuple(_DECAYS)))
def warmup_stable_decay(
    peak: float,
    warmup_steps: int,
    stable_steps: int,
    decay_steps: int,
    end: float = 0.0,
    init: float = 0.0,
    decay: str = "linear",
) -> Schedule:
    """A warm-up, `stable_steps` at `peak`, then `decay_steps` down to `end` (arXiv 2404.06395).

    With `x` the fraction of the decay that is done, the value is `end + (peak − end)·f`. `decay`
    chooses `f`: "linear" is `1 − x`, "cosine" `(1 + cos πx)/2`, and "sqrt" `1 − √x`.
    """
    first = warmup_steps + stable_steps
    last = count("warmup_steps + stable_steps + decay_steps", first + decay_steps)
    return _warm_up_and_fall(init, peak, end, warmup_steps, first, last, _DECAYS[decay])


@curve(**_WARMUP)
def inverse_sqrt(peak: float, warmup_steps: int, init: float = 0.0) -> Schedule:
    """A warm-up, then `peak·√(warmup_steps/step)` (arXiv 1706.03762).

    With no warm-up it is `peak/√max(step, 1)`.
    """
    knee = max(warmup_steps, 1)
    return lambda step: rise(
        step, init, peak * mx.sqrt(float(knee) / mx.maximum(step, knee)), warmup_steps
    )


@curve(**_WARMUP, **_EXPONENTIAL, hold_steps=count)
def tri_stage(
    peak: float,
    warmup_steps: int,
    hold_steps: int,
    decay_steps: int,
    final_scale: float = 0.01,
    final: float | None = None,
    init: float = 0.0,
) -> Schedule:
    """A warm-up, `hold_steps` at `peak`, then an exponential decay (arXiv 1904.08779).

    With `x` the fraction of `decay_steps` that is done, the value is `peak·final_scale^x`. It
    stays at `peak·final_scale`, or at `final` from the next step on if that is given.
    """
    first = warmup_steps + hold_steps
    last = count("the sum of the phases' steps", first + decay_steps)

    def formula(step: mx.array) -> mx.array | float:
        done = mx.maximum(step - first, 0) / float(decay_steps)
        value = mx.where(step < last, peak * power_of(final_scale, done), peak * final_scale)
        if final is not None:
            value = mx.where(step > last, final, value)
        return rise(step, init, value, warmup_steps)

    return formula


@curve(**_WARMUP, **_EXPONENTIAL)
def warmup_exponential(
    peak: float,
    warmup_steps: int,
    decay_steps: int,
    final_scale: float = 0.01,
    final: float | None = None,
    init: float = 0.0,
) -> Schedule:
    """`tri_stage` without the hold: a warm-up, then `peak·final_scale^x` over `decay_steps`."""
    return tri_stage(peak, warmup_steps, 0, decay_steps, final_scale, final, init)


def _warm_up_and_fall(
    init: float, peak: float, end: float, warmup_steps: int, first: int, last: int, ease: Ease
) -> Schedule:
    def formula(step: mx.array) -> mx.array | float:
        return rise(step, init, fall(step, peak, end, first, last, ease), warmup_steps)

    return formula
