"""Runs `mlx_optim lora`. As much as possible is validated before the model loads."""

import math
import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_optim.cli.lora import agreement, data, optimizers, resuming, rules
from mlx_optim.cli.lora import model as models
from mlx_optim.cli.lora.adapters import AdapterFolder
from mlx_optim.cli.lora.examples import as_shown, tokenized
from mlx_optim.cli.lora.fitting import Fitter
from mlx_optim.cli.lora.learning_rates import check_length
from mlx_optim.cli.lora.length import Length
from mlx_optim.cli.lora.loss import checked_loss_for
from mlx_optim.cli.lora.parsing import flags_in, given_by
from mlx_optim.cli.lora.recurrence import in_segments, looping
from mlx_optim.cli.lora.settings import Settings
from mlx_optim.cli.lora.training import FineTune, mean_loss
from mlx_optim.distributed import shard_weights
from mlx_optim.memory import Limit
from mlx_optim.run import Folder


def fine_tune(words: Sequence[str]) -> None:
    given = given_by(words)
    agreement.require_same_settings(given)
    with AdapterFolder(given.get("adapter_path", Settings.adapter_path)) as folder:
        job = _Job(folder, given, in_file=given.keys() - flags_in(words).keys())
        job.load_data_and_model()
        if job.settings.train:
            job.find_length()
        if job.settings.show_data is not None:
            job.show_data()
            if not job.settings.plan:
                return
        limit, has_small_buffers = job.fit_into_memory()
        if job.settings.plan:
            return
        with limit.enforced(has_small_buffers), looping(in_segments):
            if job.settings.train:
                job.train()
            else:
                job.test_saved_adapters()


class _Job:
    """The steps of `fine_tune`. Each may settle settings that the user left unset."""

    def __init__(self, folder: Folder, given: dict[str, Any], in_file: Collection[str]) -> None:
        """Find where the run starts, and complete and check its settings."""
        self.folder, self.ranks = folder, folder.ranks
        resuming.open_run(folder, given)
        self.given = resuming.without_outdated(given, in_file, folder)
        self.is_new = folder.earlier is None
        run = folder.earlier or resuming.of_tested_run(folder, given)
        settings = rules.complete(self.given, run, in_file)
        resuming.find_start(folder, settings)
        self.settings = rules.checked(settings, self.given, folder)

    def load_data_and_model(self) -> None:
        settings, splits = self.settings, data.read(self.settings)
        self.ranks.say(f"Loading {settings.model}")
        self.model, self.tokenizer = model, tokenizer = models.load(settings)
        if settings.train and self.is_new:
            settings = models.with_layers_checked(model, settings, "num_layers" not in self.given)
        may_grow = self.is_new and "max_seq_length" not in self.given
        context = models.context_of(model, tokenizer) if may_grow else None
        self.examples, self.settings = tokenized(splits, tokenizer, settings, context)
        agreement.require_same_inputs(self.examples, model)

    def find_length(self) -> None:
        """Turn any `epochs` into `iters`, and say what the run will train, and for how long."""
        self.length = length = Length(self.examples["train"], self.settings, self.folder)
        if (epochs := self.settings.epochs) is not None:
            self.settings = replace(self.settings, iters=length.iterations_for(epochs))
        settings = self.settings
        check_length(length.scheduled(settings), is_resumed=not self.is_new)
        trained, total = models.parameter_counts(self.model, settings)
        self.ranks.say(
            f"Training {trained:,} of {total:,} parameters ({trained / total:.2%}) with "
            f"{settings.optimizer}, for {settings.iters:,} iterations, or "
            f"{length.epochs_after(settings.iters):,.2f} epochs."
        )

    def show_data(self) -> None:
        examples = self.examples["train" if self.settings.train else "test"]
        for example in examples[: self.settings.show_data]:
            self.ranks.say(f"\n--- {example.where}\n{as_shown(example, self.tokenizer)}")

    def fit_into_memory(self) -> tuple[Limit, bool]:
        """Return the limit, and whether command buffers must be small."""
        limit = Limit.of_device(self.settings.memory_limit, may_exceed_device=self.settings.plan)
        if not self.settings.train:
            return limit, False
        settings = self.length.scheduled(self.settings)
        fitter = Fitter(self.model, self.examples, settings, limit, self.is_new)
        chosen, has_small_buffers = self.ranks.on_first(lambda: fitter.fit(self.given))
        self.settings = replace(self.settings, **chosen)
        return limit, has_small_buffers

    def train(self) -> None:
        settings, model, start = self.settings, self.model, self.settings.resume_adapter_file
        models.adapt(model, settings)
        optimizer = optimizers.build(self.length.scheduled(settings), model)
        # A resumed run needs this file only for frozen weights, which the fingerprint verifies.
        if start is not None and os.path.isfile(start):
            models.start_from(model, start, is_resumed=not self.is_new)
        self._read_weights()  # now, since this run may overwrite their files
        trainer = FineTune(settings, model, optimizer, self.examples, self.folder)
        trainer.train()
        if settings.test:
            best = self.folder.best
            if (score := best.score()) and score.iteration != trainer.iteration:
                advice = f"For the best, use --test --adapter-path {best.path}."
                self.ranks.say(f"Testing the last weights. {advice}")
            with optimizer.averaged(model):
                self._test()

    def test_saved_adapters(self) -> None:
        np.random.seed(self.settings.seed)
        if self.settings.adapter_path:
            models.add_trained_adapters(self.model, self.settings.adapter_path)
        self._read_weights()
        self.ranks.require_same({}, self.model)
        self._test()

    def _read_weights(self) -> None:
        if self.settings.shard_weights:
            self.ranks.wait()
            shard_weights(self.model)
        mx.eval(self.model.parameters())
        self.ranks.wait()

    def _test(self) -> None:
        settings, rows = self.settings, self.examples["test"]
        loss_fn, notice = checked_loss_for(self.model, settings)
        if notice and not settings.train:  # training has already printed the notice
            self.ranks.say(notice)
        with self.ranks.in_step():
            loss = mean_loss(self.model.eval(), loss_fn, rows, settings.test_batches, settings)
        self.ranks.say(f"Test loss {loss:.3f}, Test ppl {math.exp(min(loss, 700)):.3f}.")
