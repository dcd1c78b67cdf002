"""Chooses a run's loss: chunked where that is correct and saves memory, else unchunked."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
from mlx.nn.losses import cross_entropy

from mlx_optim.cli.lora.head import Head, Split, split_of
from mlx_optim.cli.lora.layers import agree, verify_mlps
from mlx_optim.cli.lora.settings import Settings
from mlx_optim.distributed.weights import whole_weights
from mlx_optim.quirks.random import same_random_state
from mlx_optim.training.cross_entropy import chunk_count, chunked_cross_entropy
from mlx_optim.training.recompute import trainable

Loss = Callable[[Any, mx.array, mx.array], tuple[mx.array, mx.array]]
"""`loss(model, batch, spans)` gives the mean loss, and the number of target tokens.

A row of `spans` has the first and the last position of each run of targets.
"""


def checked_loss_for(model: Any, settings: Settings) -> tuple[Loss, str | None]:
    """The loss and any notice. It is verified on the real weights, as are the MLPs."""
    of_mlps, (loss, reason) = verify_mlps(model), loss_for(model, settings, compare=True)
    of_loss = reason and f"Using the plain loss, which holds all the logits: {reason}."
    return loss, "\n".join(filter(None, [of_mlps, of_loss])) or None


def loss_for(model: Any, settings: Settings, compare: bool = False) -> tuple[Loss, str | None]:
    """The loss for an adapted model, and why it is whole, if so. Only `compare` reads weights."""
    if not settings.chunked_loss:
        return _whole_loss, None
    was_training = model.training
    try:
        split = split_of(model.train(settings.train))
        if split is None:
            return _whole_loss, "this model's head has dropout, or cannot be run by itself"
        rows = settings.batch_size // mx.distributed.init().size()
        if not _saves_memory(split, rows * (settings.max_seq_length - 1), settings.train):
            return _whole_loss, "at these sizes, chunks would not lower the peak"
        model.eval()
        if compare and not _matches_model_logits(split):
            return _whole_loss, "in chunks, this model's head gives other logits"
        return partial(_loss, split), None
    finally:
        model.train(was_training)


def _loss(split: Split | None, model: Any, batch: mx.array, spans: mx.array) -> Any:
    inputs, targets, positions = batch[:, :-1], batch[:, 1:], mx.arange(1, batch.shape[1])
    mask = ((spans[:, 0::2, None] <= positions) & (positions <= spans[:, 1::2, None])).any(axis=1)
    if split and _saves_memory(split, targets.size, model.training):
        with whole_weights(split.sharded, split.hidden(inputs)) as (hidden,):
            total = chunked_cross_entropy(hidden, Head(split), targets, mask, reduction="sum")
    else:
        total = (cross_entropy(model(inputs), targets) * mask).astype(mx.float32).sum()
    count = mask.sum()
    return total / mx.maximum(count, 1), count


_whole_loss: Loss = partial(_loss, None)


def _saves_memory(split: Split, tokens: int, is_training: bool) -> bool:
    """Either loss holds about three arrays the size of its logits. Chunks add float32 sums."""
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
        expected = split.model(tokens).flatten(0, 1)
        chunks = mx.split(split.hidden(tokens).flatten(0, 1), [2])
        actual = mx.concatenate([Head(split)(chunk) for chunk in chunks])
    return agree(actual, expected)
