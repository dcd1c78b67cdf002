"""The training loop. It validates, reports and saves at the iterations where mlx-lm's does."""

import signal
import sys
import time
from typing import Any

import mlx.core as mx

from mlx_optim import checkpoint
from mlx_optim.cli.lora import merged, signals
from mlx_optim.cli.lora import model as models
from mlx_optim.cli.lora.batches import Batches
from mlx_optim.cli.lora.examples import Examples
from mlx_optim.cli.lora.folder import Folder
from mlx_optim.cli.lora.loss import checked_loss_for
from mlx_optim.cli.lora.optimizers import Built
from mlx_optim.cli.lora.ranks import Ranks
from mlx_optim.cli.lora.report import Report
from mlx_optim.cli.lora.settings import Settings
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
    ) -> None:
        self._settings, self._model, self._built = settings, model, built
        self._optimizer, self._folder, self._ranks = built.optimizer, folder, ranks
        self._valid = examples.get("valid")
        self._batches, self._tally = Batches(examples["train"], settings, ranks), Tally()
        self._helpers: dict[str, Any] = {"progress": self._tally, "batches": self._batches}
        self._sources = {"model": models.fingerprint(model), "data": examples["train"].fingerprint}
        self._report: Report | None = None
        loss, notice = checked_loss_for(model, settings)
        if notice:
            ranks.say(notice)
        self._loss = loss
        self._step = Stepper(settings, model, built.optimizer, loss, ranks, self._tally)

    def resume(self) -> None:
        with self._ranks.copy_of(self._folder.checkpoint) as file:
            saved = checkpoint.load(file, random_state=False)
            for name, fingerprint in self._sources.items():
                if not isinstance(saved, dict) or saved.get(name) != fingerprint:
                    raise CheckpointError(
                        f"The {name} is not the one that the run was trained with, so it cannot "
                        "resume. To start a new run from its weights, use --resume-adapter-file."
                    )
            checkpoint.load(file, self._model, self._optimizer, helpers=self._helpers)
        self._ranks.say(f"Resuming after iteration {self._tally.iteration}.")

    def run(self, is_resumed: bool) -> int:
        """Returns the exit status."""
        with signals.deferred() as received:
            self._ranks.on_first(lambda: self._begin(is_resumed))
            try:
                return self._iterate(received)
            finally:
                if self._report:
                    self._report.close()

    def _begin(self, is_resumed: bool) -> None:
        self._report = Report(self._settings, self._folder, self._tally.iteration)
        self._folder.begin(vars(self._settings), is_resumed)
        self._folder.keep_records(self._tally.records)
        if is_resumed:  # a kill may have come between the checkpoint and the adapters
            self._save_adapters()
        else:
            merged.remove(self._folder.path)

    def _iterate(self, received: list[int]) -> int:
        settings, tally = self._settings, self._tally
        status, failure = 0, None
        if settings.iters == 0:
            self._ranks.on_first(self._save)
        while tally.iteration < settings.iters and not status:
            batch = self._batches.take()
            self._validate_if_due()
            loss, metrics = self._step(batch), self._step.metrics()
            status = self._status_of(received)
            if self._report:
                self._report.advance({"train_loss": loss} | metrics)
            is_last = tally.iteration == settings.iters
            if is_last or tally.iteration % settings.steps_per_report == 0:
                self._record(tally.summary() | metrics)
                tally.unreported.clear()
            if failure := tally.too_many_skips(settings.max_skipped_steps):
                status = 1
            if is_last or status or tally.iteration % settings.save_every == 0:
                self._ranks.on_first(self._save)
        if self._report:
            self._conclude(self._report, status, failure)
        return status

    def _status_of(self, received: list[int]) -> int:
        """The exit status for a signal that any rank has had, or 0."""
        seen: Any = self._ranks.total(mx.array([int(x in received) for x in _STOPPING])).tolist()
        return next((128 + number for number, count in zip(_STOPPING, seen) if count), 0)

    def _validate_if_due(self) -> None:
        settings, done = self._settings, self._tally.iteration
        is_regular = done == 0 or (done + 1) % settings.steps_per_eval == 0
        if self._valid is None or not (is_regular or done + 1 == settings.iters):
            return
        if self._report:
            self._report.validating()
        started = time.perf_counter()
        # A run that is later given more iterations goes on as if it had always had them.
        with self._batches.drawing(counts=is_regular), self._built.result(self._model):
            loss = mean_loss(self._model, self._valid, settings.val_batches, settings, self._loss)
        self._record(
            {"iteration": done, "val_loss": loss, "val_time": time.perf_counter() - started}
        )

    def _record(self, record: dict[str, Any]) -> None:
        self._tally.records += 1
        if self._report:
            self._report.record(record)

    def _save(self) -> None:
        run = (self._model, self._optimizer, self._sources)
        checkpoint.save(self._folder.checkpoint, *run, helpers=self._helpers, trainable_only=True)
        self._save_adapters()

    def _save_adapters(self) -> None:
        done = self._tally.iteration
        number = done if done and done % self._settings.save_every == 0 else None
        with self._built.result(self._model):
            self._folder.save_adapters(models.trainable(self._model), number)
            if merged.is_needed(self._settings):
                merged.save(self._model, self._folder.path)

    def _conclude(self, report: Report, status: int, failure: str | None) -> None:
        done, folder = self._tally.iteration, self._folder
        if failure:
            print(
                f"mlx_optim: Stopped at iteration {done}, after {failure}, and the run is saved "
                f"in {folder.path}. "
                "Try a new run with a lower rate or --max-grad-norm. With --mask-prompt, check "
                "that the prompts are shorter than --max-seq-length.",
                file=sys.stderr,
            )
        elif status:
            report.say(f"Saved iteration {done} in {folder.path}. Add --resume to go on.")
        else:
            what = "weights" if self._built.averaging is None else "averaged weights"
            report.say(f"The {what} after iteration {done} are in {folder.adapters}.")
            if merged.is_needed(self._settings):
                report.say(f"In mlx-lm, use --adapter-path {folder.path / merged.FOLDER}.")
