"""The loss on a split that is not trained on."""

import math
from typing import Any

from mlx_lm.tuner.trainer import evaluate

from mlx_optim.cli.lora.data import Examples
from mlx_optim.cli.lora.loss import Loss, checked_loss_for
from mlx_optim.cli.lora.ranks import Ranks
from mlx_optim.cli.lora.settings import Settings


def mean_loss(
    model: Any, examples: Examples, batches: int, settings: Settings, loss: Loss | None = None
) -> float:
    if loss is None:
        loss, notice = checked_loss_for(model, settings)
        if notice and not settings.train:  # or the training has said it
            Ranks().say(notice)
    sizes = (settings.batch_size, batches, settings.max_seq_length)
    threshold = (
        math.inf if settings.clear_cache_threshold is None else settings.clear_cache_threshold
    )
    return float(evaluate(model, examples, *sizes, loss, clear_cache_threshold=threshold))
