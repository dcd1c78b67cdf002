"""Gradient checkpointing that repeats the forward pass exactly.

`mx.checkpoint` calls its function again for the backward pass. Dropout would then draw other masks,
which makes the gradients wrong, and BatchNorm would count the batch twice.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import count
from typing import Any

import mlx.core as mx

from mlx_optim.quirks.random import current_key
from mlx_optim.training.cross_entropy import trainable, using_parameters
from mlx_optim.tree.model import index_model


def checkpointed(module: Any, call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """`call(module, *arguments, **options)`, whose activations are not kept."""
    first_key, calls = current_key(), count()

    def run(parameters: dict[str, mx.array], *arguments: Any, **options: Any) -> Any:
        again = _repeating(module, first_key) if next(calls) else nullcontext()
        with again, using_parameters(module, parameters):
            return call(module, *arguments, **options)

    return mx.checkpoint(run)(trainable(module), *arguments, **options)


@contextmanager
def _repeating(module: Any, key: mx.array) -> Iterator[None]:
    """MLX's random state cannot be set inside a trace, so dropout is handed its keys instead."""
    index, bernoulli, state = index_model(module), mx.random.bernoulli, [key]

    def with_old_key(*arguments: Any, **options: Any) -> mx.array:
        if options.get("key") is None:
            state[0], options["key"] = mx.random.split(state[0])
        return bernoulli(*arguments, **options)

    mx.random.bernoulli = with_old_key
    try:
        yield
    finally:
        mx.random.bernoulli = bernoulli
        index.restore_arrays()
