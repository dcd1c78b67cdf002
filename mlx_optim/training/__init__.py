"""A compiled training step, optimizers that wrap others, and drivers for whole training loops."""

from mlx_optim.training.accumulate import Accumulate
from mlx_optim.training.ema import Ema
from mlx_optim.training.lookahead import Lookahead
from mlx_optim.training.step import compile_step

__all__ = ["Accumulate", "Ema", "Lookahead", "compile_step"]
