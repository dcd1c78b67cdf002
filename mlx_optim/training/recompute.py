"""Gradient checkpointing that repeats the forward pass exactly.

`mx.checkpoint` calls its function again for the backward pass. Dropout would then draw other masks,
which makes the gradients wrong, and BatchNorm would count the batch twice.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import count
from typing import Any

import mlx.core as mx

from mlx_optim.quirks.random import current_key
from mlx_optim.training.cross_entropy import trainable, using_parameters
from mlx_optim.tree.model import index_model

_SAMPLERS = (
    *("bernoulli", "categorical", "gumbel", "laplace", "multivariate_normal", "normal"),
    *("permutation", "randint", "truncated_normal", "uniform"),
)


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
    """MLX's random state cannot be set inside a trace, so samplers are handed their keys."""
    index, state = index_model(module), [key]
    samplers = {name: getattr(mx.random, name) for name in _SAMPLERS}

    def with_old_key(sampler: Callable[..., mx.array], *arguments: Any, **options: Any) -> mx.array:
        if options.get("key") is None and not any(map(_is_key, arguments)):
            state[0], options["key"] = mx.random.split(state[0])
        return sampler(*arguments, **options)

    vars(mx.random).update({name: partial(with_old_key, x) for name, x in samplers.items()})
    try:
        yield
    finally:
        vars(mx.random).update(samplers)
        index.restore_arrays()


def _is_key(value: Any) -> bool:
    return isinstance(value, mx.array) and (value.dtype, value.shape) == (mx.uint32, (2,))
