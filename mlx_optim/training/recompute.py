"""Trades arithmetic for memory: computes a module again, whole or a chunk of the tokens at a time.

`mx.checkpoint` calls its function again for the backward pass. Dropout would then draw other masks,
which makes the gradients wrong, and BatchNorm would count the batch twice.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count, pairwise
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from mlx_optim.quirks.random import current_key
from mlx_optim.quirks.tracing import after
from mlx_optim.tree.arrays import arrays_in
from mlx_optim.tree.model import index_model
from mlx_optim.tree.paths import dotted

OfChunk = Callable[..., mx.array]
"""`function(chunk, x[chunk], *parameters)` gives a row of results for each row of its chunk."""

_SAMPLERS = (
    *("bernoulli", "categorical", "gumbel", "laplace", "multivariate_normal", "normal"),
    *("permutation", "randint", "truncated_normal", "uniform"),
)


def trainable(module: Any) -> dict[str, mx.array]:
    return dict(tree_flatten(module.trainable_parameters()))


@contextmanager
def using_parameters(module: Any, parameters: dict[str, mx.array]) -> Iterator[None]:
    """Give the module these arrays for a while. Any other change to its arrays is undone too."""
    index = index_model(module)
    by_name = {dotted(path): position for path, position in index.routes().items()}
    index.write([by_name[name] for name in parameters], list(parameters.values()))
    try:
        yield
    finally:
        index.restore_arrays()


def frozen(module: Any) -> dict[str, mx.array]:
    arrays, trained = dict(tree_flatten(module.parameters())), trainable(module)
    return {name: x for name, x in arrays.items() if name not in trained}


@contextmanager
def sampling_with(draw: Callable[..., mx.array]) -> Iterator[None]:
    """Send each call of a sampler in `mx.random` to `draw(name, sampler, *arguments)`."""
    samplers = {name: getattr(mx.random, name) for name in _SAMPLERS}
    vars(mx.random).update({name: partial(draw, name, x) for name, x in samplers.items()})
    try:
        yield
    finally:
        vars(mx.random).update(samplers)


def checkpointed(module: Any, call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """`call(module, *arguments, **options)`, whose activations are not kept."""
    first_key, calls = current_key(), count()

    def run(parameters: dict[str, mx.array], *arguments: Any, **options: Any) -> Any:
        if next(calls) == 0:
            return call(module, *arguments, **options)
        # Unless these wait too, `mx.compile` keeps what the first pass made from them alone, such
        # as dropout's masks and DoRA's dequantized weights.
        inputs = arrays_in(arguments)
        late = {name: after([x], inputs)[0] for name, x in frozen(module).items()}
        (key,) = after([first_key], inputs)
        with using_parameters(module, late | parameters), drawing_from(key):
            return call(module, *arguments, **options)

    return mx.checkpoint(run)(trainable(module), *arguments, **options)


def drawing_from(key: mx.array) -> Any:
    """MLX's random state cannot be set inside a trace, so samplers are handed their keys."""

    def draw(_: str, sampler: Any, *arguments: Any, **options: Any) -> Any:
        nonlocal key
        if options.get("key") is None and not any(map(_is_key, arguments)):
            key, options["key"] = mx.random.split(key)
        return sampler(*arguments, **options)

    return sampling_with(draw)


def _is_key(value: Any) -> bool:
    return isinstance(value, mx.array) and (value.dtype, value.shape) == (mx.uint32, (2,))


def even_chunks(rows: int, count: int) -> list[slice]:
    return [slice(*ends) for ends in pairwise(rows * at // count for at in range(count + 1))]


def map_chunks(function: OfChunk, chunks: list[slice], primals: Sequence[mx.array]) -> mx.array:
    """The results for all the rows of `primals[0]`. Each chunk waits for the one before it."""
    (x, *parameters), results = primals, list[mx.array]()
    for chunk in chunks:
        results.append(function(chunk, *after([x[chunk]], results[-1:]), *parameters))
    return mx.concatenate(results)


def vjp_in_chunks(
    function: OfChunk,
    chunks: list[slice],
    primals: Sequence[mx.array],
    cotangent: mx.array,
    constants: Sequence[mx.array] = (),
    *,
    needs_results: bool,
) -> tuple[mx.array, list[mx.array]]:
    """`mx.vjp` of `map_chunks`, one chunk at a time. Parameters' gradients are float32 sums.

    `function` gets `constants` after the parameters. If it closed over them instead, each `mx.vjp`
    would walk the whole graph behind them.
    """
    (x, *parameters), size = primals, len(primals)

    def of_chunk(chunk: slice, *given: mx.array) -> mx.array:
        return function(chunk, *given[:size], *map(mx.stop_gradient, given[size:]))

    results, for_x, sums, previous = [], [], list[mx.array](), [cotangent]
    for chunk in chunks:
        given = [*after([x[chunk]], previous), *parameters, *constants]
        (result,), (for_rows, *found) = mx.vjp(partial(of_chunk, chunk), given, [cotangent[chunk]])
        found = [gradient.astype(mx.float32) for gradient in found[: size - 1]]
        sums = [total + gradient for total, gradient in zip(sums, found)] or found
        results.append(result)
        for_x.append(for_rows)
        previous = [result, for_rows, *sums] if needs_results else [for_rows, *sums]
    return mx.concatenate(results), [mx.concatenate(for_x), *sums]


def cast_like(primals: Sequence[mx.array], gradients: Sequence[mx.array]) -> list[mx.array]:
    """Cast the parameters' gradients first, so that their float32 sums are freed early."""
    for_x, *for_parameters = (x.astype(primal.dtype) for primal, x in zip(primals, gradients))
    return [*after([for_x], for_parameters), *for_parameters]
