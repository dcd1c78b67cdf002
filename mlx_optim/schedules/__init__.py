"""Values that change during training.

A schedule is a function of the step, computed on the device: give it to any numeric option of an
optimizer. A scheduler keeps state on the host, and you call its `step()` once an epoch.
"""

from mlx_optim.options.scalars import Schedule
from mlx_optim.schedules import huggingface  # noqa: F401  (registers its schedules by name)
from mlx_optim.schedules.base import Curve
from mlx_optim.schedules.combinators import join_schedules, piecewise, with_warmup
from mlx_optim.schedules.cycles import cosine_restarts, cyclic, one_cycle
from mlx_optim.schedules.decays import (
    constant,
    cosine_decay,
    exponential_decay,
    linear_schedule,
    polynomial,
    step_decay,
)
from mlx_optim.schedules.driver import EpochScheduler
from mlx_optim.schedules.epoch import get_scheduler
from mlx_optim.schedules.plateau import ReduceOnPlateau
from mlx_optim.schedules.scalar import (
    CosineScalarScheduler,
    LinearScalarScheduler,
    PowerGrowthScalarScheduler,
    ScalarScheduler,
    SineScalarScheduler,
)
from mlx_optim.schedules.warmups import (
    inverse_sqrt,
    tri_stage,
    warmup_cosine,
    warmup_exponential,
    warmup_stable_decay,
)

__all__ = [
    "CosineScalarScheduler",
    "Curve",
    "EpochScheduler",
    "LinearScalarScheduler",
    "PowerGrowthScalarScheduler",
    "ReduceOnPlateau",
    "ScalarScheduler",
    "Schedule",
    "SineScalarScheduler",
    "constant",
    "cosine_decay",
    "cosine_restarts",
    "cyclic",
    "exponential_decay",
    "get_scheduler",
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
