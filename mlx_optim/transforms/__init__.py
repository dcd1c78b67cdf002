"""Callables `gradients -> gradients`, for an optimizer's `transforms` or for use on their own.

Any function from a gradient tree to one of the same structure is a transform too. Each number
here may be a schedule, which an optimizer reads at its step.
"""

from mlx_optim.transforms.base import Transform, chain
from mlx_optim.transforms.centralization import centralize
from mlx_optim.transforms.clipping import (
    adaptive_clip,
    clip_by_global_norm,
    clip_by_norm,
    clip_by_value,
)
from mlx_optim.transforms.noise import gradient_noise

__all__ = [
    "Transform",
    "adaptive_clip",
    "centralize",
    "chain",
    "clip_by_global_norm",
    "clip_by_norm",
    "clip_by_value",
    "gradient_noise",
]
