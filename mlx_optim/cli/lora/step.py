"""One iteration: the gradients of a batch, and the optimizer's update."""

import copy
import time
from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx.nn.utils import average_gradients, value_and_grad

from mlx_optim.cli.lora import model as models
from mlx_optim.cli.lora import skips
from mlx_optim.cli.lora.batches import Batch
from mlx_optim.cli.lora.loss import Loss
from mlx_optim.cli.lora.ranks import Ranks
from mlx_optim.cli.lora.settings import Settings
from mlx_optim.cli.lora.tally import Tally
from mlx_optim.cli.tensors import tensors_text
from mlx_optim.core.updatable import Updatable
from mlx_optim.quirks.random import current_key
from mlx_optim.training import Accumulate


class Stepper:
    """Trains on one batch at a time, and counts it in the tally."""

    def __init__(
        self,
        settings: Settings,
        model: Any,
        optimizer: Updatable,
        loss: Loss,
        ranks: Ranks,
        tally: Tally,
    ) -> None:
        self._settings, self._model, self._optimizer = settings, model, optimizer
        self._ranks, self._tally = ranks, tally
        self._averages_at_once = ranks.size > 1 and not (
            settings.shard_weights or isinstance(optimizer, Accumulate)
        )
        self._skips: dict[str, int] | None = None
        self._micro_batches: list[skips.MicroBatch] = []
        """The micro-batches since the last applied or skipped update."""
        self.skip_notice: str | None = None
        """What the latest iteration skipped, and why."""

        def scaled_loss(scale: mx.array | None, *arrays: mx.array) -> tuple[mx.array, mx.array]:
            mean, tokens = loss(model, *arrays)
            return mean if scale is None else scale * mean, tokens

        # Compile only the gradients: the update is already fused, and would be retraced for each
        # batch length.
        captured, gradients = [model.state, mx.random.state], value_and_grad(model, scaled_loss)
        self._gradients: Callable[..., Any] = mx.compile(gradients, captured, captured)

    def __call__(self, batch: Batch) -> float:
        """Returns the loss."""
        started, optimizer, counted = time.perf_counter(), self._optimizer, []
        updates, before = int(optimizer.step), self.metrics()
        if self._skips is None:
            self._skips = self._skips_of_each()
        weight, scale = self._weights(batch)
        random_key = copy.copy(current_key())

        def closure() -> tuple[mx.array, Any]:
            (loss, tokens), gradients = self._gradients(scale, *batch.arrays)
            counted.append(tokens)
            if self._averages_at_once:  # evaluate in sequence, so collectives match on all ranks
                mx.eval(loss, gradients)
                mx.eval(gradients := average_gradients(gradients))
                mx.eval(loss := self._mean_over_ranks(loss))
            return loss, gradients

        self._model.train()
        if weight is not None and isinstance(optimizer, Accumulate):
            loss, gradients = closure()
            optimizer.update(self._model, gradients, weight=weight)
            del gradients  # so that each gradient can be freed during the evaluation
        else:
            loss = optimizer.minimize(self._model, closure)
        mx.eval(self._model.state, optimizer.state, mx.random.state, loss, counted)
        if not self._averages_at_once:
            loss = self._mean_over_ranks(loss)
        threshold = self._settings.clear_cache_threshold
        if threshold is not None and mx.get_cache_memory() > threshold:
            mx.clear_cache()
        tokens = int(self._ranks.total(counted[0].astype(mx.int32)))
        self._tally.add(float(loss), tokens, time.perf_counter() - started)
        self._micro_batches.append(skips.MicroBatch(batch, scale, random_key, float(loss)))
        self._count_skips(before, is_updated=int(optimizer.step) > updates)
        return float(loss)

    def metrics(self) -> dict[str, Any]:
        arrays = {"learning_rate": self._optimizer.learning_rate} | self._optimizer.metrics
        figures = {name: array.item() for name, array in arrays.items()}
        return figures | {"peak_memory": mx.get_peak_memory() / 1e9}

    def _mean_over_ranks(self, loss: mx.array) -> mx.array:
        return loss if self._ranks.size == 1 else self._ranks.total(loss) / self._ranks.size

    def _weights(self, batch: Batch) -> tuple[int | None, mx.array | None]:
        """The batch's weight among micro-batches, and this rank's factor in the mean over ranks."""
        if batch.targets is None or self._ranks.size == 1:
            return batch.targets, None
        total = int(self._ranks.total(mx.array(batch.targets)))
        return total, mx.array(batch.targets * self._ranks.size / max(total, 1))

    def _count_skips(self, before: dict[str, Any], is_updated: bool) -> None:
        tally, now, self.skip_notice = self._tally, self.metrics(), None
        if is_updated:
            self._count_skipped_tensors(now.get("skipped_tensors") != before.get("skipped_tensors"))
        elif skipped := now.get("skipped_steps", 0) - before.get("skipped_steps", 0):
            tally.skipped_in_a_row += skipped
            self.skip_notice = f"skipped the update {self._cause_of_skipped_update()}"
        if is_updated or self.skip_notice:
            self._micro_batches = []

    def _cause_of_skipped_update(self) -> str:
        if self._settings.per_tensor:  # all tensors were skipped, and a replay may not fit
            return skips.cause(self._micro_batches, [*models.trainable(self._model)], self._ranks)
        return skips.replayed_cause(self._micro_batches, self._gradients, self._ranks)

    def _count_skipped_tensors(self, has_any: bool) -> None:
        tally, names = self._tally, []
        if has_any:
            earlier, self._skips = self._skips or {}, self._skips_of_each()
            trained = models.trainable(self._model)
            names = [name for name in trained if self._skips.get(name, 0) > earlier.get(name, 0)]
            self.skip_notice = (
                f"skipped {tensors_text(len(names))} "
                f"{skips.cause(self._micro_batches, names, self._ranks)}"
            )
        streaks, tally.skipped_in_a_row = tally.tensors_skipped_in_a_row, 0
        tally.tensors_skipped_in_a_row = {name: streaks.get(name, 0) + 1 for name in names}

    def _skips_of_each(self) -> dict[str, int]:
        """Return the number of updates that each tensor has skipped."""
        updates = int(self._optimizer.step)
        return {name: updates - own for name, own in self._optimizer._update_counts().items()}
