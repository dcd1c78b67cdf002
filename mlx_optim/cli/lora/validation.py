"""The loss on a split that is not trained on."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_optim.cli.lora.batches import batch_of, has_targets, shuffled_as_in_mlx_lm
from mlx_optim.cli.lora.examples import Examples
from mlx_optim.cli.lora.loss import Loss, checked_loss_for
from mlx_optim.cli.lora.ranks import Ranks
from mlx_optim.cli.lora.settings import Settings


def mean_loss(
    model: Any, examples: Examples, batches: int, settings: Settings, loss: Loss | None = None
) -> float:
    """Return the mean loss per target token over `batches` batches, or over all for -1."""
    ranks = Ranks()
    if loss is None:
        loss, notice = checked_loss_for(model, settings)
        if notice and not settings.train:  # training has already printed the notice
            ranks.say(notice)
    model.eval()
    total, count, threshold = mx.array(0.0), mx.array(0), settings.clear_cache_threshold
    for rows in _rows_of_each(examples, None if batches < 0 else batches, settings):
        own = rows[ranks.rank :: ranks.size]
        if not (has_targets(examples, own) or settings.shard_weights):  # others need our shards
            continue
        mean, tokens = loss(model, *batch_of(examples, own, settings, rows).arrays)
        total, count = total + mx.where(tokens > 0, mean * tokens, 0), count + tokens
        mx.eval(total, count)
        if threshold is not None and mx.get_cache_memory() > threshold:
            mx.clear_cache()
    return float(ranks.total(total)) / int(ranks.total(count))


def _rows_of_each(examples: Examples, most: int | None, settings: Settings) -> Iterable[list[int]]:
    size = settings.batch_size
    if settings.batches == "mlx_lm":
        batches = shuffled_as_in_mlx_lm(examples.order, size)
        return islice((rows for rows in batches if has_targets(examples, rows)), most)
    # The same rows each time, so that one validation can be compared with the next.
    shuffled = np.random.RandomState(settings.seed).permutation(len(examples)).tolist()
    rows = [row for row in shuffled if row not in examples.without_targets][: most and most * size]
    rows.sort(key=examples.length)
    return [rows[start : start + size] for start in range(0, len(rows), size)]
