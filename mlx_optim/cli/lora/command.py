"""Runs `mlx_optim lora`. As much as possible is validated before the model loads."""

import math
import os
import warnings
from collections.abc import Collection, Sequence
from dataclasses import asdict
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_optim.cli.lora import data, optimizers
from mlx_optim.cli.lora import model as models
from mlx_optim.cli.lora.examples import Examples
from mlx_optim.cli.lora.exchange import AccumulateOverRanks
from mlx_optim.cli.lora.folder import Folder
from mlx_optim.cli.lora.keys import KEYS
from mlx_optim.cli.lora.learning_rates import total_updates
from mlx_optim.cli.lora.loop import Training
from mlx_optim.cli.lora.memory.fitting import fitted
from mlx_optim.cli.lora.memory.limit import Limit, kept_within, limit_of, needs_small_buffers
from mlx_optim.cli.lora.memory.plan import Planner
from mlx_optim.cli.lora.parsing import flags_in, given_by
from mlx_optim.cli.lora.ranks import Ranks
from mlx_optim.cli.lora.resuming import Start, find_start, outdated_keys
from mlx_optim.cli.lora.settings import Settings, changed, complete
from mlx_optim.cli.lora.validation import mean_loss
from mlx_optim.distributed import shard_weights
from mlx_optim.errors import BuildError
from mlx_optim.training import Accumulate


def fine_tune(words: Sequence[str]) -> int:
    """Returns the exit status."""
    given, ranks = given_by(words), Ranks()
    if "resume_from" in given:
        given["resume"] = True
    with Folder(given.get("adapter_path", KEYS["adapter_path"].default)) as folder:
        earlier = _earlier_settings(given, folder, ranks)
        if earlier is not None and "config" in given:
            in_file = {name: given[name] for name in given.keys() - flags_in(words).keys()}
            for name in ranks.on_first(lambda: outdated_keys(in_file, earlier, folder)):
                del given[name]
        settings = complete(given, earlier)
        start = Start(**ranks.on_first(lambda: asdict(find_start(folder, settings, earlier))))
        _check(settings, ranks, is_resumed=start.file is not None)
        rows = data.read_local(settings)

        ranks.say(f"Loading {settings.model}")
        model, tokenizer = models.load(settings)
        examples = data.load_examples(settings, rows, tokenizer)
        limit, peak = limit_of(settings.memory_limit, settings.plan), 0
        if settings.train:
            fixed = given if earlier is None else None
            chosen, peak = ranks.on_first(
                lambda: _fit(settings, model, examples, ranks, limit, fixed)
            )
            settings = changed(settings, **chosen)
        if settings.plan:
            return 0
        if settings.shard_weights and ranks.size == 1:
            warnings.warn("--shard-weights does nothing in one process.", stacklevel=1)
            settings = changed(settings, shard_weights=False)
        with kept_within(limit, peak, needs_small_buffers(settings)):
            np.random.seed(settings.seed)
            if settings.train:
                return _train(settings, model, examples, folder, ranks, start)
            if settings.adapter_path:
                models.add_trained_adapters(model, settings.adapter_path)
            if settings.shard_weights:
                shard_weights(model)
            return _test(settings, model, examples, ranks)


def _earlier_settings(given: dict[str, Any], folder: Folder, ranks: Ranks) -> dict[str, Any] | None:
    """Return the settings of the run to resume. `--plan` takes no lock on the folder."""
    resume, overwrite = given.get("resume", False), given.get("overwrite", False)
    if not resume and (given.get("plan") or not given.get("train")):
        return None
    read = folder.saved_settings if given.get("plan") else folder.earlier_settings
    earlier = ranks.on_first(lambda: read(resume, overwrite))
    if resume and earlier is None and not given.get("train"):
        raise BuildError(f"There is no run in {folder.path}. To start one there, add --train.")
    return earlier


def _fit(
    settings: Settings,
    model: Any,
    examples: dict[str, Examples],
    ranks: Ranks,
    limit: Limit,
    fixed: Collection[str] | None,
) -> tuple[dict[str, Any], int]:
    """Return the settings chosen to fit the memory limit, and the predicted peak with them."""
    longest = {split: each.most_tokens() for split, each in examples.items()}
    chosen, plan = fitted(Planner(model, longest, ranks.size), settings, limit, fixed)
    return chosen, plan.peak


def _train(
    settings: Settings,
    model: Any,
    examples: dict[str, Examples],
    folder: Folder,
    ranks: Ranks,
    start: Start,
) -> int:
    scheduled_iters = max(settings.iters + start.schedule_offset(), 0)
    built = _prepare(changed(settings, iters=scheduled_iters), model, ranks)
    if settings.val_batches and "valid" not in examples:
        ranks.say("There is no validation set, so the run has no validation loss.")
    training = Training(settings, model, built, examples, folder, ranks, start)
    if (status := training.run()) or not settings.test:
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
    with warnings.catch_warnings(action="ignore"):  # the real build repeats these warnings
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
    needs_no_exchange = ranks.size == 1 or settings.shard_weights
    built = optimizers.build(
        settings, model, Accumulate if needs_no_exchange else AccumulateOverRanks
    )
    # A resumed run needs this file only for frozen weights, which the fingerprint verifies.
    if settings.resume_adapter_file is not None and os.path.isfile(settings.resume_adapter_file):
        models.start_from(model, settings.resume_adapter_file)
    if settings.shard_weights:
        shard_weights(model)
    mx.eval(model.parameters())  # read them now, since this run may overwrite their files
    return built


def _test(settings: Settings, model: Any, examples: dict[str, Examples], ranks: Ranks) -> int:
    loss = mean_loss(model, examples["test"], settings.test_batches, settings)
    ranks.say(f"Test loss {loss:.3f}, Test ppl {math.exp(min(loss, 700)):.3f}.")
    return 0
