"""Watches a run: how far its updates move the weights, and whether and when it has diverged."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

import mlx.core as mx

from mlx_optim.core.updatable import Updatable
from mlx_optim.run.exchange import named_weights
from mlx_optim.run.ranks import Ranks
from mlx_optim.tree.paths import Tree, dotted

_WINDOW = 10
"""The training loss is judged by its mean over this many iterations."""
_SHARE, _VALIDATION_MARGIN, _TRAINING_MARGIN = 0.1, 0.3, 1.0
"""A loss is well above its best if it is higher by `_SHARE` of it, plus a margin for noise."""
_LOST_SHARE = 0.25
"""A loss that is well above its best has diverged if it has also lost this share of its gain."""
_SAMPLED, _LOGGED = 1024, 3

RATIO = "update_ratio/"
"""In the log, a tensor's name follows this."""


def largest_values(model: Tree) -> dict[str, float]:
    """Return each trained tensor's largest magnitude over all ranks. `mx.abs` would copy it."""
    weights = named_weights(model)
    ends = {name: mx.maximum(x.max(), -x.min()) for name, x in weights.items() if x.size}
    own: Any = mx.stack([end.astype(mx.float32) for end in ends.values()]).tolist()
    every = Ranks()._of_all(dict(zip(ends, own)))  # they may not have been compared yet
    rows = mx.array([[values.get(name, 0.0) for name in ends] for values in every])
    largest: Any = rows.abs().max(axis=0).tolist()
    return dict(zip(ends, largest))


def nonfinite_slots(optimizer: Updatable) -> dict[str, float]:
    """Lion's weights stay finite when its momentum is NaN, but they never move again."""
    slots = {
        f"{part.kind}'s {name} for {dotted(path)}": array
        for part in optimizer._snapshot().walk()
        for path, entry in part.slots.items()
        for name, array in entry.items()
        if array.size and mx.issubdtype(array.dtype, mx.floating)
    }
    largest = largest_values(slots) if slots else {}
    return {name: math.nan for name, value in largest.items() if not math.isfinite(value)}


def sample(model: Tree) -> dict[str, Any]:
    """Sample each trained tensor, at the same positions on every call, if NumPy is installed.

    Holding whole tensors, or measuring within the step, would keep the update from reusing their
    memory.
    """
    if not find_spec("numpy"):
        return {}
    import numpy as np

    samples = {}
    for name, weight in named_weights(model).items():
        count = min(weight.size, _SAMPLED)
        flat = np.random.default_rng(0).choice(weight.size, count, replace=False)
        shaped = weight if weight.ndim else weight[None]  # flattening may copy it
        values = shaped[tuple(map(mx.array, np.unravel_index(flat, shaped.shape)))]
        samples[name] = np.array(values.astype(mx.float32), np.float64)
    return samples


def largest_ratios(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, float]:
    """Return the largest ratios of update RMS to weight RMS. An update from all zeros gives 1."""
    import numpy as np

    ratios = {}
    with np.errstate(invalid="ignore"):
        for name, old in before.items():
            change = float(np.linalg.norm(after[name] - old))
            ratios[RATIO + name] = change / (float(np.linalg.norm(old)) or change or 1)
    ranked = sorted(ratios.items(), key=lambda item: -math.inf if math.isnan(item[1]) else -item[1])
    return dict(ranked[:_LOGGED])


@dataclass
class Health:
    """Divergence checks, saved in checkpoints. Each `*_good_at` is the last iteration to pass."""

    recent_losses: list[float] = field(default_factory=list)
    best_loss: float = math.inf
    loss_good_at: int = 0
    validation: float = 0.0
    validated_at: int | None = None
    best_validation: float = math.inf
    validation_good_at: int = 0
    blow_up: str | None = None
    weights_good_at: int = 0
    first_loss: float | None = None
    first_validation: float | None = None
    validations_without_best: int = 0
    updates_at_validation: int = 0

    def add_loss(self, iteration: int, loss: float) -> None:
        if not math.isfinite(self.best_loss):
            self.first_loss = loss
        self.recent_losses = [*self.recent_losses, loss][-_WINDOW:]
        self.best_loss = min(self.best_loss, self._mean_loss())
        if not (self._is_loss_bad() or _is_well_above(loss, self.best_loss, _TRAINING_MARGIN)):
            self.loss_good_at = iteration - 1  # an iteration's loss comes before its update

    def add_validation(self, iteration: int, loss: float) -> None:
        if not math.isfinite(self.best_validation):
            self.first_validation = loss
        self.validation, self.validated_at = loss, iteration
        self.best_validation = min(self.best_validation, loss)
        if not self._is_validation_bad():
            self.validation_good_at = iteration

    def count_for_patience(self, updates: int, is_best: bool) -> None:
        """A validation with no update since the one before had no chance to be better."""
        if is_best:
            self.validations_without_best = 0
        elif updates > self.updates_at_validation:
            self.validations_without_best += 1
        self.updates_at_validation = updates

    def has_waited(self, patience: int | None) -> bool:
        return patience is not None and self.validations_without_best >= patience

    def add_weights(
        self, iteration: int, now: Mapping[str, float], at_start: Mapping[str, float], growth: float
    ) -> None:
        """Check the weights for a blow-up. `now` and `at_start` come from `largest_values`."""
        at_start = dict.fromkeys(now, 0.0) | dict(at_start)  # a slot starts at zero
        blown = [
            name
            for name, value in now.items()
            if math.isfinite(at_start[name])
            and not (math.isfinite(value) and value <= growth * max(at_start[name], 1))
        ]
        if not blown:
            self.blow_up, self.weights_good_at = None, iteration
            return
        name = max(blown, key=lambda name: math.inf if math.isnan(now[name]) else now[name])
        self.blow_up = (
            f"The weights have blown up: the largest value of {name} went from "
            f"{at_start[name]:.3g} to {now[name]:.3g}."
        )

    def trouble(self, iteration: int) -> str | None:
        """What is wrong with the run, if anything."""
        if self.blow_up:
            return self.blow_up
        if self._is_validation_bad():
            return _rise("validation", self.validation, self.best_validation)
        # A current validation is less noisy than the training loss, so it takes precedence.
        if self._is_loss_bad() and self.validated_at != iteration:
            return _rise("training", self._mean_loss(), self.best_loss)
        return None

    def has_diverged(self, iteration: int, may_overfit: bool) -> bool:
        """Whether the trouble is more than noise, or the overfitting that early stopping ends."""
        if self.blow_up or not self.trouble(iteration):
            return bool(self.blow_up)
        if not self._is_validation_bad():
            return _has_lost_its_gain(self._mean_loss(), self.best_loss, self.first_loss)
        if may_overfit and math.isfinite(self.validation) and not self._is_loss_bad():
            return False
        return _has_lost_its_gain(self.validation, self.best_validation, self.first_validation)

    def last_good_iteration(self) -> int:
        # The weights and the training loss tell more exactly than a validation when it went wrong.
        if self.blow_up:
            return min(self.loss_good_at, self.weights_good_at)
        rose_first = self._is_loss_bad() and self.loss_good_at < (self.validated_at or 0)
        if self._is_validation_bad() and not rose_first:
            return min(self.loss_good_at, self.validation_good_at)
        return self.loss_good_at

    def _mean_loss(self) -> float:
        finite = list(filter(math.isfinite, self.recent_losses)) or [math.nan]
        return sum(finite) / len(finite)

    def _is_loss_bad(self) -> bool:
        """A mean can be high from hard rows alone, so the window's later half must all be high."""
        judged = (self._mean_loss(), *self.recent_losses[len(self.recent_losses) // 2 :])
        return bool(self.recent_losses) and all(
            _is_well_above(loss, self.best_loss, _TRAINING_MARGIN) for loss in judged
        )

    def _is_validation_bad(self) -> bool:
        # If the validation loss was never finite, the validation set is at fault, not the run.
        return math.isfinite(self.best_validation) and _is_well_above(
            self.validation, self.best_validation, _VALIDATION_MARGIN
        )


def _is_well_above(loss: float, best: float, margin: float) -> bool:
    return not (math.isfinite(loss) and loss <= best + _SHARE * abs(best) + margin)


def _has_lost_its_gain(loss: float, best: float, first: float | None) -> bool:
    """Layouts 1 and 2 did not save the first loss."""
    return first is None or not loss - best < _LOST_SHARE * (first - best)


def _rise(kind: str, loss: float, best: float) -> str:
    if not math.isfinite(loss):
        return f"The {kind} loss is not finite."
    return f"The {kind} loss is {loss:.3f}, well above its best of {best:.3f}."
