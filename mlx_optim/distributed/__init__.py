"""Optimizer state or weights divided between the processes of an `mx.distributed` group."""

from mlx_optim.distributed.marks import mark_sharded
from mlx_optim.distributed.sharded import Sharded
from mlx_optim.distributed.weights import shard_weights

__all__ = ["Sharded", "mark_sharded", "shard_weights"]
