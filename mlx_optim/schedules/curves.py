"""The built-in schedules."""

import math
from collections.abc import Sequence
from typing import Annotated, Any

import mlx.core as mx

from mlx_optim.errors import BuildError
from mlx_optim.options.checks import Choice, Integer, Number, count, finite, list_of
from mlx_optim.options.scalars import Schedule, as_schedule, read
from mlx_optim.schedules.base import Count, NonNegative, Positive, curve
from mlx_optim.schedules.shapes import Ease, blend, cosine, fall, linear, rise

__all__ = [
    "constant",
    "cosine_decay",
    "cosine_restarts",
    "cyclic",
    "exponential_decay",
    "inverse_sqrt",
    "join_schedules",
    "linear_schedule",
    "one_cycle",
    "piecewise",
    "polynomial",
    "step_decay",
    "tri_stage",
    "warmup_cosine",
    "warmup_exponential",
    "warmup_stable_decay",
    "with_warmup",
]


def _glide(step: mx.array, start: float, end: float, steps: int, ease: Ease) -> mx.array | float:
    """`rise` or `fall`, whichever is more accurate. `ease` must be symmetric about its middle."""
    if abs(start) < abs(end):
        return rise(step, start, end, steps, ease)
    return fall(step, start, end, 0, steps, ease)


def _power(base: float, exponent: mx.array) -> mx.array:
    """`base ** exponent`. The logarithm is in float64, as float32 would round a base near 1."""
    return mx.power(2.0, exponent * math.log2(max(base, math.ulp(0.0))))


def _phase(step: mx.array, boundaries: Sequence[int]) -> mx.array:
    """How many of the boundaries the step has reached."""
    return mx.sum(mx.expand_dims(step, -1) >= mx.array(list(boundaries)), axis=-1)


# One phase. Those that `mlx.optimizers` also has keep its signatures.


@curve
def constant(value: float) -> Schedule:
    """`value` at every step."""
    return lambda step: value


@curve
def exponential_decay(init: float, decay_rate: NonNegative) -> Schedule:
    """`init · decay_rate^step`."""
    return lambda step: init * _power(decay_rate, step)


@curve
def step_decay(init: float, decay_rate: NonNegative, step_size: Count) -> Schedule:
    """`init · decay_rate^⌊step / step_size⌋`."""
    return lambda step: init * _power(decay_rate, step // step_size)


@curve
def cosine_decay(init: float, decay_steps: Count, end: float = 0.0) -> Schedule:
    """`end + (init − end)·(1 + cos(π·step/decay_steps))/2`, and `end` from `decay_steps` on."""
    return lambda step: _glide(step, init, end, decay_steps, cosine)


@curve
def linear_schedule(init: float, end: float, steps: int) -> Schedule:
    """`init + (end − init)·step/steps`, and `end` from `steps` on, which may be 0."""
    return lambda step: _glide(step, init, end, steps, linear)


@curve
def polynomial(init: float, end: float, steps: int, power: Positive = 1.0) -> Schedule:
    """`end + (init − end)·(1 − step/steps)^power`, and `end` from `steps` on."""
    return lambda step: fall(step, init, end, 0, steps, lambda left: left**power)


# A line from `init` to `peak`, then down. With `warmup_steps=0` each starts at `peak`.

_DECAYS: dict[str, Ease] = {
    "linear": linear,
    "cosine": cosine,
    "sqrt": lambda left: left / (1 + mx.sqrt(1 - left)),  # 1 − √(1 − left), without cancelling
}


@curve
def warmup_cosine(
    peak: float, warmup_steps: int, total_steps: Count, end: float = 0.0, init: float = 0.0
) -> Schedule:
    """A warm-up, then half a cosine from `peak` to `end`.

    `total_steps` includes the warm-up. From there on the value is `end`.
    """
    first = warmup_steps
    last = Integer(first)("total_steps, which includes the warm-up,", total_steps)
    return lambda step: rise(step, init, fall(step, peak, end, first, last, cosine), warmup_steps)


@curve
def warmup_stable_decay(
    peak: float,
    warmup_steps: int,
    stable_steps: int,
    decay_steps: int,
    end: float = 0.0,
    init: float = 0.0,
    decay: Annotated[str, Choice(tuple(_DECAYS))] = "linear",
) -> Schedule:
    """A warm-up, `stable_steps` at `peak`, then `decay_steps` down to `end` (arXiv 2404.06395).

    With `x` the fraction of the decay that is done, the value is `end + (peak − end)·f`. `decay`
    chooses `f`: "linear" is `1 − x`, "cosine" `(1 + cos πx)/2`, and "sqrt" `1 − √x`.
    """
    first = warmup_steps + stable_steps
    last = count("warmup_steps + stable_steps + decay_steps", first + decay_steps)
    ease = _DECAYS[decay]
    return lambda step: rise(step, init, fall(step, peak, end, first, last, ease), warmup_steps)


@curve
def inverse_sqrt(peak: float, warmup_steps: int, init: float = 0.0) -> Schedule:
    """A warm-up, then `peak·√(warmup_steps/step)` (arXiv 1706.03762).

    With no warm-up it is `peak/√max(step, 1)`.
    """
    knee = max(warmup_steps, 1)
    return lambda step: rise(
        step, init, peak * mx.sqrt(float(knee) / mx.maximum(step, knee)), warmup_steps
    )


@curve
def tri_stage(
    peak: float,
    warmup_steps: int,
    hold_steps: int,
    decay_steps: Count,
    final_scale: Positive = 0.01,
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
        value = mx.where(step < last, peak * _power(final_scale, done), peak * final_scale)
        if final is not None:
            value = mx.where(step > last, final, value)
        return rise(step, init, value, warmup_steps)

    return formula


@curve
def warmup_exponential(
    peak: float,
    warmup_steps: int,
    decay_steps: Count,
    final_scale: Positive = 0.01,
    final: float | None = None,
    init: float = 0.0,
) -> Schedule:
    """`tri_stage` without the hold: a warm-up, then `peak·final_scale^x` over `decay_steps`."""
    return tri_stage(peak, warmup_steps, 0, decay_steps, final_scale, final, init)


# Up and down, with the same values as PyTorch's counterparts.


@curve
def cosine_restarts(
    init: float, period: Count, end: float = 0.0, period_mult: Count = 1
) -> Schedule:
    """Half a cosine from `init` towards `end`, again and again (arXiv 1608.03983).

    The first cycle takes `period` steps. Each later cycle is `period_mult` times as long.
    """
    if period_mult == 1:
        return lambda step: fall(step % period, init, end, 0, period, cosine)

    # A logarithm in float32 would misplace restarts, so they come from a table.
    restarts, lengths = [period], [period]
    while restarts[-1] + lengths[-1] * period_mult < 2**63:
        lengths.append(lengths[-1] * period_mult)
        restarts.append(restarts[-1] + lengths[-1])

    def formula(step: mx.array) -> mx.array:
        cycle = _phase(step, restarts[:-1])
        steps_left = mx.array(restarts)[cycle] - step
        return blend(steps_left / mx.array(lengths, mx.float32)[cycle], end, init, cosine)

    return formula


@curve
def one_cycle(
    peak: float,
    total_steps: Count,
    pct_start: Annotated[float, Number(0, 1, "[)")] = 0.3,
    div_factor: Positive = 25.0,
    final_div_factor: Positive = 1e4,
    anneal_strategy: Annotated[str, Choice(("cos", "linear"))] = "cos",
) -> Schedule:
    """Up from `init = peak/div_factor`, then down to `init/final_div_factor` (arXiv 1708.07120).

    The peak is at step `pct_start·total_steps − 1`, and the end at step `total_steps − 1`, after
    which the value stays. Both slopes are half cosines, or lines with `anneal_strategy="linear"`.
    """
    init = peak / div_factor
    top = pct_start * total_steps - 1
    ease = cosine if anneal_strategy == "cos" else linear
    end, last = init / final_div_factor, total_steps - 1
    return lambda step: rise(step, init, fall(step, peak, end, top, last, ease), top, ease)


@curve
def cyclic(
    base: float,
    peak: float,
    steps_up: Count,
    steps_down: Count | None = None,
    mode: Annotated[str, Choice(("triangular", "triangular2", "exp_range"))] = "triangular",
    gamma: Annotated[float, Number(0, 1, "(]")] = 1.0,
) -> Schedule:
    """Triangles from `base` to `peak` and back (arXiv 1506.01186).

    `steps_down` defaults to `steps_up`. The height stays the same with `mode="triangular"`, halves
    after each cycle with "triangular2", and is multiplied by `gamma^step` with "exp_range".
    """
    if gamma != 1 and mode != "exp_range":
        raise BuildError(f"gamma is {gamma}, which needs mode='exp_range', but mode is {mode!r}.")
    down = steps_down or steps_up
    period = count("steps_up + steps_down", steps_up + down)

    def formula(step: mx.array) -> mx.array:
        position = step % period
        height = mx.minimum(position / float(steps_up), (period - position) / float(down))
        if mode == "triangular2":
            height = height * _power(0.5, step // period)
        elif mode == "exp_range":
            height = height * _power(gamma, step)
        return blend(height, base, peak)

    return formula


# Made of parts. A part is any function of the step, and may return a Python float.


def _function(name: str, value: Any) -> Any:
    if not callable(value := as_schedule(name, value)):
        raise BuildError(f"{name} must be a function of the step, as constant({value!r}) is.")
    return value


_Part = Annotated[Schedule, _function]
_Parts = Annotated[Sequence[Schedule], list_of(_function)]
_Values = Annotated[Sequence[float], list_of(finite)]
_Boundaries = Annotated[Sequence[int], list_of(count)]


def _check_phases(name: str, phases: Sequence[object], boundaries: Sequence[int]) -> None:
    if len(phases) != (needed := len(boundaries) + 1):
        raise BuildError(f"{name} has {len(phases)} entries, but its boundaries need {needed}.")
    if list(boundaries) != sorted(boundaries):
        raise BuildError(f"boundaries count from step 0, so {list(boundaries)} must be rising.")


def _read_from(boundary: int, schedule: Schedule, step: mx.array) -> mx.array:
    return read(schedule, mx.maximum(step - boundary, 0) if boundary else step)


@curve
def join_schedules(schedules: _Parts, boundaries: _Boundaries) -> Schedule:
    """One schedule after another. Each takes over at its boundary, and counts from 0 there.

    A compiled step cannot branch, so every part is computed at every step.
    """
    _check_phases("schedules", schedules, boundaries)

    def formula(step: mx.array) -> mx.array:
        value = read(schedules[0], step)
        for boundary, schedule in zip(boundaries, schedules[1:]):
            value = mx.where(step < boundary, value, _read_from(boundary, schedule, step))
        return value

    return formula


@curve
def piecewise(values: _Values, boundaries: _Boundaries) -> Schedule:
    """`values[0]` at first, and `values[i + 1]` from step `boundaries[i]` on."""
    _check_phases("values", values, boundaries)
    return lambda step: mx.array(list(values))[_phase(step, boundaries)]


@curve
def with_warmup(schedule: _Part, warmup_steps: int, init: float = 0.0) -> Schedule:
    """A line from `init` to `schedule(0)`, then `schedule(step − warmup_steps)`."""
    return lambda step: rise(step, init, _read_from(warmup_steps, schedule, step), warmup_steps)
