"""Chooses a run's loss: in chunks where that is right and takes less memory, or else mlx-lm's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
from mlx_lm.tuner.trainer import default_loss

from mlx_optim.cli.lora.head import Split, same_random_state, split_of
from mlx_optim.cli.lora.settings import Settings
from mlx_optim.training.cross_entropy import chunk_count, chunked_cross_entropy, trainable

Loss = Callable[[Any, mx.array, mx.array], tuple[mx.array, mx.array]]
"""`loss(model, batch, lengths)` gives the mean loss, and the number of tokens that it is over."""


def loss_for(model: Any, settings: Settings) -> Loss:
    """The loss for this model, once its adapters are added. No weight is read."""
    return _chosen(model, settings, compare=False)[0]


def checked_loss_for(model: Any, settings: Settings) -> tuple[Loss, str | None]:
    """The same, if the real weights bear it out, and a line to show if it is not in chunks."""
    loss, reason = _chosen(model, settings, compare=True)
    return loss, reason and f"Using mlx-lm's loss, which holds all the logits: {reason}."


def _chosen(model: Any, settings: Settings, compare: bool) -> tuple[Loss, str | None]:
    if not settings.chunked_loss:
        return default_loss, None
    was_training = model.training
    try:
        split = split_of(model.train(settings.train))
        if split is None:
            return default_loss, "this model's head has dropout, or cannot be run by itself"
        rows = settings.batch_size // mx.distributed.init().size()
        if not _saves_memory(split, rows * (settings.max_seq_length - 1), settings.train):
            return default_loss, "at these sizes, chunks would not lower the peak"
        model.eval()
        if compare and not _agrees(split):
            return default_loss, "in chunks, this model's head gives other logits"
        return partial(_chunked_loss, split), None
    finally:
        model.train(was_training)


def _chunked_loss(
    split: Split, model: Any, batch: mx.array, lengths: mx.array
) -> tuple[mx.array, mx.array]:
    inputs, targets = batch[:, :-1], batch[:, 1:]
    if not _saves_memory(split, targets.size, model.training):
        return default_loss(model, batch, lengths)  # type: ignore[no-any-return]
    # As in mlx-lm, both ends count: the first target after the prompt, and the first padding.
    positions = mx.arange(1, batch.shape[1])
    mask = (lengths[:, :1] <= positions) & (positions <= lengths[:, 1:])
    return chunked_cross_entropy(split.hidden(inputs), split.head(), targets, mask), mask.sum()


def _saves_memory(split: Split, tokens: int, is_training: bool) -> bool:
    """Either loss holds about three arrays like its logits. Chunks add float32 gradient sums."""
    trained = split.trained if is_training else ()
    parameters = trainable(split.model) if trained else {}
    sums = 4 * sum(parameters[name].size for name in trained)
    logits, chunks = 3 * tokens * split.vocabulary, chunk_count(tokens, split.width, bool(trained))
    return 4 * logits / chunks + sums < split.dtype.size * logits


def _agrees(split: Split) -> bool:
    """Whether the head, given a few tokens in two chunks, gives the model's own logits."""
    tokens = mx.arange(1, 7).reshape(2, 3) * (split.vocabulary // 8)
    with same_random_state():
        expected = split.model(tokens).flatten(0, 1).astype(mx.float32)
        chunks = mx.split(split.hidden(tokens).flatten(0, 1), [2])
        actual = mx.concatenate([split.head()(chunk) for chunk in chunks])
    # A product of another shape may round differently, and in TF32 on a GPU.
    precision = max(mx.finfo(split.dtype).eps, mx.finfo(mx.float16).eps)
    largest = float(mx.where(mx.isfinite(expected), mx.abs(expected), 0).max())
    return bool(mx.allclose(actual, expected, 0, 4 * precision * largest, equal_nan=True))
