"""Chooses a run's loss: chunked where that is correct and saves memory, else unchunked."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
from mlx.nn.losses import cross_entropy
from mlx_lm.tuner.trainer import default_loss

from mlx_optim.cli.lora.examples import is_as_in_mlx_lm
from mlx_optim.cli.lora.head import Split, same_random_state, split_of
from mlx_optim.cli.lora.settings import Settings
from mlx_optim.distributed.weights import whole_weights
from mlx_optim.training.cross_entropy import chunk_count, chunked_cross_entropy, trainable

Loss = Callable[[Any, mx.array, mx.array], tuple[mx.array, mx.array]]
"""`loss(model, batch, spans)` gives the mean loss, and the number of target tokens.

A row of `spans` has the first and the last position of each run of targets.
"""


def loss_for(model: Any, settings: Settings) -> Loss:
    """The loss for this model, once its adapters are added. No weight is read."""
    return _chosen(model, settings, compare=False)[0]


def checked_loss_for(model: Any, settings: Settings) -> tuple[Loss, str | None]:
    """Like `loss_for`, but verified on the real weights. Also returns any notice to print."""
    loss, reason = _chosen(model, settings, compare=True)
    return loss, reason and f"Using the plain loss, which holds all the logits: {reason}."


def _chosen(model: Any, settings: Settings, compare: bool) -> tuple[Loss, str | None]:
    whole: Loss = default_loss if is_as_in_mlx_lm(settings) else _whole_loss
    if not settings.chunked_loss:
        return whole, None
    was_training = model.training
    try:
        split = split_of(model.train(settings.train))
        if split is None:
            return whole, "this model's head has dropout, or cannot be run by itself"
        rows = settings.batch_size // mx.distributed.init().size()
        if not _saves_memory(split, rows * (settings.max_seq_length - 1), settings.train):
            return whole, "at these sizes, chunks would not lower the peak"
        model.eval()
        if compare and not _matches_model_logits(split):
            return whole, "in chunks, this model's head gives other logits"
        return partial(_chunked_loss, split, whole), None
    finally:
        model.train(was_training)


def _chunked_loss(
    split: Split, whole: Loss, model: Any, batch: mx.array, spans: mx.array
) -> tuple[mx.array, mx.array]:
    inputs, targets = batch[:, :-1], batch[:, 1:]
    if not _saves_memory(split, targets.size, model.training):
        return whole(model, batch, spans)
    mask = _mask(batch, spans)
    with whole_weights(split.sharded, split.hidden(inputs)) as (hidden,):
        total = chunked_cross_entropy(hidden, split.head(), targets, mask, reduction="sum")
    return _mean(total, mask)


def _whole_loss(model: Any, batch: mx.array, spans: mx.array) -> tuple[mx.array, mx.array]:
    """The unchunked loss. mlx-lm's takes only one span per row, and is NaN without targets."""
    mask = _mask(batch, spans)
    losses = cross_entropy(model(batch[:, :-1]), batch[:, 1:]) * mask
    return _mean(losses.astype(mx.float32).sum(), mask)


def _mask(batch: mx.array, spans: mx.array) -> mx.array:
    positions = mx.arange(1, batch.shape[1])
    return ((spans[:, 0::2, None] <= positions) & (positions <= spans[:, 1::2, None])).any(axis=1)


def _mean(total: mx.array, mask: mx.array) -> tuple[mx.array, mx.array]:
    count = mask.sum()
    return total / mx.maximum(count, 1), count


def _saves_memory(split: Split, tokens: int, is_training: bool) -> bool:
    """Whether chunking lowers the peak.

    Either loss holds about three arrays the size of its logits. Chunking adds float32 gradient
    sums.
    """
    trained = split.trained if is_training else ()
    with whole_weights(split.sharded):
        parameters = trainable(split.model) if trained else {}
    sums = 4 * sum(parameters[name].size for name in trained)
    logits, chunks = 3 * tokens * split.vocabulary, chunk_count(tokens, split.width, bool(trained))
    return 4 * logits / chunks + sums < split.dtype.size * logits


def _matches_model_logits(split: Split) -> bool:
    """Whether the head, given a few tokens in two chunks, gives the model's own logits."""
    tokens = mx.arange(1, 7).reshape(2, 3) * (split.vocabulary // 8)
    with same_random_state():
        expected = split.model(tokens).flatten(0, 1).astype(mx.float32)
        chunks = mx.split(split.hidden(tokens).flatten(0, 1), [2])
        actual = mx.concatenate([split.head()(chunk) for chunk in chunks])
    # A matmul of another shape may round differently, and a GPU may use TF32.
    precision = max(mx.finfo(split.dtype).eps, mx.finfo(mx.float16).eps)
    largest = float(mx.where(mx.isfinite(expected), mx.abs(expected), 0).max())
    return bool(mx.allclose(actual, expected, 0, 4 * precision * largest, equal_nan=True))
