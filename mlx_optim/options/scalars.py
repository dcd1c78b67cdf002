"""A numeric option is a number or a schedule."""

from collections.abc import Callable
from typing import TypeAlias

import mlx.core as mx

Schedule: TypeAlias = Callable[[mx.array], mx.array | float]
"""Any function from the number of updates made so far to a value."""

Scalar = float | Schedule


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
    return mx.broadcast_to(value.astype(mx.float32), step.shape)


def signed(step: mx.array) -> mx.array:
    """MLX's counter is unsigned, so `step - 5` would wrap in a schedule."""
    return step.astype(mx.int32)
