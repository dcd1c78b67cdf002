"""A language model's cross-entropy, computed for a chunk of the tokens at a time."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from numbers import Integral, Real
from typing import Any, Literal

import mlx.core as mx
from mlx.nn.layers.base import Module

from mlx_optim.errors import GradientError
from mlx_optim.quirks.random import current_key
from mlx_optim.training import recompute
from mlx_optim.training.recompute import trainable

_MAX_CHUNKS = 32
WHOLE_WEIGHTS = "_with_whole_weights"
"""A method that `shard_weights` gives a head, so that one gather serves all the chunks."""


def chunked_cross_entropy(
    hidden: mx.array,
    head: Module,
    targets: mx.array,
    weights: mx.array | None = None,
    *,
    transform: Callable[[mx.array], mx.array] | None = None,
    reduction: Literal["mean", "sum", "none"] = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> mx.array:
    """The cross-entropy of `head(hidden)` in float32, without ever holding all the logits.

    Gradients reach `hidden`, `weights` and the head's trainable parameters. Asking for any other
    through this loss, or for a second derivative, raises a `GradientError`.

    Args:
        hidden: The last hidden states, with the shape `(..., width)`.
        head: The module that turns them into logits. An embedding is applied with `as_linear`.
        targets: A class index for each token. One that is out of range makes the loss NaN, unless
            its weight is 0.
        weights: A mask or a weight for each token.
        transform: Applied to the logits of each chunk, to scale or soft-cap them.
        reduction: "none" gives each token's weighted loss, "sum" their sum, and "mean" divides
            that by the sum of the weights.
        ignore_index: A token with this target has a weight of 0.
        label_smoothing: The share of each target that is spread evenly over all the classes.
    """
    _check_arrays(hidden, head, targets, weights)
    _check_options(transform, reduction, ignore_index, label_smoothing)
    shape, targets = targets.shape, targets.reshape(-1).astype(mx.int64)
    weights = mx.ones(targets.shape) if weights is None else weights.reshape(-1).astype(mx.float32)
    weights = mx.where(targets == int(ignore_index), 0.0, weights)

    with getattr(head, WHOLE_WEIGHTS, lambda x: nullcontext([x]))(hidden) as (hidden,):
        trained = trainable(head)
        primals = [hidden.reshape(-1, hidden.shape[-1]), *trained.values()]
        logits_of = partial(_logits, head, list(trained), transform)
        key_before = current_key()
        # One token's logits give the number of classes, and detect other arrays' gradients.
        (sample,) = _without_gradient(
            [logits_of(*map(mx.stop_gradient, (primals[0][:1], *primals[1:])))],
            "chunked_cross_entropy cannot differentiate an array that the logits use, since it is "
            "not a trainable parameter of the head. Make it one, or apply mx.stop_gradient to it.",
        )
        key = None if current_key() is key_before else current_key()
        classes = mx.clip(targets, 0, sample.shape[-1] - 1).astype(mx.int32)
        factors = weights * mx.where((classes == targets) | (weights == 0), 1.0, math.nan)

        def losses_of(chunk: slice, *primals: mx.array) -> mx.array:
            return _token_losses(logits_of(*primals), classes[chunk], float(label_smoothing))

        is_summed = reduction != "none"
        expects_gradients = is_summed and head.training and _is_tracing()
        weighted = _weighted(losses_of, is_summed, expects_gradients, key)
        loss: mx.array = weighted(factors, sample, *primals)[0]
    if reduction == "mean":
        return loss / weights.sum()
    return loss if is_summed else loss.reshape(shape)


def chunk_count(tokens: int, width: int, is_head_trained: bool) -> int:
    """The number of chunks. Tiny ones are slow: each reads the head, and adds to its gradient."""
    fewest_tokens = math.ceil(width / (4 if is_head_trained else 16))
    return max(1, min(_MAX_CHUNKS, tokens // fewest_tokens))


def _logits(head: Any, names: list[str], transform: Any, *primals: mx.array) -> mx.array:
    hidden, *parameters = primals
    with recompute.using_parameters(head, dict(zip(names, parameters))):
        logits = getattr(head, "as_linear", head)(hidden)
        logits = logits if transform is None else transform(logits)
    if not isinstance(logits, mx.array) or logits.shape[:-1] != hidden.shape[:-1]:
        raise ValueError(
            "The head and the transform must give a row of logits for each token, but for "
            f"hidden states of shape {hidden.shape} they gave {_described(logits)}."
        )
    return logits


def _weighted(
    losses_of: recompute.OfChunk, is_summed: bool, expects_gradients: bool, key: mx.array | None
) -> Any:
    """A function whose first output is the loss, and whose backward pass needs no saved logits.

    If gradients are expected, they are computed with the loss, to avoid making the logits twice.
    Only a sum allows that, since its cotangent is one factor for all the tokens.
    `key` is the random state if the logits draw from it, as dropout does. Both passes then need
    the same draws, in the same chunks.
    """

    @mx.custom_function
    def forward(weights: mx.array, _: mx.array, *primals: mx.array) -> list[mx.array]:
        if expects_gradients:
            losses, saved = _with_gradients(losses_of, primals, weights)
        else:
            chunks = _chunks(primals[:1] if key is None else primals)
            losses, saved = recompute.map_chunks(losses_of, chunks, primals), []
        weighted = mx.where(weights == 0, 0.0, losses * weights)
        return [weighted.sum() if is_summed else weighted, losses, *saved]

    @forward.vjp
    def backward(arguments: Any, cotangents: Any, outputs: Any) -> list[mx.array]:
        (weights, sample, *primals), (_, losses, *saved) = arguments, outputs
        scale = cotangents[0]
        if not expects_gradients:
            (weights,), scale = mx.depends([weights * scale], [losses]), 1.0
            with nullcontext() if key is None else recompute.drawing_from(key):
                _, saved = _with_gradients(losses_of, primals, weights)
        losses, *saved = _without_gradient(
            [losses, *saved], "chunked_cross_entropy has no second derivative."
        )
        scale = scale * _divisor(weights, primals)
        gradients = recompute.cast_like(primals, [scale * gradient for gradient in saved])
        return [cotangents[0] * losses, mx.zeros_like(sample), *gradients]

    return forward


def _with_gradients(losses_of: recompute.OfChunk, primals: Any, weights: mx.array) -> Any:
    """Each token's loss, and the gradients of their weighted sum, over `_divisor`."""
    scaled = weights / _divisor(weights, primals)
    return recompute.vjp_in_chunks(losses_of, _chunks(primals), primals, scaled, needs_results=True)


def _chunks(primals: Any) -> list[slice]:
    (tokens, width), is_head_trained = primals[0].shape, len(primals) > 1
    return recompute.even_chunks(tokens, chunk_count(tokens, width, is_head_trained))


def _divisor(weights: mx.array, primals: Any) -> mx.array:
    """Keeps float16 gradients in range. A loss scale cannot, as it is only applied afterwards.

    Dividing by the largest weight prevents underflow. A head's gradient is a sum over a chunk's
    tokens, so it is also divided by about the root of their number, against overflow.
    """
    largest = mx.abs(weights).max()
    tokens = _chunks(primals)[0].stop if len(primals) > 1 else 1
    return mx.where(largest == 0, 1.0, largest) * (1 << tokens.bit_length() // 2)


def _token_losses(logits: mx.array, targets: mx.array, smoothing: float) -> mx.array:
    if mx.default_device() == mx.gpu and not smoothing:  # sums in float32 without a float32 copy
        return mx.fast.cross_entropy(logits, targets)

    @mx.custom_function
    def forward(logits: mx.array, targets: mx.array) -> tuple[mx.array, mx.array]:
        log_sums = mx.logsumexp(exact := logits.astype(mx.float32), axis=-1, keepdims=True)
        aimed = mx.take_along_axis(logits, targets, axis=-1).astype(mx.float32)
        if smoothing:
            aimed = (1 - smoothing) * aimed + smoothing * exact.mean(axis=-1, keepdims=True)
        return (log_sums - aimed).squeeze(-1), log_sums

    @forward.vjp
    def backward(primals: Any, cotangents: Any, outputs: Any) -> tuple[mx.array, mx.array]:
        """Elementwise, so that it fuses. MLX's VJP makes five float32 arrays of logits' size."""
        (logits, targets), (_, log_sums) = primals, outputs
        aims = mx.arange(logits.shape[-1]) == targets
        if smoothing:
            aims = (1 - smoothing) * aims + smoothing / logits.shape[-1]
        gradient = (mx.exp(logits - log_sums) - aims) * cotangents[0][:, None]
        return gradient.astype(logits.dtype), mx.zeros_like(targets)

    return forward(logits, targets[:, None])[0]  # type: ignore[index,no-any-return]


def _without_gradient(arrays: list[mx.array], message: str) -> list[mx.array]:
    """The same arrays, but a backward pass that needs to go through them raises an error."""

    @mx.custom_function
    def identity(*values: mx.array) -> list[mx.array]:
        return list(values)

    @identity.vjp
    def refuse(*_: Any) -> None:
        raise GradientError(message)

    return identity(*arrays)  # type: ignore[return-value]


def _is_tracing() -> bool:
    """Whether a transformation is running. Unlike `is_transforming`, this needs no compiler."""
    tracers = []

    def leak(array: mx.array) -> mx.array:
        tracers.append(mx.stop_gradient(array))
        return array

    mx.grad(leak)(mx.array(0.0))
    try:
        # MLX refuses to evaluate a tracer this way while any transformation is running.
        mx.async_eval(tracers)  # type: ignore[no-untyped-call]
    except ValueError:
        return True
    return False


def _check_arrays(hidden: Any, head: Any, targets: Any, weights: Any) -> None:
    if not (isinstance(head, Module) and (callable(head) or hasattr(head, "as_linear"))):
        raise TypeError(
            "head must be a layer, so that its parameters get gradients, but is "
            f"{_described(head)}. For tied weights, pass the embedding itself."
        )
    if not (_has_dtype(hidden, mx.floating) and hidden.ndim and hidden.size):
        raise ValueError(
            "hidden must be a floating-point array of shape (..., width) with at least one token, "
            f"but is {_described(hidden)}."
        )
    shape = hidden.shape[:-1]
    if not (_has_dtype(targets, mx.integer) and targets.shape == shape):
        raise ValueError(
            f"targets must be an integer array of shape {shape}, but is {_described(targets)}."
        )
    if weights is not None and not (isinstance(weights, mx.array) and weights.shape == shape):
        raise ValueError(
            f"weights must be an array of shape {shape}, but is {_described(weights)}."
        )


def _check_options(transform: Any, reduction: Any, ignore_index: Any, smoothing: Any) -> None:
    if transform is not None and not callable(transform):
        raise TypeError(f"transform must be a function of the logits, but is {transform!r}.")
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', but is {reduction!r}.")
    if not isinstance(ignore_index, Integral) or isinstance(ignore_index, bool):
        raise TypeError(f"ignore_index must be an integer, but is {ignore_index!r}.")
    if not (isinstance(smoothing, Real) and 0 <= float(smoothing) <= 1):
        raise ValueError(f"label_smoothing must be a number from 0 to 1, but is {smoothing!r}.")


def _has_dtype(value: Any, category: Any) -> bool:
    return isinstance(value, mx.array) and mx.issubdtype(value.dtype, category)


def _described(value: Any) -> str:
    if isinstance(value, mx.array):
        return f"an array of {str(value.dtype).rpartition('.')[2]} with shape {value.shape}"
    return f"a {type(value).__name__}"
