"""A compiled step, a loss in chunks, optimizers that wrap others, and drivers for whole loops."""

from mlx_optim.training.accumulate import Accumulate
from mlx_optim.training.cross_entropy import chunked_cross_entropy
from mlx_optim.training.ema import Ema
from mlx_optim.training.lookahead import Lookahead
from mlx_optim.training.loss_scaler import LossScaler
from mlx_optim.training.scheduled import ScheduledOptimizer
from mlx_optim.training.step import compile_step
from mlx_optim.training.updater import Updater, gradient_noise_

__all__ = [
    "Accumulate",
    "Ema",
    "Lookahead",
    "LossScaler",
    "ScheduledOptimizer",
    "Updater",
    "chunked_cross_entropy",
    "compile_step",
    "gradient_noise_",
]
