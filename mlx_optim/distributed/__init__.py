"""Optimizer state divided between the processes of an `mx.distributed` group."""

from mlx_optim.distributed.sharded import Sharded

__all__ = ["Sharded"]
