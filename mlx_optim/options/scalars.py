"""A numeric option is a number or a schedule."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import mlx.core as mx

from mlx_optim.options.checks import from_data
from mlx_optim.options.field import plain
from mlx_optim.quirks.tracing import is_traced

Schedule: TypeAlias = Callable[[mx.array], mx.array | float]
"""Any function from the number of updates made so far to a value."""

Scalar = float | Schedule | Mapping[str, Any]
"""A number, a schedule, or a schedule as data: `{"name": "cosine_decay", "init": 0.1, ...}`."""

SCHEDULES: dict[str, Callable[..., Schedule]] = {}
"""The built-in schedules by name. Each is registered when it is defined."""


def as_schedule(name: str, value: Any) -> Any:
    """The schedule that a dict describes. Anything else is returned as it is."""
    value = plain(value)
    return from_data(name, value, SCHEDULES) if isinstance(value, Mapping) else value


@dataclass(frozen=True)
class _Scaled:
    schedule: Schedule
    factor: float

    def __call__(self, step: mx.array) -> mx.array | float:
        return self.factor * self.schedule(step)


@dataclass(frozen=True)
class Rescaled:
    """A learning rate that a scheduler has multiplied by `factor`, but not to below `floor`."""

    base: float | Schedule
    factor: float
    floor: float

    def __call__(self, step: mx.array) -> mx.array:
        value = read(self.base, step) if callable(self.base) else self.base
        return mx.maximum(self.factor * value, mx.minimum(value, self.floor))


def unscaled(lr: Any) -> Any:
    return lr.base if isinstance(lr, Rescaled) else lr


@dataclass(frozen=True, eq=False)
class _Traced:
    value: mx.array

    def __call__(self, step: mx.array) -> mx.array:
        return self.value

    def __repr__(self) -> str:
        return "<traced>"


def traced_as_schedule(value: Any) -> Any:
    """Wrap an array traced by `mx.vmap` or `mx.grad` as a schedule: a float would be untraced."""
    if type(value) in (list, tuple):
        return type(value)(map(traced_as_schedule, value))
    return _Traced(value) if isinstance(value, mx.array) and is_traced(value) else value


def scaled(value: Any, factor: Any) -> Any:
    """A number or a schedule, times a number."""
    return _Scaled(value, float(factor)) if callable(value) else value * factor


def is_scaled(value: Any) -> bool:
    return isinstance(value, _Scaled)


def read(schedule: Schedule, step: mx.array | float) -> mx.array:
    """The value of any schedule at any kind of step, in float32."""
    if not isinstance(step, mx.array):
        step = mx.array(step)
    if mx.issubdtype(step.dtype, mx.floating):
        step = step.astype(mx.float32)
    elif step.dtype != mx.int32:
        step = step.astype(mx.int64)  # MLX's own counter is unsigned, so `step - 5` would wrap.
    value = schedule(step)
    if not isinstance(value, mx.array):
        value = mx.array(float(value))
    elif value.ndim > step.ndim and value.size == 1:
        value = value.reshape(())
    return mx.broadcast_to(value.astype(mx.float32), step.shape)
