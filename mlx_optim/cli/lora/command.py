"""`mlx_optim lora` from start to end. All that can be checked is, before the model loads."""

import math
import os
import warnings
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.utils import maybe_set_recommended_wired_limit

from mlx_optim.cli.lora import data, optimizers, report
from mlx_optim.cli.lora import model as models
from mlx_optim.cli.lora.folder import Folder
from mlx_optim.cli.lora.keys import KEYS
from mlx_optim.cli.lora.loop import Training, mean_loss
from mlx_optim.cli.lora.ranks import Ranks
from mlx_optim.cli.lora.rates import total_updates
from mlx_optim.cli.lora.settings import Settings, complete, given_by
from mlx_optim.errors import BuildError


def fine_tune(words: Sequence[str]) -> int:
    """Returns the exit status."""
    given, ranks = given_by(words), Ranks()
    with Folder(given.get("adapter_path", KEYS["adapter_path"].default)) as folder:
        resume, overwrite, earlier = given.get("resume", False), given.get("overwrite", False), None
        if resume or given.get("train"):
            earlier = ranks.on_first(lambda: folder.earlier_settings(resume, overwrite))
        if resume and earlier is None and not given.get("train"):
            raise BuildError(f"There is no run in {folder.path}. To start one there, add --train.")
        settings = complete(given, earlier)
        is_resumed = resume and ranks.on_first(folder.checkpoint.exists)
        _check(settings, ranks, is_resumed)
        rows = data.read_local(settings)

        ranks.say(f"Loading {settings.model}")
        model, tokenizer = models.load(settings)
        examples = data.load_examples(settings, rows, tokenizer)
        maybe_set_recommended_wired_limit()
        np.random.seed(settings.seed)
        if not settings.train:
            if settings.adapter_path:
                models.add_trained_adapters(model, settings.adapter_path)
            return _test(settings, model, examples, ranks)

        built = _prepare(settings, model, ranks)
        if settings.val_batches and "valid" not in examples:
            ranks.say("There is no validation set, so the run has no validation loss.")
        training = Training(settings, model, built, examples, folder, ranks)
        if is_resumed:
            training.resume()
        elif resume:
            ranks.say(f"{folder.path} has no checkpoint yet, so the run starts from the beginning.")
        if (status := training.run(is_resumed)) or not settings.test:
            return status
        with built.result(model):
            return _test(settings, model, examples, ranks)


def _check(settings: Settings, ranks: Ranks, is_resumed: bool) -> None:
    if settings.batch_size % ranks.size:
        raise BuildError(
            f"batch_size is {settings.batch_size}, which {ranks.size} ranks cannot share evenly."
        )
    if settings.test and settings.test_batches == 0:
        raise BuildError("test_batches is 0, so there is nothing to test. Use -1 for all of them.")
    if not settings.train:
        return
    start = settings.resume_adapter_file
    if start is not None and not is_resumed and not os.path.isfile(start):
        raise BuildError(f"resume_adapter_file is {start!r}, which is not a file.")
    with warnings.catch_warnings(action="ignore"):  # they come again, with the model
        optimizers.build(settings, {})
    updates = total_updates(settings)
    if settings.iters and not updates:
        warnings.warn("iters is below grad_accumulation_steps, so nothing is learnt.", stacklevel=1)
    elif settings.ema_decay and (stale := settings.ema_decay**updates) > 0.1:
        warnings.warn(
            f"After {updates} updates at ema_decay {settings.ema_decay}, {stale:.0%} of the "
            "average is still the untrained weights. A lower ema_decay forgets them sooner.",
            stacklevel=1,
        )


def _prepare(settings: Settings, model: Any, ranks: Ranks) -> optimizers.Built:
    models.adapt(model, settings)
    built = optimizers.build(settings, model)
    ranks.say("\n".join(report.plan(settings, model, built.optimizer)))
    # A resumed run needs this file only if it held frozen weights, which the fingerprint tells.
    if settings.resume_adapter_file is not None and os.path.isfile(settings.resume_adapter_file):
        models.start_from(model, settings.resume_adapter_file)
    mx.eval(model.parameters())
    return built


def _test(settings: Settings, model: Any, examples: dict[str, data.Examples], ranks: Ranks) -> int:
    loss = mean_loss(model, examples["test"], settings.test_batches, settings)
    ranks.say(f"Test loss {loss:.3f}, Test ppl {math.exp(min(loss, 700)):.3f}.")
    return 0
