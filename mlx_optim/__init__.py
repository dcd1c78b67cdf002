"""Fused, half-precision-safe optimizers and training tools for MLX."""

from mlx_optim import (
    builders,
    checkpoint,
    compat,
    distributed,
    errors,
    memory,
    optimizers,
    parameters,
    rules,
    run,
    schedules,
    training,
    transforms,
)
from mlx_optim.builders import *  # noqa: F403
from mlx_optim.core.optimizer import Optimizer
from mlx_optim.core.updatable import Updatable
from mlx_optim.errors import *  # noqa: F403
from mlx_optim.multi import MultiOptimizer, muon_with_adamw
from mlx_optim.optimizers import *  # noqa: F403
from mlx_optim.registry import get_optimizer, get_optimizer_class
from mlx_optim.transforms.standard import clip_grad_norm

__version__ = "0.2.0"

__all__ = [
    "MultiOptimizer",
    "Optimizer",
    "Updatable",
    "checkpoint",
    "clip_grad_norm",
    "compat",
    "distributed",
    "get_optimizer",
    "get_optimizer_class",
    "memory",
    "muon_with_adamw",
    "parameters",
    "rules",
    "run",
    "schedules",
    "training",
    "transforms",
]
__all__ += builders.__all__  # type: ignore[attr-defined]
__all__ += errors.__all__
__all__ += optimizers.__all__
