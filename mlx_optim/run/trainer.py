"""The training loop."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from itertools import chain
from math import inf, isfinite, isnan
from pathlib import Path
from typing import Any, ClassVar

import mlx.core as mx

from mlx_optim import checkpoint
from mlx_optim.core.updatable import Updatable
from mlx_optim.errors import BuildError
from mlx_optim.run import changes, ending, exchange, log, signals
from mlx_optim.run.batches import Batch, InOrder, json_of_state, repeated
from mlx_optim.run.best import Score
from mlx_optim.run.config import RunConfig, values_of
from mlx_optim.run.files import numbered_file
from mlx_optim.run.folder import LAYOUT_KEY, WANDB_KEY, Folder
from mlx_optim.run.health import Health, largest_values, nonfinite_slots
from mlx_optim.run.loss import HeldOut, evaluating, require_gradients, try_loss
from mlx_optim.run.ranks import together
from mlx_optim.run.report import Report
from mlx_optim.run.step import Stepper
from mlx_optim.run.tally import Tally
from mlx_optim.storage.container import Writer
from mlx_optim.storage.files import save_weights
from mlx_optim.training import Accumulate
from mlx_optim.tree.paths import Tree


class Trainer:
    """Trains a model, and keeps the run in `config.folder`.

    A command adapts it by overriding the constants and the public methods after `train`.

    Args:
        model: A module, dict or list. Build it in the same way on every start and every rank.
        loss_fn: `loss_fn(model, *batch)` returns the batch's mean loss, or `(loss, *extras)`.
            It may leave out `model` if it closes over a module.
        batches: A sequence of tuples, taken in order and repeated. Or a loader: an iterable of
            tuples with `state_dict()` and `load_state_dict(state)`, iterated again when it ends.
        validation: A sequence of tuples, or a function that takes the model and returns its loss.
        folder: A `Folder` whose `find_start` has been called, in place of `config.folder`.
    """

    UNIT: ClassVar[str] = "examples"
    """What a batch's size counts."""
    TRAINABLE_ONLY: ClassVar[bool] = False
    """Whether the files leave out frozen weights."""
    MAX_GROWTH: ClassVar[float] = inf
    """A tensor has blown up at this multiple of its largest starting value, or of 1 if more."""

    @together()
    def __init__(
        self,
        model: Tree,
        optimizer: Updatable,
        loss_fn: Callable[..., Any],
        batches: Any,
        config: RunConfig,
        validation: Sequence[Any] | Callable[[Any], Any] | None = None,
        *,
        folder: Folder | None = None,
    ) -> None:
        self.model, self.config = model, config
        self.folder = Folder(config.folder) if folder is None else folder
        self.ranks = self.folder.ranks
        self.optimizer = exchange.optimizer_for(model, optimizer, self.ranks)
        self.settings = changes.options_of(optimizer)
        """What affects the updates, as JSON. A resume prints and logs each change."""
        self.extra: dict[str, Any] = {}
        """More JSON for each checkpoint, which a later run finds in `folder.start.extra`."""
        self.validation_id = ""
        """Identifies what a validation measures. If a resume changes it, the best starts anew."""
        self._loader = batches if isinstance(batches, checkpoint.Helper) else InOrder(batches)
        if not (validation is None or callable(validation)):
            validation = HeldOut(validation, loss_fn, model)
            self.validation_id = validation.fingerprint()
        if config.early_stopping_patience and validation is None:
            patience = self.folder.spelling("early_stopping_patience")
            raise BuildError(f"{patience} needs a validation, and this run has none.")
        self._loss_fn, self._validation, self._tally = loss_fn, validation, Tally()
        self._first_values = largest_values(model)

    @property
    def iteration(self) -> int:
        """The number of batches that have been trained on."""
        return self._tally.iteration

    @together()
    def train(self) -> None:
        """Train until `config.iters`, or stop early. Then the model holds the training weights.

        Raises:
            BuildError: The ranks differ, or one has failed before training.
            SystemExit: Ctrl-C or SIGTERM has stopped the run, which is saved. Or a rank is lost.
            FloatingPointError: The run has diverged. The message says how to go back.
        """
        with self.folder:
            self._restore()
            with signals.deferred() as received, self._report:
                batches = self._start()
                with self.ranks.in_step():
                    status, failure = self._loop(batches, received)
                ending.conclude(self, self._health, self._best, status, failure)

    def _loop(self, batches: Iterator[Batch], received: signals.Signals) -> tuple[int, str | None]:
        """Return the exit status of any signal, and the reason for any failure.

        A round first completes the current iteration, so a resume does what a checkpoint lacks.
        """
        config, tally, health, step = self.config, self._tally, self._health, self._step
        status, failure, has_warned = 0, None, False
        while True:
            done, is_last = tally.iteration, tally.iteration >= config.iters
            if is_last and step.has_short_update and not status:
                self._save_checkpoint()  # a run that is given more iterations goes on from this
                step.apply_short_update(is_measured=self._validation is not None)
            if self._is_validation_due() and not status:
                self._validate()
            if self._is_report_due():
                figures = tally.report(self.UNIT, last_loss=health.recent_losses[-1:])
                self._report.record(figures | step.metrics())
            is_over = self._has_nan or health.has_waited(config.early_stopping_patience)
            if is_last or status or failure or is_over:
                self._save(has_failed=failure is not None)
                return status or self._status_of(received.after_iteration()), failure
            # A resumed run saves at once, since a kill may have lost the file of weights.
            if done == self.folder._latest or (done and done % config.save_every == 0):
                self._save(has_failed=False)
                if self._has_nan:
                    continue
                if not has_warned and (trouble := health.trouble(done)):
                    advice, has_warned = "Ctrl-C saves the run, and says how to go back.", True
                    self.ranks.say(f"Warning: {trouble} {advice}", sys.stderr)

            loss = step(next(batches), is_measured=self._is_validation_next())
            if not (isfinite(loss) or self.optimizer._guard()):
                self._check_weights()
            numbers = received.after_iteration()
            status = self._status_of(numbers) if step.can_stop else 0
            failure = tally.too_many_skips(config.max_skipped_steps)
            self._report.advance({"train_loss": loss} | step.metrics())

    def try_batch(self, batch: Batch) -> None:
        """Raise what training on the first batch would raise. The folder is untouched so far."""
        try_loss(self._loss_fn, self.model, batch)
        require_gradients(self._loss_fn, self.model, batch)

    def write_weights(self, weights: Mapping[str, mx.array]) -> None:
        """Write the run's result, which the model holds meanwhile. Only rank 0 calls this."""
        if self.iteration and self.iteration % self.config.save_every == 0:
            file = numbered_file(self.folder.path, self.iteration, self.folder.WEIGHTS)
            save_weights(file, weights)
        save_weights(self.folder.weights, weights)

    def best_weights(self, weights: Mapping[str, mx.array]) -> Mapping[str, mx.array]:
        """What `best/` holds of the weights that the model has now. Only rank 0 calls this."""
        return weights

    def how_to_go_back(self, iteration: int | None) -> str:
        """Advise on a diverged run. `iteration` is that of its last good checkpoint, if any."""
        advice = f"To go back, pass resume_from={iteration or 0} and a lower learning rate."
        if self._has_nan and not self.optimizer._guard():
            advice += " If a batch is at fault, give the optimizer skip_nonfinite=True instead."
        return advice

    def how_to_use(self, folder: Path) -> list[str]:
        """Advise on the run's result, which is in this folder: its own, or `best/`."""
        return []

    def _restore(self) -> None:
        """Load the checkpoint that the run starts from, if any. No file is changed."""
        config, folder, say = self.config, self.folder, self.ranks.say
        if not folder.has_start:
            folder.open(config.resume, config.overwrite)
            folder.find_start(config.resume_from)
        start, saved = folder.start, folder.start.extra if folder.start.file else {}
        self._tally, self._health = Tally(), Health(**saved.get("health", {}))
        self._has_nan = False
        self._changes = changes.between(start.extra.get("settings", self.settings), self.settings)
        self.validation_id = self.ranks.on_first(lambda: self.validation_id)
        if start.file is not None:
            with self.ranks._copy_of(Path(start.file)) as file:
                changes.load(file, self.model, self.optimizer, self._helpers(), bool(self._changes))
            if len(saved.get("loaders", ())) == self.ranks.size:
                self._loader.load_state_dict(saved["loaders"][self.ranks.rank])
            if saved.get("validation_id", self.validation_id) != self.validation_id:
                self._health.best_validation, self._health.validations_without_best = inf, 0
                say("The validation has changed, so its next loss counts as the best.")
            self._check_weights()
            say(f"Resuming after iteration {start.iteration}.")
        elif config.resume_from == 0:
            say("Starting again from the beginning.")
        elif config.resume:
            say(f"{folder.path} has no checkpoint yet, so the run starts from the beginning.")
        self._step = Stepper(self.model, self.optimizer, self._loss_fn, self._tally, self._health)
        self._step.ratios = dict(saved.get("update_ratios", {}))
        self._validated_at = self._health.validated_at
        if start.iteration >= config.iters and (self._changes or self._step.has_short_update):
            self._validated_at = None  # the weights will not be those that were validated
        elif start.iteration < config.iters and start.was_validated_early:
            self._validated_at = start.iteration
        self._report = Report(config, folder, self.UNIT)

    def _start(self) -> Iterator[Batch]:
        """Return the batches. The first is fetched before the first validation, as in mlx-lm."""
        batches, folder, ranks = repeated(self._loader), self.folder, self.ranks
        facts = exchange.facts_of(self.config, self.settings, self.optimizer)
        ranks.require_same(facts | {"validation": self._validation_form()}, self.model)
        # Going back to the beginning takes a checkpoint if the starting weights get replaced.
        saves_start = folder._latest is None and (
            self.config.iters == 0 or ranks.on_first(folder.holds_start_file)
        )
        if self.iteration == 0 and not saves_start:
            batches = self._with_first_tried(batches)  # fail before an earlier run is overwritten
        ranks.wait()
        ranks.on_first(self._take_over_folder)
        score = ranks.on_first(folder.best.score) if self.iteration else None
        self._best = Score(*score) if score else None
        if self._best and self._best.iteration == self.iteration:  # it may follow the checkpoint
            self._health.validations_without_best = 0
        if saves_start:
            with ranks.in_step():
                self._save_checkpoint()
            batches = self._with_first_tried(batches)
        return batches

    def _validation_form(self) -> str:
        if isinstance(self._validation, HeldOut) and exchange.is_sharded(self.model):
            return f"{len(self._validation.batches)} batches"  # all ranks take part in each
        return "none" if self._validation is None else "given"

    def _with_first_tried(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        self.try_batch(first := next(batches))
        json_of_state(self._loader.state_dict())  # the first save would be too late to refuse it
        return chain([first], batches)

    def _take_over_folder(self) -> None:
        folder, config = self.folder, values_of(self.config) | self.settings | {"resume_from": None}
        if self._validation is not None:
            folder.best.refuse_other_files()
        goes_back = folder._must_go_back(is_asked=self.config.resume_from is not None)
        config[WANDB_KEY] = self._report.connect(config.copy(), goes_back)
        records = list(filter(self._stays_in_log, log.read(folder.log)))
        folder._begin(config, self._changes, records, goes_back)
        self._report.catch_up(records)

    def _stays_in_log(self, record: log.Record) -> bool:
        """Whether a record leads up to the start, and the run will not write it again."""
        start, iteration = self.folder.start, int(record["iteration"])
        if start.file is None or iteration != start.iteration:
            return iteration < start.iteration
        if "val_loss" in record:
            return not (self._is_validation_due() or start.was_validated_early)
        return log.CHANGED not in record and not self._is_report_due()

    def _is_due(self, every: int, ahead: int = 0) -> bool:
        return (self.iteration + ahead) % every == 0 or self.iteration + ahead >= self.config.iters

    def _is_report_due(self) -> bool:
        return self._is_due(self.config.steps_per_report) and bool(self._tally.unreported)

    def _is_validation_due(self) -> bool:
        is_due = self._is_due(self.config.steps_per_eval)
        return is_due and self._validation is not None and self._validated_at != self.iteration

    def _is_validation_next(self) -> bool:
        """Whether an update in the next iteration would be the last before a validation."""
        steps = self.optimizer.steps if isinstance(self.optimizer, Accumulate) else 1
        dues = (self._is_due(self.config.steps_per_eval, ahead + 1) for ahead in range(steps))
        return self._validation is not None and any(dues)

    def _status_of(self, numbers: list[int]) -> int:
        """Return the exit status for a signal that any rank has received, or 0."""
        return min((128 + number for number in self.ranks._joined(numbers)), default=0)

    def _validate(self) -> None:
        assert self._validation is not None
        self._report.validating()
        done, best, started = self.iteration, self._best, time.perf_counter()
        with self.optimizer.averaged(self.model), evaluating(self.model):
            result = self._validation(self.model)
            own = float(result[0] if isinstance(result, tuple) else result)
            loss = self.ranks.on_first(lambda: own)  # all ranks must decide alike
            record = {"val_loss": loss, "val_time": time.perf_counter() - started}
            self._report.record({"iteration": done} | record | self._step.ratios)
            lowest = best.loss if best and best.validation_id == self.validation_id else inf
            if -inf < loss < lowest:
                self._best = best = Score(done, loss, self.validation_id)
                self._with_whole_weights(partial(self._write_best, best))
        self._health.add_validation(done, loss)
        is_best = best is not None and best.iteration == done
        if is_best or done % self.config.steps_per_eval == 0:  # a longer run would lack the others
            self._health.count_for_patience(int(self.optimizer.step), is_best)
        self._validated_at, self._step.ratios = done, {}

    def _write_best(self, score: Score, weights: Mapping[str, mx.array]) -> None:
        writer = Writer(self.best_weights(weights), score.metadata())
        self.folder.best.save(writer, self.folder._latest)

    def _with_whole_weights(self, write: Callable[[Mapping[str, mx.array]], None]) -> None:
        exchange.with_whole_weights(self.model, self.TRAINABLE_ONLY, self.ranks, write)

    def _check_weights(self) -> None:
        now = largest_values(self.model)
        if not self.optimizer._guard():
            now |= nonfinite_slots(self.optimizer)
        self._health.add_weights(self.iteration, now, self._first_values, self.MAX_GROWTH)
        self._has_nan = bool(self._health.blow_up) and any(map(isnan, now.values()))

    def _helpers(self) -> dict[str, Any]:
        return {"progress": self._tally, "batches": self._loader}

    def _save(self, has_failed: bool) -> None:
        """Save a checkpoint and the weights. A run that looks bad keeps its last good one too."""
        self._check_weights()
        tally, health, folder = self._tally, self._health, self.folder
        is_skipping = has_failed or tally.skipped_in_a_row or tally.tensors_skipped_in_a_row
        looks_bad = is_skipping or health.trouble(tally.iteration)
        good = health.last_good_iteration() if looks_bad else None
        self._save_checkpoint(count := self.config.keep_checkpoints, good)
        if tally.iteration > folder.start.iteration:
            self.ranks.on_first(lambda: folder._prune(tally.iteration, count, good))
        with self.optimizer.averaged(self.model):
            self._with_whole_weights(self.write_weights)

    def _save_checkpoint(self, count: int | None = None, good: int | None = None) -> None:
        """Save this iteration, unless it has a checkpoint. `Folder._kept` has the arguments."""
        done, folder, ranks = self.iteration, self.folder, self.ranks
        if folder._latest == done:
            return
        extra = self.extra | {
            LAYOUT_KEY: folder.LAYOUT,
            "settings": self.settings,
            "validation_id": self.validation_id,
            "health": asdict(self._health),
            "update_ratios": list(self._step.ratios.items()),
        }
        loaders = ranks._of_all(self._loader.state_dict())
        if len(set(map(json_of_state, loaders))) > 1:
            extra["loaders"] = loaders
        if isinstance(self.optimizer, exchange.AccumulateOverRanks):
            self.optimizer.share_sums()
        file = ranks.on_first(lambda: folder._next_checkpoint(done, count, good))
        run, helpers = (file, self.model, self.optimizer, extra), self._helpers()
        save = partial(checkpoint.save, *run, helpers=helpers, trainable_only=self.TRAINABLE_ONLY)
        save() if exchange.is_sharded(self.model) else ranks.on_first(save)
        folder._latest = done
