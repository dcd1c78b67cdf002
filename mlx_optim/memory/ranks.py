"""Stand-ins for several ranks, so that one process can predict each one's peak."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_optim.distributed.weights import divide
from mlx_optim.memory.tracing import replaced


class FakeGroup(NamedTuple):
    """A stand-in for an `mx.distributed.Group`, as seen from rank 0."""

    ranks: int

    def size(self) -> int:
        return self.ranks

    def rank(self) -> int:
        return 0


@contextmanager
def without_exchanges(ranks: int) -> Iterator[None]:
    """Collectives become operations with the same shapes."""
    stand_ins = {
        "all_gather": lambda array, **_: mx.concatenate([array] * ranks),
        "all_sum": lambda array, **_: -array,
    }
    with replaced(mx.distributed, stand_ins):
        yield


@contextmanager
def as_first_rank(model: Any, ranks: int) -> Iterator[None]:
    """Trace graphs in this context to plan `shard_weights(model)` on so many ranks.

    The model stays divided, and is of no use for training afterwards.
    """
    divide(model, FakeGroup(ranks), can_scatter=False)
    with without_exchanges(ranks):
        yield
