"""Different optimizers for different parameters."""

from mlx_optim.multi.muon import muon_with_adamw
from mlx_optim.multi.optimizer import MultiOptimizer

__all__ = ["MultiOptimizer", "muon_with_adamw"]
