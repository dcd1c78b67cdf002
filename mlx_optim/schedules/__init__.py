"""Values that change during training.

A schedule is a function of the step, computed on the device: give it to any numeric option of an
optimizer. A scheduler keeps state on the host, and you call its `step()` once an epoch.
"""

from mlx_optim.options.scalars import Schedule

# Importing `huggingface` registers its schedules by name.
from mlx_optim.schedules import curves, huggingface, scalar  # noqa: F401
from mlx_optim.schedules.base import Curve
from mlx_optim.schedules.curves import *  # noqa: F403
from mlx_optim.schedules.epoch import EpochScheduler, ReduceOnPlateau, get_scheduler
from mlx_optim.schedules.scalar import *  # noqa: F403

__all__ = ["Curve", "EpochScheduler", "ReduceOnPlateau", "Schedule", "get_scheduler"]
__all__ += curves.__all__
__all__ += scalar.__all__
