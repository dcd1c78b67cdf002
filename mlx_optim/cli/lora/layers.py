"""Checkpoints a model's layers, and runs their MLPs a chunk of the tokens at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module

from mlx_optim.cli.lora.settings import Settings
from mlx_optim.quirks.random import same_random_state
from mlx_optim.training import recompute
from mlx_optim.tree.arrays import arrays_in, bytes_of

_MLP_NAMES = ("mlp", "feed_forward", "block_sparse_moe", "ffn", "shared_mlp", "moe")
_MAX_CHUNKS = 8


def drop_activations(model: Any, settings: Settings) -> None:
    """Checkpoint the layers and chunk their MLPs, if the run asks for it. No weight is read."""
    if settings.grad_checkpoint and not settings.shard_weights:  # sharding already checkpoints
        _wrap_calls(model.layers, recompute.checkpointed)
    if settings.grad_checkpoint or settings.shard_weights:
        _wrap_calls(_mlps(model), _chunked_call)


def verify_mlps(model: Any) -> str | None:
    """Keep the chunks only for MLPs that give their own results in them. Returns any notice."""
    mlps = [x for x in _mlps(model) if getattr(type(x), "_wrapper", None) is _chunked_call]
    if not mlps:
        return None
    verified, was_training = [], model.training

    def compare(mlp: Module, call: Any, *arguments: Any, **options: Any) -> Any:
        if _are_hidden_states(arguments, options):
            # A real row's first token can be so large that it would hide the others' errors.
            x = mx.random.normal(arguments[0].shape, arguments[0].dtype)
            with suppress(ValueError):  # it needs the batch's shape
                chunked, whole = _chunked_and_whole(mlp, call, x, count=3)
                if chunked is not whole and agree(chunked, whole):
                    verified.append(mlp)
        return call(mlp, *arguments, **options)

    _unwrap_calls(mlps)
    with same_random_state(), recompute.using_parameters(model, {}), calls_wrapped(mlps, compare):
        model.train()(mx.arange(6).reshape(2, 3))
    model.train(was_training)
    _wrap_calls(verified, _chunked_call)
    if whole := len(mlps) - len(set(map(id, verified))):
        return f"{whole} of {len(mlps)} MLPs cannot run in chunks, so the peak may exceed the plan."
    return None


def agree(actual: mx.array, expected: mx.array) -> bool:
    """Up to rounding: a matmul of another shape may round differently, and a GPU may use TF32."""
    precision = max(mx.finfo(expected.dtype).eps, mx.finfo(mx.float16).eps)
    expected = expected.astype(mx.float32)
    largest = float(mx.where(mx.isfinite(expected), mx.abs(expected), 0).max())
    return bool(mx.allclose(actual, expected, 0, 4 * precision * largest, equal_nan=True))


def _mlps(model: Any) -> list[Module]:
    found = (layer.get(name) for layer in model.layers for name in _MLP_NAMES)
    return list({id(x): x for x in found if isinstance(x, Module) and callable(x)}.values())


def _are_hidden_states(arguments: tuple[Any, ...], options: dict[str, Any]) -> bool:
    return len(arguments) == 1 and not options and getattr(arguments[0], "ndim", 0) == 3


def _chunked_call(mlp: Module, call: Any, *arguments: Any, **options: Any) -> Any:
    if _are_hidden_states(arguments, options) and (count := _chunk_count(mlp, *arguments)) > 1:
        return _chunked_and_whole(mlp, call, arguments[0], count)[0]
    return call(mlp, *arguments, **options)


def _chunk_count(mlp: Any, x: mx.array) -> int:
    """Each chunk reads all the weights, and adds to float32 sums of the trained ones' gradients.

    For Qwen2.5-1.5B a chunk has at least about 200 tokens, or 1,700 if the whole MLP is trained.
    """
    rows, length, width = x.shape
    read = bytes_of(arrays_in(mlp.parameters()))
    summed = 4 * sum(each.size for each in recompute.trainable(mlp).values())
    fewest_tokens = max(width / 8, read / width / 256, summed / width / 64)
    return min(_MAX_CHUNKS, int(rows * length / max(fewest_tokens, 1)))


def _chunked_and_whole(mlp: Module, call: Any, x: mx.array, count: int) -> tuple[Any, Any]:
    """The MLP's output in both ways, lazily. Chunks take their rows of the whole call's masks."""
    draws, tokens = [], x.shape[:2]

    def record(name: str, sampler: Any, *arguments: Any, **options: Any) -> Any:
        draws.append((name, drawn := sampler(*arguments, **options)))
        return drawn

    with recompute.sampling_with(record):
        whole = call(mlp, x)
    if not isinstance(whole, mx.array) or whole.shape[:2] != tokens:
        return whole, whole
    # Experts sort their tokens before dropout, so a chunk has no rows of its own in their masks.
    if any(name != "bernoulli" or drawn.shape[:2] != tokens for name, drawn in draws):
        return whole, whole
    masks = [mask.flatten(0, 1) for _, mask in draws]
    return _in_chunks(mlp, call, x.flatten(0, 1), masks, count).reshape(whole.shape), whole


def _in_chunks(mlp: Module, call: Any, x: mx.array, masks: list[mx.array], count: int) -> Any:
    # The frozen weights are kept, as a sharded layer has only its shards in the backward pass.
    trained, frozen = recompute.trainable(mlp), recompute.frozen(mlp)
    names, constants = [*trained, *frozen], [*frozen.values(), *masks]
    chunks = recompute.even_chunks(len(x), count)

    def of_chunk(chunk: slice, rows: mx.array, *arrays: mx.array) -> Any:
        own_masks = (mask[chunk][None] for mask in arrays[len(names) :])
        with (
            recompute.using_parameters(mlp, dict(zip(names, arrays))),
            recompute.sampling_with(lambda *_, **__: next(own_masks)),
        ):
            return call(mlp, rows[None]).squeeze(0)

    @mx.custom_function
    def forward(primals: list[mx.array]) -> mx.array:
        return recompute.map_chunks(of_chunk, chunks, [*primals, *constants])

    @forward.vjp
    def backward(primals: Any, cotangent: Any, _: Any) -> list[mx.array]:
        """The output is not used, so a layer's second pass need not compute it."""
        _, sums = recompute.vjp_in_chunks(
            of_chunk, chunks, primals, cotangent, constants, needs_results=False
        )
        return recompute.cast_like(primals, sums)

    return forward([x, *trained.values()])


def _wrap_calls(modules: list[Any], wrapper: Callable[..., Any]) -> None:
    """Send each call to `wrapper(module, call, ...)`, via a subclass, as Python looks there."""

    def subclass(kind: Any) -> type:
        def call(module: Module, *arguments: Any, **options: Any) -> Any:
            return wrapper(module, kind.__call__, *arguments, **options)

        return type(kind.__name__, (kind,), {"__call__": call, "_wrapper": wrapper})

    for module, kind in [(x, subclass(type(x))) for x in modules]:  # once, if a module repeats
        object.__setattr__(module, "__class__", kind)


def _unwrap_calls(modules: list[Any]) -> None:
    for module in modules:
        object.__setattr__(module, "__class__", type(module).__base__)


@contextmanager
def calls_wrapped(modules: list[Module], wrapper: Callable[..., Any]) -> Iterator[None]:
    _wrap_calls(modules, wrapper)
    try:
        yield
    finally:
        _unwrap_calls(modules)
