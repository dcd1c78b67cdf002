"""From a rule to device code. Give `update` batches and numbers, and get new arrays."""

from mlx_optim.kernels.executor import Executor, Work, executor_for, totals, update
from mlx_optim.kernels.pacing import batches
from mlx_optim.kernels.paths import global_norm
from mlx_optim.kernels.rule import Rule, Slots
from mlx_optim.kernels.step import Columns, Step, coefficients, concluded

__all__ = [
    "Columns", "Executor", "Rule", "Slots", "Step", "Work", "batches", "coefficients", "concluded",
    "executor_for", "global_norm", "totals", "update",
]  # fmt: skip
