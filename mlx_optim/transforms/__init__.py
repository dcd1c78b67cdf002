"""Callables `gradients -> gradients`, for an optimizer's `transforms` or for use on their own.

Any function from a gradient tree to one of the same structure is a transform too. Each number
here may be a schedule, which an optimizer reads at its step.
"""

from mlx_optim.transforms import standard
from mlx_optim.transforms.base import Transform, chain
from mlx_optim.transforms.standard import *  # noqa: F403

__all__ = ["Transform", "chain"]
__all__ += standard.__all__
