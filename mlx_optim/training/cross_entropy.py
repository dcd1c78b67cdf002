"""A language model's cross-entropy, computed for a chunk of the tokens at a time."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx.utils import tree_flatten

from mlx_optim.errors import GradientError
from mlx_optim.tree.model import index_model
from mlx_optim.tree.paths import dotted, pick

__all__ = ["chunked_cross_entropy"]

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
    reduction: Literal["mean", "sum"] = "mean",
) -> mx.array:
    """The cross-entropy of `head(hidden)` in float32, without ever holding all the logits.

    Gradients reach `hidden`, `weights` and the head's trainable parameters. Asking for any other
    through this loss, or for a second derivative, raises a `GradientError`.

    Args:
        hidden: The last hidden states, with the shape `(..., width)`.
        head: The module that turns them into logits. An embedding is applied with `as_linear`.
        targets: A class index for each token. One that is out of range, such as -100, needs a
            weight of 0, or the loss is NaN.
        weights: A mask or a weight for each token.
        transform: Applied to the logits of each chunk, to scale or soft-cap them.
        reduction: "sum" gives the weighted sum, and "mean" divides that by the sum of the weights.
    """
    _check(hidden, head, targets, weights, transform, reduction)
    with getattr(head, WHOLE_WEIGHTS, lambda x: nullcontext([x]))(hidden) as (hidden,):
        return _chunked(hidden, head, targets, weights, transform, reduction)


def _chunked(
    hidden: mx.array,
    head: Module,
    targets: mx.array,
    weights: mx.array | None,
    transform: Callable[[mx.array], mx.array] | None,
    reduction: str,
) -> mx.array:
    hidden, targets = hidden.reshape(-1, hidden.shape[-1]), targets.reshape(-1)
    weights = mx.ones(targets.shape) if weights is None else weights.reshape(-1).astype(mx.float32)
    trained = trainable(head)
    logits_of = _Logits(head, list(trained), transform)

    # One token's logits give the vocabulary size, and detect other arrays that need a gradient.
    sample = logits_of(*map(mx.stop_gradient, (hidden[:1], *trained.values())))
    (sample,) = _without_gradient(
        [sample],
        "chunked_cross_entropy cannot differentiate an array that the logits use, since it is not "
        "a trainable parameter of the head. Make it one, or apply mx.stop_gradient to it.",
    )
    classes = mx.clip(targets.astype(mx.int32), 0, sample.shape[-1] - 1)
    factors = weights * mx.where((classes == targets) | (weights == 0), 1.0, math.nan)

    summed = _weighted_sum(logits_of, expects_gradients=head.training and _is_tracing())
    total: mx.array = summed(hidden, classes, factors, sample, *trained.values())[0]
    return total / weights.sum() if reduction == "mean" else total


def chunk_count(tokens: int, width: int, is_head_trained: bool) -> int:
    """The number of chunks. Tiny ones are slow: each reads the head, and adds to its gradient."""
    fewest_tokens = math.ceil(width / (4 if is_head_trained else 16))
    return max(1, min(_MAX_CHUNKS, tokens // fewest_tokens))


def trainable(module: Any) -> dict[str, mx.array]:
    return dict(tree_flatten(module.trainable_parameters()))


@contextmanager
def using_parameters(module: Any, parameters: dict[str, mx.array]) -> Iterator[None]:
    """Temporarily replace the module's trainable parameters of these names with these arrays."""
    if not parameters:
        yield
        return
    index = index_model(module)
    by_name = {dotted(path): position for path, position in index.routes().items()}
    positions = [by_name[name] for name in parameters]
    index.write(positions, list(parameters.values()))
    try:
        yield
    finally:
        index.write(positions, pick(index.arrays, positions))


@dataclass(frozen=True)
class _Logits:
    """The head as a pure function of a chunk's hidden states and of its trainable parameters."""

    head: Module
    names: list[str]
    transform: Callable[[mx.array], mx.array] | None

    def __call__(self, hidden: mx.array, *parameters: mx.array) -> mx.array:
        apply: Any = getattr(self.head, "as_linear", self.head)
        with using_parameters(self.head, dict(zip(self.names, parameters))):
            logits = apply(hidden)
            logits = logits if self.transform is None else self.transform(logits)
        if not isinstance(logits, mx.array) or logits.shape[:-1] != hidden.shape[:-1]:
            raise ValueError(
                "The head and the transform must give a row of logits for each token, but for "
                f"hidden states of shape {hidden.shape} they gave {_described(logits)}."
            )
        return logits


def _weighted_sum(logits_of: _Logits, expects_gradients: bool) -> Callable[..., Any]:
    """A function whose first output is the sum, and whose backward pass needs no saved logits.

    If gradients are expected, they are computed with the loss, to avoid making the logits twice.
    """

    @mx.custom_function
    def forward(*primals: mx.array) -> list[mx.array]:
        hidden, targets, weights, _, *parameters = primals
        if expects_gradients:
            losses, saved = _with_gradients(logits_of, hidden, targets, weights, parameters)
        else:
            losses, saved = _losses(logits_of, hidden, targets, parameters), []
        return [mx.where(weights == 0, 0.0, losses * weights).sum(), losses, *saved]

    @forward.vjp
    def backward(primals: Any, cotangents: Any, outputs: Any) -> list[mx.array]:
        hidden, targets, weights, sample, *parameters = primals
        _, losses, *saved = outputs
        if not expects_gradients:
            (after_loss,) = mx.depends([hidden], [losses])
            _, saved = _with_gradients(logits_of, after_loss, targets, weights, parameters)
        losses, *saved = _without_gradient(
            [losses, *saved], "chunked_cross_entropy has no second derivative."
        )
        scale = cotangents[0] * _divisor(weights, hidden, parameters)
        for_hidden, *for_parameters = (
            (scale * gradient).astype(primal.dtype)
            for gradient, primal in zip(saved, (hidden, *parameters))
        )
        # Cast the parameters' gradients first, so that their float32 sums are freed early.
        (for_hidden,) = _after([for_hidden], for_parameters)
        unused = mx.zeros_like(targets), mx.zeros_like(sample)
        return [for_hidden, unused[0], cotangents[0] * losses, unused[1], *for_parameters]

    return forward


def _losses(
    logits_of: _Logits, hidden: mx.array, targets: mx.array, parameters: list[mx.array]
) -> mx.array:
    losses: list[mx.array] = []
    for chunk in _chunks(hidden, is_head_trained=False):
        (states,) = _after([hidden[chunk]], losses[-1:])
        losses.append(_token_losses(logits_of(states, *parameters), targets[chunk]))
    return mx.concatenate(losses)


def _with_gradients(
    logits_of: _Logits,
    hidden: mx.array,
    targets: mx.array,
    weights: mx.array,
    parameters: list[mx.array],
) -> tuple[mx.array, list[mx.array]]:
    """Each token's loss, and the gradients for `hidden` and the parameters, over `_divisor`."""
    weights = weights / _divisor(weights, hidden, parameters)
    losses, for_hidden = [], []
    sums: list[mx.array] = []
    previous: list[mx.array] = []
    for chunk in _chunks(hidden, is_head_trained=bool(parameters)):

        def losses_of(*primals: mx.array, chunk: slice = chunk) -> mx.array:
            return _token_losses(logits_of(*primals), targets[chunk])

        primals = _after([hidden[chunk], *parameters], previous)
        (loss,), (for_states, *gradients) = mx.vjp(losses_of, primals, [weights[chunk]])
        gradients = [gradient.astype(mx.float32) for gradient in gradients]
        sums = [total + gradient for total, gradient in zip(sums, gradients)] or gradients
        losses.append(loss)
        for_hidden.append(for_states)
        previous = [loss, for_states, *sums]
    return mx.concatenate(losses), [mx.concatenate(for_hidden), *sums]


def _token_losses(logits: mx.array, targets: mx.array) -> mx.array:
    if mx.default_device() == mx.gpu:  # this kernel sums in float32 without a float32 copy
        return mx.fast.cross_entropy(logits, targets)

    @mx.custom_function
    def forward(logits: mx.array, targets: mx.array) -> tuple[mx.array, mx.array]:
        log_sums = mx.logsumexp(logits.astype(mx.float32), axis=-1, keepdims=True)
        return (log_sums - mx.take_along_axis(logits, targets, axis=-1)).squeeze(-1), log_sums

    @forward.vjp
    def backward(primals: Any, cotangents: Any, outputs: Any) -> tuple[mx.array, mx.array]:
        """Elementwise, so that it fuses. MLX's VJP makes five float32 arrays of logits' size."""
        (logits, targets), (_, log_sums) = primals, outputs
        is_target = mx.arange(logits.shape[-1]) == targets
        gradient = (mx.exp(logits - log_sums) - is_target) * cotangents[0][:, None]
        return gradient.astype(logits.dtype), mx.zeros_like(targets)

    return forward(logits, targets[:, None])[0]  # type: ignore[index,no-any-return]


def _chunks(hidden: mx.array, is_head_trained: bool) -> list[slice]:
    tokens, width = hidden.shape
    count = chunk_count(tokens, width, is_head_trained)
    edges = (tokens * index // count for index in range(count + 1))
    return [slice(start, stop) for start, stop in pairwise(edges)]


def _after(arrays: list[mx.array], previous: list[mx.array]) -> list[mx.array]:
    """Make `arrays` depend on `previous`, so that MLX evaluates one chunk at a time."""
    return list(mx.depends(arrays, previous)) if previous else arrays


def _divisor(weights: mx.array, hidden: mx.array, parameters: list[mx.array]) -> mx.array:
    """Keeps float16 gradients in range. A loss scale cannot, as it is only applied afterwards.

    Dividing by the largest weight prevents underflow. A head's gradient is a sum over a chunk's
    tokens, so it is also divided by about the root of their number, against overflow.
    """
    largest = mx.abs(weights).max()
    tokens = _chunks(hidden, is_head_trained=True)[0].stop if parameters else 1
    return mx.where(largest == 0, 1.0, largest) * (1 << tokens.bit_length() // 2)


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


def _check(
    hidden: Any, head: Any, targets: Any, weights: Any, transform: Any, reduction: Any
) -> None:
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
    if transform is not None and not callable(transform):
        raise TypeError(f"transform must be a function of the logits, but is {transform!r}.")
    if reduction not in ("mean", "sum"):
        raise ValueError(f"reduction must be 'mean' or 'sum', but is {reduction!r}.")


def _has_dtype(value: Any, category: Any) -> bool:
    return isinstance(value, mx.array) and mx.issubdtype(value.dtype, category)


def _described(value: Any) -> str:
    if isinstance(value, mx.array):
        return f"an array of {str(value.dtype).rpartition('.')[2]} with shape {value.shape}"
    return f"a {type(value).__name__}"
