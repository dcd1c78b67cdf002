"""Predicts a step's peak memory by replaying its lazy graph over shapes, and makes a run fit."""

from mlx_optim.memory.fitting import Limit, fit
from mlx_optim.memory.loss import LossGraph
from mlx_optim.memory.plan import Plan, predict_peak
from mlx_optim.memory.ranks import as_first_rank
from mlx_optim.memory.update import UpdateGraph

__all__ = ["Limit", "LossGraph", "Plan", "UpdateGraph", "as_first_rank", "fit", "predict_peak"]
