"""Everything for writing an optimizer: the base classes, option types and slot declarations."""

from mlx_optim.core.averaging import AveragingOptimizer
from mlx_optim.core.optimizer import Optimizer
from mlx_optim.core.terms import MomentumOptimizer, cautious, with_decay, with_l2
from mlx_optim.kernels.rule import Outcome, Slots
from mlx_optim.options.types import (
    Beta,
    Betas,
    Count,
    Fraction,
    Momentum,
    NonNegative,
    Positive,
    Strength,
)
from mlx_optim.options.values import Decay, Values
from mlx_optim.precision.slots import Shape, Slot
from mlx_optim.quirks.fusion import boundary

__all__ = [
    "AveragingOptimizer",
    "Beta",
    "Betas",
    "Count",
    "Decay",
    "Fraction",
    "Momentum",
    "MomentumOptimizer",
    "NonNegative",
    "Optimizer",
    "Outcome",
    "Positive",
    "Shape",
    "Slot",
    "Slots",
    "Strength",
    "Values",
    "boundary",
    "cautious",
    "with_decay",
    "with_l2",
]
