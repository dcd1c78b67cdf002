"""One iteration: the gradients of a batch, the optimizer's update, and the cause of a skip."""

import copy
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.nn.utils import average_gradients
from mlx.utils import tree_flatten, tree_map

from mlx_optim.core.updatable import Updatable
from mlx_optim.kernels import global_norm
from mlx_optim.options.checks import PER_TENSOR
from mlx_optim.quirks.capture import Rollback
from mlx_optim.quirks.random import current_key, seed_for
from mlx_optim.run.batches import Batch
from mlx_optim.run.exchange import AccumulateOverRanks, is_sharded, named_weights
from mlx_optim.run.health import Health, largest_ratios, sample
from mlx_optim.run.loss import CompiledGradients, Function, enter_training_mode
from mlx_optim.run.ranks import Ranks
from mlx_optim.run.tally import Tally
from mlx_optim.training import Accumulate
from mlx_optim.tree.arrays import tensors_text
from mlx_optim.tree.paths import Tree

_NAMED_TENSORS, _NAMED_ROWS = 3, 32


class _MicroBatch(NamedTuple):
    """What is needed to recompute a micro-batch's gradients."""

    iteration: int
    batch: Batch
    scale: mx.array | None
    random_key: mx.array
    loss: float


class Stepper:
    """Trains on one batch at a time, and counts it in the tally and the health."""

    def __init__(
        self, model: Tree, optimizer: Updatable, loss_fn: Function, tally: Tally, health: Health
    ) -> None:
        self._model, self._optimizer, self._ranks = model, optimizer, Ranks()
        self._tally, self._health = tally, health
        averages_later = is_sharded(model) or isinstance(optimizer, Accumulate)
        self._averages_at_once = self._ranks.size > 1 and not averages_later
        self._compiled = CompiledGradients(loss_fn, model, optimizer)
        self._skips = self._skips_of_each()
        self._micro_batches: list[_MicroBatch] = []
        """The micro-batches since the last applied or skipped update."""
        self.ratios: dict[str, float] = {}
        """How far the last measured update moved the weights."""
        enter_training_mode(model)

    def __call__(self, batch: Batch, is_measured: bool) -> float:
        """Return the loss."""
        with self._watching(is_measured):
            return self._train_on(batch)

    def _train_on(self, batch: Batch) -> float:
        started, optimizer, ranks = time.perf_counter(), self._optimizer, self._ranks
        size, scale = int(ranks.total(mx.array(batch.size))), None
        if batch.is_weighted and ranks.size > 1:  # this rank's factor in the mean over ranks
            scale = mx.array(batch.size * ranks.size / max(size, 1))
        random_key = copy.copy(current_key())

        def closure() -> tuple[mx.array, Any]:
            loss, gradients = self._gradients_of(batch, scale)
            if self._averages_at_once:  # evaluate in sequence, so collectives match on all ranks
                mx.eval(loss, gradients)
                mx.eval(gradients := average_gradients(gradients))
                mx.eval(loss := ranks.total(loss) / ranks.size)
            return loss, gradients

        if batch.is_weighted and isinstance(optimizer, Accumulate):
            loss, gradients = closure()
            optimizer.update(self._model, gradients, weight=size)
            del gradients  # so that each gradient can be freed during the evaluation
        else:
            loss = optimizer.minimize(self._model, closure)
        mx.eval(self._models(), optimizer.state, mx.random.state, loss)
        if ranks.size > 1 and not self._averages_at_once:
            loss = ranks.total(loss) / ranks.size
        self._tally.add(mean := float(loss), size, time.perf_counter() - started)
        done = self._tally.iteration
        if size:  # an epoch's last micro-batches may be empty
            self._health.add_loss(done, mean)
        self._micro_batches.append(_MicroBatch(done, batch, scale, random_key, mean))
        return mean

    def _models(self) -> list[Tree]:
        return [self._model, self._compiled.others.current()]

    def _gradients_of(self, batch: Batch, scale: mx.array | None) -> Any:
        """Return the loss and its gradients. Those of micro-batches are summed in float32."""
        if not batch.micro_batches:
            return self._compiled(scale, *batch.arrays)
        undo, total = Rollback(self._models()), list[Any]()
        try:
            for part in batch.micro_batches:
                weighted = partial(_add_weighted, mx.array(part.size / max(batch.size, 1)))
                total = [tree_map(weighted, self._compiled(scale, *part.arrays), *total)]
                mx.eval(total, self._model)  # so that one micro-batch's activations exist at a time
            return total[0]
        except BaseException:
            undo()
            raise

    @property
    def has_short_update(self) -> bool:
        """Whether any micro-batches are waiting for an update."""
        parts = (part for part in self._optimizer._walk() if isinstance(part, Accumulate))
        return any(part._store.scalars()["position"] for part in parts)

    @property
    def can_stop(self) -> bool:
        """A save within an update averages the ranks' sums early, and so rounds differently."""
        return not (isinstance(self._optimizer, AccumulateOverRanks) and self._optimizer.has_sums)

    def apply_short_update(self, is_measured: bool) -> None:
        with self._watching(is_measured):
            self._optimizer.flush(self._model)  # type: ignore[attr-defined]
            mx.eval(self._model, self._optimizer.state, mx.random.state)

    def metrics(self) -> dict[str, Any]:
        arrays = {"learning_rate": self._optimizer.learning_rate} | self._optimizer.metrics
        figures = {name: array.item() for name, array in arrays.items()}
        return figures | {"peak_memory": mx.get_peak_memory() / 1e9}

    @contextmanager
    def _watching(self, is_measured: bool) -> Iterator[None]:
        """Count and explain any skip in this context, and measure any update if that is wanted."""
        updates, before = int(self._optimizer.step), self.metrics()
        weights = sample(self._model) if is_measured else None
        yield
        now = self.metrics()
        if int(self._optimizer.step) > updates:
            if weights:
                self.ratios = largest_ratios(weights, sample(self._model))
            self._count_skipped_tensors(now.get("skipped_tensors") != before.get("skipped_tensors"))
            self._micro_batches = []
        elif skipped := now.get("skipped_steps", 0) - before.get("skipped_steps", 0):
            self._tally.skipped_in_a_row += skipped
            self._tell_of_skip("the update", self._cause_of_skipped_update())
            self._micro_batches = []

    def _tell_of_skip(self, what: str, cause: str) -> None:
        self._ranks.say(f"Iteration {self._tally.iteration}: skipped {what} {cause}")

    def _count_skipped_tensors(self, has_any: bool) -> None:
        tally, names = self._tally, []
        if has_any:
            earlier, self._skips = self._skips, self._skips_of_each()
            trained = named_weights(self._model)
            names = [name for name in trained if self._skips.get(name, 0) > earlier.get(name, 0)]
            self._tell_of_skip(tensors_text(len(names)), self._cause(self._micro_batches, names))
        streaks, tally.skipped_in_a_row = tally.tensors_skipped_in_a_row, 0
        tally.tensors_skipped_in_a_row = {name: streaks.get(name, 0) + 1 for name in names}

    def _skips_of_each(self) -> dict[str, int]:
        """Return the number of updates that each tensor has skipped."""
        updates = int(self._optimizer.step)
        return {name: updates - own for name, own in self._optimizer._update_counts().items()}

    def _cause_of_skipped_update(self) -> str:
        """Recompute the gradients, so that normal steps pay nothing for the explanation."""
        if self._optimizer._guard() == PER_TENSOR:  # all were skipped, and a replay may not fit
            return self._cause(self._micro_batches, [*named_weights(self._model)])
        nonfinite, names, undo = [], dict[str, None](), Rollback(self._models())
        for each in self._micro_batches:
            mx.random.seed(seed_for(each.random_key))
            if found := self._not_finite(self._gradients_of(each.batch, each.scale)[1]):
                nonfinite.append(each)
                names |= dict.fromkeys(found)
        undo()  # the random state, and statistics such as BatchNorm's
        return self._cause(nonfinite or self._micro_batches, list(names))

    def _not_finite(self, gradients: Any) -> list[str]:
        """Name the non-finite gradients. As in the guard, one whose norm overflows counts too."""
        named: dict[str, mx.array] = dict(tree_flatten(gradients))
        flags = mx.stack([~mx.isfinite(global_norm([x])) for x in named.values()]).astype(mx.int32)
        mx.eval(flags)
        counts: Any = self._ranks.total(flags).tolist()
        return [name for name, count in zip(named, counts) if count]

    def _cause(self, micro_batches: Sequence[_MicroBatch], names: Sequence[str]) -> str:
        """Name the examples, and the tensors in the order in which the backward pass meets them."""
        suspects = [each for each in micro_batches if not math.isfinite(each.loss)] or micro_batches
        rows = sorted(set(self._ranks._joined([row + 1 for x in suspects for row in x.batch.rows])))
        iterations = [x.iteration for x in suspects] or [self._tally.iteration]
        where = f"on the batch of iteration {_listed(iterations, _NAMED_ROWS)}"
        if rows:
            examples = "example" if len(rows) == 1 else "examples"
            where = f"on {examples} {_listed(rows, _NAMED_ROWS)} of the train set"
        why = "The gradients were too large, or an earlier micro-batch's were not finite."
        if names:
            why = f"The gradient was not finite for {_listed(names[::-1], _NAMED_TENSORS)}."
        return f"{where}. {why}"


def _add_weighted(weight: mx.array, value: mx.array, total: mx.array | float = 0) -> mx.array:
    return total + weight * value.astype(mx.float32)


def _listed(items: Sequence[Any], most: int) -> str:
    others = f" and {len(items) - most} more" if items[most:] else ""
    return ", ".join(map(str, items[:most])) + others
