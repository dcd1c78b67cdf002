"""Optimizers by name, from configs that were written for other libraries."""

from mlx_optim.registry.lookup import get_optimizer, get_optimizer_class

__all__ = ["get_optimizer", "get_optimizer_class"]
