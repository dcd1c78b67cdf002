"""Schedules made of parts. A part is any function of the step, and may return a Python float."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from mlx_optim.errors import BuildError
from mlx_optim.options.checks import count, finite, list_of
from mlx_optim.options.scalars import Schedule, as_schedule, read
from mlx_optim.schedules.base import curve
from mlx_optim.schedules.shapes import phase_of, rise

__all__ = ["join_schedules", "piecewise", "with_warmup"]


def _function(name: str, value: Any) -> Any:
    if not callable(value := as_schedule(name, value)):
        raise BuildError(
            f"{name} must be a function of the step, but is {value!r}. "
            "For a fixed value, use constant(value)."
        )
    return value


def _check_phases(name: str, phases: Sequence[object], boundaries: Sequence[int]) -> None:
    if len(phases) != len(boundaries) + 1:
        raise BuildError(
            f"{name} must have one more entry than boundaries, "
            f"but they have {len(phases)} and {len(boundaries)}."
        )
    if list(boundaries) != sorted(boundaries):
        raise BuildError(
            f"boundaries count from step 0 and must be in rising order, but are {list(boundaries)}."
        )


def _read_from(boundary: int, schedule: Schedule, step: mx.array) -> mx.array:
    return read(schedule, mx.maximum(step - boundary, 0) if boundary else step)


@curve(schedules=list_of(_function), boundaries=list_of(count))
def join_schedules(schedules: Sequence[Schedule], boundaries: Sequence[int]) -> Schedule:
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


@curve(values=list_of(finite), boundaries=list_of(count))
def piecewise(values: Sequence[float], boundaries: Sequence[int]) -> Schedule:
    """`values[0]` at first, and `values[i + 1]` from step `boundaries[i]` on."""
    _check_phases("values", values, boundaries)
    return lambda step: mx.array(list(values))[phase_of(step, boundaries)]


@curve(schedule=_function, warmup_steps=count, init=finite)
def with_warmup(schedule: Schedule, warmup_steps: int, init: float = 0.0) -> Schedule:
    """A line from `init` to `schedule(0)`, then `schedule(step − warmup_steps)`."""
    return lambda step: rise(step, init, _read_from(warmup_steps, schedule, step), warmup_steps)
