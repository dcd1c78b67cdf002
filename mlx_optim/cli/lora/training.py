"""The trainer, with what a language model and mlx-lm's files add to it."""

import math
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_optim.cli.lora import adapters, rescue
from mlx_optim.cli.lora import model as models
from mlx_optim.cli.lora.batches import Batches, held_out_batches
from mlx_optim.cli.lora.examples import Examples, Sets
from mlx_optim.cli.lora.learning_rates import stretches_with_run
from mlx_optim.cli.lora.length import Length
from mlx_optim.cli.lora.loss import Loss, checked_loss_for
from mlx_optim.cli.lora.resuming import START_ANEW, as_json
from mlx_optim.cli.lora.settings import Changeable, Fixed, Settings, keys_of
from mlx_optim.core.updatable import Updatable
from mlx_optim.errors import CheckpointError
from mlx_optim.run import Batch, Folder, Ranks, Trainer


class FineTune(Trainer):
    UNIT, TRAINABLE_ONLY, MAX_GROWTH = "tokens", True, 10
    config: Settings
    model: Any

    def __init__(
        self, settings: Settings, model: Any, optimizer: Updatable, examples: Sets, folder: Folder
    ) -> None:
        saved, train = folder.start.extra, examples["train"]
        old_size = saved["settings"].get("batch_size", settings.batch_size)
        self._batches = Batches(train, settings, old_size)
        self._loss, notice = checked_loss_for(model, settings)
        if notice:
            folder.ranks.say(notice)
        self._is_merged = settings.train_embeddings and not settings.is_full
        self._valid = valid = examples.get("valid")
        validation = self._validation_loss if valid else None
        super().__init__(
            model, optimizer, self._loss, self._batches, settings, validation, folder=folder
        )
        if valid:
            most = settings.val_batches * settings.batch_size
            rows = most if 0 < most < len(valid) else len(valid)
            self.validation_id = f"{rows} rows of {valid.fingerprint}"
        keys = ("model", "fine_tune_type", "num_layers", "lora_parameters")  # all that mlx-lm needs
        own = {key: getattr(settings, key) for key in keys}
        folder.best.config = adapters.MERGED_CONFIG if self._is_merged else own
        self._compare_with(saved, train)
        done = folder.start.iteration
        if old_size != settings.batch_size and settings.iters > done and not settings.epochs:
            iters = done + math.ceil((settings.iters - done) * old_size / settings.batch_size)
            self.ranks.say(f"For as many rows as with the old batch size, use --iters {iters}.")

    def _compare_with(self, saved: dict[str, Any], train: Examples) -> None:
        """Set what the checkpoints will save, and hold it against what the start has `saved`."""
        config, length = self.config, Length(train, self.config, self.folder)
        sources = {"model": models.fingerprint(self.model), "data": train.fingerprint}
        for name, fingerprint in sources.items():
            if saved.get(name, fingerprint) != fingerprint:
                raise CheckpointError(f"The {name} is not the one that the run had. {START_ANEW}")
        offsets = {"schedule_offset": length.schedule_offset, "epoch_offset": length.epoch_offset}
        self.extra = sources | offsets | {"iters": config.iters}
        self.settings = as_json({key: getattr(config, key) for key in keys_of(Changeable, Fixed)})
        saved["settings"] = {key: saved["settings"].get(key, x) for key, x in self.settings.items()}
        if stretches_with_run(config):  # then a new length changes the updates
            self.settings["iters"] = config.iters
            saved["settings"]["iters"] = saved.get("iters", config.iters)

    def try_batch(self, batch: Batch) -> None:
        """The rows and the loss are checked already, and a whole batch may not fit in memory."""

    def write_weights(self, weights: Mapping[str, mx.array]) -> None:
        super().write_weights(weights)
        if self._is_merged:
            adapters.save_merged(self.model, self.folder.path)

    def best_weights(self, weights: Mapping[str, mx.array]) -> Mapping[str, mx.array]:
        return adapters.merged_weights(self.model) if self._is_merged else weights

    def how_to_use(self, folder: Path) -> list[str]:
        if self._is_merged:
            merged = folder / adapters.MERGED if folder == self.folder.path else folder
            return [f"In mlx-lm, use --adapter-path {merged}."]
        adapted = (layer for layer in self.model.modules() if "lora_a" in layer)
        if not any("scales" in part for layer in adapted for part in layer.modules()):
            return []
        words = ["mlx_lm.fuse", "--model", self.config.model, "--adapter-path", str(folder)]
        words += ["--dequantize", *["--trust-remote-code"] * self.config.trust_remote_code]
        why = "To fuse the adapters, dequantize the model, since rounding would lose their tuning:"
        return [why, f"  {shlex.join(words)}"]

    def how_to_go_back(self, iteration: int | None) -> str:
        folder, start = self.folder, self.config.resume_adapter_file
        if iteration is None and start and (folder.holds_start_file() or not Path(start).is_file()):
            return "No checkpoint is from before that. Start a new run at a lower learning rate."
        where = f"iteration {iteration}" if iteration else "the beginning"
        launch = ", under mlx.launch as before" if self.ranks.size > 1 else ""
        highest = min(folder.former_values("learning_rate", iteration or 0), default=math.inf)
        return (
            f"To go back to {where} and continue at a lower learning rate{launch}:\n"
            f"  {rescue.command_for(self.config, iteration or 0, highest)}"
        )

    def _validation_loss(self, model: Any) -> float:
        assert self._valid
        config, done = self.config, self.iteration
        # Only the validations that mlx-lm would make too advance the generator: it makes one in
        # the first iteration. The final one does not, so that a run can be given more iterations.
        is_regular = done == 0 or (done > 1 and done % config.steps_per_eval == 0)
        with self._batches.using_generator(advance=is_regular):
            return mean_loss(model, self._loss, self._valid, config.val_batches, config)


def mean_loss(model: Any, loss: Loss, examples: Examples, count: int, settings: Settings) -> float:
    """Return the mean loss per target token over `count` batches, or over all for -1."""
    total, tokens, ranks = mx.array(0.0), 0, Ranks()
    for batch in held_out_batches(examples, None if count < 0 else count, settings):
        mean, size = loss(model, *batch.arrays)
        mx.eval(total := total + mx.where(size > 0, mean * size, 0))
        tokens += batch.size
    return float(ranks.total(total)) / int(ranks.total(mx.array(tokens)))
