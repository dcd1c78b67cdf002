"""Schedules that go up and down. They give the same values as their PyTorch counterparts."""

import mlx.core as mx

from mlx_optim.errors import BuildError
from mlx_optim.options.checks import (
    Choice,
    Number,
    count,
    finite,
    optional,
    positive,
    positive_count,
)
from mlx_optim.options.scalars import Schedule
from mlx_optim.schedules.base import curve
from mlx_optim.schedules.shapes import blend, cosine, fall, linear, phase_of, power_of, rise

__all__ = ["cosine_restarts", "cyclic", "one_cycle"]


@curve(init=finite, period=positive_count, end=finite, period_mult=positive_count)
def cosine_restarts(init: float, period: int, end: float = 0.0, period_mult: int = 1) -> Schedule:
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
        cycle = phase_of(step, restarts[:-1])
        steps_left = mx.array(restarts)[cycle] - step
        return blend(steps_left / mx.array(lengths, mx.float32)[cycle], end, init, cosine)

    return formula


@curve(
    peak=finite,
    total_steps=positive_count,
    pct_start=Number(0, 1, "[)"),
    div_factor=positive,
    final_div_factor=positive,
    anneal_strategy=Choice(("cos", "linear")),
)
def one_cycle(
    peak: float,
    total_steps: int,
    pct_start: float = 0.3,
    div_factor: float = 25.0,
    final_div_factor: float = 1e4,
    anneal_strategy: str = "cos",
) -> Schedule:
    """Up from `init = peak/div_factor`, then down to `init/final_div_factor` (arXiv 1708.07120).

    The peak is at step `pct_start·total_steps − 1`, and the end at step `total_steps − 1`, after
    which the value stays. Both slopes are half cosines, or lines with `anneal_strategy="linear"`.
    """
    init = peak / div_factor
    top = pct_start * total_steps - 1
    ease = cosine if anneal_strategy == "cos" else linear

    def formula(step: mx.array) -> mx.array | float:
        descent = fall(step, peak, init / final_div_factor, top, total_steps - 1, ease)
        return rise(step, init, descent, top, ease)

    return formula


@curve(
    base=finite,
    peak=finite,
    steps_up=positive_count,
    steps_down=optional(positive_count),
    mode=Choice(("triangular", "triangular2", "exp_range")),
    gamma=Number(0, 1, "(]"),
)
def cyclic(
    base: float,
    peak: float,
    steps_up: int,
    steps_down: int | None = None,
    mode: str = "triangular",
    gamma: float = 1.0,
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
            height = height * power_of(0.5, step // period)
        elif mode == "exp_range":
            height = height * power_of(gamma, step)
        return blend(height, base, peak)

    return formula
