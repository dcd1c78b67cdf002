"""The schedules of `mlx.optimizers.schedulers`. `mlx_optim.schedules` has more."""

from mlx_optim.schedules import (
    cosine_decay,
    exponential_decay,
    join_schedules,
    linear_schedule,
    step_decay,
)

__all__ = ["cosine_decay", "exponential_decay", "join_schedules", "linear_schedule", "step_decay"]
