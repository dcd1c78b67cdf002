"""The graphs of a training step and of a validation, from a model whose weights are unread."""

import copy
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_optim.cli.lora import model as models
from mlx_optim.cli.lora.loss import loss_for
from mlx_optim.cli.lora.settings import Settings
from mlx_optim.cli.peak.graph import Array
from mlx_optim.cli.peak.ranks import FakeGroup, without_exchanges
from mlx_optim.cli.peak.step import traced
from mlx_optim.distributed.weights import divide
from mlx_optim.quirks.random import current_key, seed_for

_MOST_OPERATIONS = 10_000
"""The limit for one forward pass. A larger graph would take more than seconds to plan."""


class Graph(NamedTuple):
    results: list[Array]
    """The loss and the number of tokens."""
    gradients: list[Array]
    vocabulary: int


@contextmanager
def adapted_copy(model: Any, settings: Settings, ranks: int) -> Iterator[Any]:
    """Yield a copy of the model with its adapters.

    Adapting seeds MLX's generator, and checkpointing patches the layers' class. Both are undone on
    exit.
    """
    seed = seed_for(current_key())
    calls = {type(layer): vars(type(layer)).get("__call__") for layer in model.layers}
    try:
        twin = copy.deepcopy(model)  # the copy shares the arrays
        models.adapt(twin, settings)
        if settings.shard_weights:
            list(divide(twin, FakeGroup(ranks), can_scatter=False))
        with without_exchanges(ranks):
            yield twin
    finally:
        mx.random.seed(seed)
        for kind, call in calls.items():
            if call is not None:
                kind.__call__ = call
            elif "__call__" in vars(kind):
                del kind.__call__


def graph_of(
    model: Any, settings: Settings, ranks: int, shape: tuple[int, int], is_training: bool
) -> Graph:
    """Trace a step on a batch of this shape, with the loss that the run will use."""
    with adapted_copy(model, settings, ranks) as twin:
        loss: Callable[..., Any] = loss_for(twin, settings)
        vocabulary = twin.train(is_training)(mx.zeros((1, 2), mx.int32)).shape[-1]
        # A GPU may run a loop over tokens as one kernel, so the CPU's graph would mislead.
        most = _MOST_OPERATIONS if mx.default_device() == mx.cpu else 0
        if (count := _operations(twin, shape[1])) > most:
            raise ValueError(f"it loops over the tokens, in about {count:,} operations.")
        batch = mx.zeros(shape, mx.int32), mx.zeros((shape[0], 2), mx.int32)
        outputs = traced(twin, loss, batch, is_training)
    return Graph(outputs[:2], outputs[2:], vocabulary)


def _operations(model: Any, length: int) -> int:
    """Estimate the operations that a row of this length adds. Only recurrent models add any."""

    def count(tokens: int) -> int:
        with mx.stream(mx.cpu):
            mx.export_to_dot(dot := io.StringIO(), model(mx.zeros((1, tokens), mx.int32)))
        return dot.getvalue().count("[label")

    return (count(96) - count(64)) * (length - 64) // 32 if length > 96 else 0
