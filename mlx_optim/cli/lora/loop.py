"""The training loop. It validates, reports and saves at the iterations where mlx-lm's does."""

import json
import math
import signal
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_optim import checkpoint
from mlx_optim.cli.lora import merged, ratios, rescue, signals
from mlx_optim.cli.lora import model as models
from mlx_optim.cli.lora.batches import Batch, Batches
from mlx_optim.cli.lora.examples import Examples
from mlx_optim.cli.lora.exchange import AccumulateOverRanks, with_whole_weights
from mlx_optim.cli.lora.folder import CHANGED, Folder
from mlx_optim.cli.lora.health import Health, largest_values
from mlx_optim.cli.lora.loss import checked_loss_for
from mlx_optim.cli.lora.optimizers import Built
from mlx_optim.cli.lora.ranks import Ranks
from mlx_optim.cli.lora.report import Report
from mlx_optim.cli.lora.resuming import Start, load_with_own_options
from mlx_optim.cli.lora.settings import Settings, training_settings
from mlx_optim.cli.lora.step import Stepper
from mlx_optim.cli.lora.tally import Tally
from mlx_optim.cli.lora.validation import mean_loss
from mlx_optim.errors import CheckpointError

_STOPPING = (signal.SIGINT, signal.SIGTERM)


class Training:
    def __init__(
        self,
        settings: Settings,
        model: Any,
        built: Built,
        examples: dict[str, Examples],
        folder: Folder,
        ranks: Ranks,
        start: Start,
    ) -> None:
        self._settings, self._model, self._built = settings, model, built
        self._optimizer, self._folder, self._ranks = built.optimizer, folder, ranks
        self._valid = examples.get("valid")
        self._batches, self._tally = Batches(examples["train"], settings, ranks), Tally()
        self._helpers: dict[str, Any] = {"progress": self._tally, "batches": self._batches}
        self._sources = {"model": models.fingerprint(model), "data": examples["train"].fingerprint}
        self._start, self._health = start, Health(**start.extra.get("health", {}))
        self._first_values = largest_values(models.trainable(model))
        self._ratios: dict[str, float] = dict(start.extra.get("update_ratios", {}))
        """The update/weight ratios of the last update before the next validation."""
        self._report: Report | None = None
        loss, notice = checked_loss_for(model, settings)
        if notice:
            ranks.say(notice)
        self._loss = loss
        self._step = Stepper(settings, model, built.optimizer, loss, ranks, self._tally)

    def run(self) -> int:
        """Returns the exit status."""
        self._restore()
        with signals.deferred() as received:
            self._ranks.on_first(self._begin)
            try:
                if self._start.file is not None:  # a killed run may not have saved its adapters
                    self._save_adapters()
                return self._iterate(received)
            finally:
                if self._report:
                    self._report.close()

    def _restore(self) -> None:
        start = self._start
        for name, fingerprint in self._sources.items():
            if start.extra.get(name, fingerprint) != fingerprint:
                raise CheckpointError(
                    f"The {name} is not the one that the run was trained with, so it cannot "
                    "resume. To start a new run from its weights, use --resume-adapter-file."
                )
        if start.file is not None:
            with self._ranks.copy_of(Path(start.file)) as file:
                unchanged = None if start.changes else self._optimizer
                helpers = self._helpers | {"batches": start.loader_of(self._batches)}
                checkpoint.load(file, self._model, unchanged, helpers=helpers)
                if start.changes:
                    load_with_own_options(file, self._model, self._optimizer)
            self._check_weights()
            self._ranks.say(f"Resuming after iteration {start.iteration}.")
        elif self._settings.resume_from == 0:
            self._ranks.say("Starting again from the beginning.")
        elif self._settings.resume:
            path = self._folder.path
            self._ranks.say(f"{path} has no checkpoint yet, so the run starts from the beginning.")
        self._tally.records += bool(start.changes)

    def _begin(self) -> None:
        start, folder = self._start, self._folder
        self._report = report = Report(self._settings, folder, start.iteration)
        changes = [{"iteration": start.iteration, CHANGED: start.changes}] if start.changes else []
        count = self._tally.records - len(changes)  # the run will repeat the later iterations
        file = None if start.file is None else Path(start.file)
        is_going_back = self._settings.resume_from is not None
        if is_going_back and (aside := folder.go_back(file, start.iteration, count)):
            report.say(f"The run as it was, with all its later files, is now in {aside}.")
        resumed_at = None if file is None else start.iteration
        folder.begin(vars(self._settings), resumed_at, folder.records()[:count] + changes)
        for name, change in start.changes.items():
            before, now = (json.dumps(change[end]) for end in ("from", "to"))
            report.say(f"Changed {name} from {before} to {now}.")
        if (size := start.changes.get("batch_size")) and self._settings.iters > start.iteration:
            left = (self._settings.iters - start.iteration) * size["from"] / size["to"]
            report.say(
                "iters counts batches. For as many examples as with the old batch size, use "
                f"--iters {start.iteration + math.ceil(left)}."
            )

    def _iterate(self, received: list[int]) -> int:
        settings, tally = self._settings, self._tally
        status, failure, has_warned = 0, None, False
        # If the run will overwrite its starting weights, save a checkpoint to go back to.
        replaces_start = self._start.file is None and self._ranks.on_first(
            lambda: self._folder.holds(settings.resume_adapter_file)
        )
        if settings.iters == 0 or replaces_start:
            self._save(is_stopped=False)
        while tally.iteration < settings.iters and not status:
            batch = self._batches.take()
            self._validate_if_due()
            loss, metrics = self._train_on(batch), self._step.metrics()
            status = self._status_of(received)
            if self._report:
                self._report.advance({"train_loss": loss} | metrics)
            is_last = tally.iteration == settings.iters
            if is_last or tally.iteration % settings.steps_per_report == 0:
                self._record(tally.summary(self._health.recent_losses[-1:]) | metrics)
                tally.unreported.clear()
            if failure := tally.too_many_skips(settings.max_skipped_steps):
                status = 1
            if is_last or status or tally.iteration % settings.save_every == 0:
                self._save(is_stopped=failure is not None)
                if not (is_last or status or has_warned):
                    has_warned = self._warn_of_trouble()
        if self._report:
            self._conclude(self._report, status, failure)
        return status or int(self._health.blow_up is not None)

    def _train_on(self, batch: Batch) -> float:
        """Returns the loss."""
        following = self._tally.iteration + 1
        until_next_update = range(following, following + self._settings.grad_accumulation_steps)
        is_measured = any(map(self._is_validated_after, until_next_update))
        before = ratios.sample(self._model) if is_measured else None
        updates, tokens = int(self._optimizer.step), self._tally.trained_tokens
        loss = self._step(batch)
        if before is not None and int(self._optimizer.step) > updates:
            self._ratios = ratios.largest_ratios(before, ratios.sample(self._model))
        if self._tally.trained_tokens > tokens:  # a short update may have empty micro-batches
            self._health.add_loss(following, loss)
        if self._report and self._step.skip_notice:
            self._report.say(f"Iteration {following}: {self._step.skip_notice}")
        return loss

    def _status_of(self, received: list[int]) -> int:
        """Return the exit status for a signal that any rank has received, or 0."""
        if isinstance(self._optimizer, AccumulateOverRanks) and self._optimizer.is_within_batch:
            return 0  # a save would average the ranks' sums early, and so round them differently
        seen: Any = self._ranks.total(mx.array([int(x in received) for x in _STOPPING])).tolist()
        return next((128 + number for number, count in zip(_STOPPING, seen) if count), 0)

    def _is_regular_validation(self, done: int) -> bool:
        return bool(done == 0 or (done + 1) % self._settings.steps_per_eval == 0)

    def _is_validated_after(self, done: int) -> bool:
        is_due = self._is_regular_validation(done) or done + 1 == self._settings.iters
        return self._valid is not None and is_due

    def _validate_if_due(self) -> None:
        settings, done = self._settings, self._tally.iteration
        if self._valid is None or not self._is_validated_after(done):
            return
        is_regular = self._is_regular_validation(done)
        if self._report:
            self._report.validating()
        started = time.perf_counter()
        # The final validation must not advance the generator, so that a run extended with more
        # iterations matches one that had them from the start.
        with self._batches.using_generator(advance=is_regular), self._built.result(self._model):
            loss = mean_loss(self._model, self._valid, settings.val_batches, settings, self._loss)
        self._health.add_validation(done, loss)
        seconds = time.perf_counter() - started
        self._record({"iteration": done, "val_loss": loss, "val_time": seconds} | self._ratios)
        self._ratios = {}

    def _record(self, record: dict[str, Any]) -> None:
        self._tally.records += 1
        if self._report:
            self._report.record(record)

    def _check_weights(self) -> None:
        now = largest_values(models.trainable(self._model))
        self._health.add_weights(self._tally.iteration, now, self._first_values)

    def _save(self, is_stopped: bool) -> None:
        """Save a checkpoint and the adapters. A run that looks bad keeps its last good one too."""
        self._check_weights()
        tally, health = self._tally, self._health
        is_skipping = is_stopped or tally.skipped_in_a_row or tally.tensors_skipped_in_a_row
        looks_bad = is_skipping or health.trouble(tally.iteration)
        self._write(health.last_good_iteration() if looks_bad else None)
        self._save_adapters()

    def _write(self, good: int | None) -> None:
        extra = self._sources | {
            "settings": training_settings(self._settings),
            "schedule_offset": self._start.schedule_offset(),
            "health": asdict(self._health),
            "update_ratios": list(self._ratios.items()),
        }
        ranks, count = self._ranks, self._settings.keep_checkpoints
        if isinstance(self._optimizer, AccumulateOverRanks):
            self._optimizer.share_sums()
        with ExitStack() as stack:
            place = self._folder.new_checkpoint(self._tally.iteration, count, good)
            file = ranks.on_first(lambda: str(stack.enter_context(place)))
            run = (file, self._model, self._optimizer, extra)
            save = partial(checkpoint.save, *run, helpers=self._helpers, trainable_only=True)
            save() if self._settings.shard_weights else ranks.on_first(save)
            ranks.on_first(stack.close)

    def _save_adapters(self) -> None:
        done = self._tally.iteration
        number = done if done and done % self._settings.save_every == 0 else None

        def write(weights: Mapping[str, mx.array]) -> None:
            self._folder.save_adapters(weights, number)
            if merged.is_needed(self._settings):
                merged.save(self._model, self._folder.path)

        with self._built.result(self._model):
            with_whole_weights(self._model, self._ranks, write)

    def _warn_of_trouble(self) -> bool:
        """Warn if the run looks diverged, and return whether it does."""
        if (trouble := self._health.trouble(self._tally.iteration)) and self._report:
            self._report.warn(
                f"Warning: {trouble} Ctrl-C saves the run, and prints the command that goes back."
            )
        return trouble is not None

    def _recovery_advice(self) -> str:
        folder, start = self._folder, self._settings.resume_adapter_file
        iteration = folder.last_checkpoint_until(self._health.last_good_iteration())
        if iteration is None and start and (folder.holds(start) or not Path(start).is_file()):
            return "No checkpoint is from before that. Start a new run at a lower learning rate."
        where = f"iteration {iteration}" if iteration else "the beginning"
        launch = ", under mlx.launch as before" * (self._ranks.size > 1)
        highest = min(folder.former_values("learning_rate", iteration or 0), default=math.inf)
        return (
            f"To go back to {where} and continue at a lower learning rate{launch}:\n"
            f"  {rescue.command_for(self._settings, iteration or 0, highest)}"
        )

    def _conclude(self, report: Report, status: int, failure: str | None) -> None:
        done, folder = self._tally.iteration, self._folder
        if failure:
            report.warn(
                f"mlx_optim: Stopped at iteration {done}, after {failure}, and the run is saved "
                f"in {folder.path}. If the examples named above are sound, it has diverged."
            )
        elif status:
            report.say(f"Saved iteration {done} in {folder.path}. Add --resume to go on.")
        else:
            what = "weights" if self._built.averaging is None else "averaged weights"
            report.say(f"The {what} after iteration {done} are in {folder.adapters}.")
            if merged.is_needed(self._settings):
                report.say(f"In mlx-lm, use --adapter-path {folder.path / merged.FOLDER}.")
        if trouble := self._health.trouble(done):
            report.warn(f"mlx_optim: {trouble}")
        if trouble or failure:
            report.warn(self._recovery_advice())
