"""Schedules of one phase. Those that `mlx.optimizers` also has keep its signatures."""

from mlx_optim.options.checks import count, finite, non_negative, positive, positive_count
from mlx_optim.options.scalars import Schedule
from mlx_optim.schedules.base import curve
from mlx_optim.schedules.shapes import cosine, fall, glide, linear, power_of

__all__ = [
    "constant",
    "cosine_decay",
    "exponential_decay",
    "linear_schedule",
    "polynomial",
    "step_decay",
]


@curve(value=finite)
def constant(value: float) -> Schedule:
    """`value` at every step."""
    return lambda step: value


@curve(init=finite, decay_rate=non_negative)
def exponential_decay(init: float, decay_rate: float) -> Schedule:
    """`init · decay_rate^step`."""
    return lambda step: init * power_of(decay_rate, step)


@curve(init=finite, decay_rate=non_negative, step_size=positive_count)
def step_decay(init: float, decay_rate: float, step_size: int) -> Schedule:
    """`init · decay_rate^⌊step / step_size⌋`."""
    return lambda step: init * power_of(decay_rate, step // step_size)


@curve(init=finite, decay_steps=positive_count, end=finite)
def cosine_decay(init: float, decay_steps: int, end: float = 0.0) -> Schedule:
    """`end + (init − end)·(1 + cos(π·step/decay_steps))/2`, and `end` from `decay_steps` on."""
    return lambda step: glide(step, init, end, decay_steps, cosine)


@curve(init=finite, end=finite, steps=count)
def linear_schedule(init: float, end: float, steps: int) -> Schedule:
    """`init + (end − init)·step/steps`, and `end` from `steps` on, which may be 0."""
    return lambda step: glide(step, init, end, steps, linear)


@curve(init=finite, end=finite, steps=count, power=positive)
def polynomial(init: float, end: float, steps: int, power: float = 1.0) -> Schedule:
    """`end + (init − end)·(1 − step/steps)^power`, and `end` from `steps` on."""
    return lambda step: fall(step, init, end, 0, steps, lambda left: left**power)
