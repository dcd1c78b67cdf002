"""The name under which earlier releases pickled `optimizer.state`."""

from mlx_optim.state.layout import StateDict

__all__ = ["StateDict"]
