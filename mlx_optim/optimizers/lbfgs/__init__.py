"""L-BFGS, with its line search."""

from mlx_optim.optimizers.lbfgs.optimizer import LBFGS

__all__ = ["LBFGS"]
