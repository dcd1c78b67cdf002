"""Detects that a run has diverged, and tracks its last good iteration."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

_WINDOW = 10
"""The training loss is judged by its mean over this many iterations."""
_GROWTH = 10
"""A tensor has blown up at this multiple of its largest starting value, or of 1 if that is more."""
_RATIO, _VALIDATION_MARGIN, _TRAINING_MARGIN = 1.1, 0.3, 1.0
"""A loss is well above its best if it exceeds `_RATIO * best` plus a margin for noise."""


def largest_values(weights: Mapping[str, mx.array]) -> dict[str, float]:
    """Return each tensor's largest magnitude over all ranks, without `mx.abs`, which copies."""
    ends = {name: mx.maximum(x.max(), -x.min()) for name, x in weights.items() if x.size}
    mx.eval(own := mx.stack([end.astype(mx.float32) for end in ends.values()]))
    largest: Any = mx.distributed.all_gather(own[None], stream=mx.cpu).abs().max(axis=0).tolist()
    return dict(zip(ends, largest))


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

    def add_loss(self, iteration: int, loss: float) -> None:
        self.recent_losses = [*self.recent_losses, loss][-_WINDOW:]
        self.best_loss = min(self.best_loss, self._mean_loss())
        if not (self._is_loss_bad() or _is_well_above(loss, self.best_loss, _TRAINING_MARGIN)):
            self.loss_good_at = iteration - 1  # an iteration's loss comes before its update

    def add_validation(self, iteration: int, loss: float) -> None:
        self.validation, self.validated_at = loss, iteration
        self.best_validation = min(self.best_validation, loss)
        if not self._is_validation_bad():
            self.validation_good_at = iteration

    def add_weights(
        self, iteration: int, now: Mapping[str, float], at_start: Mapping[str, float]
    ) -> None:
        """Check the weights for a blow-up. `now` and `at_start` come from `largest_values`."""
        blown = [
            name
            for name, value in now.items()
            if math.isfinite(at_start[name]) and not value <= _GROWTH * max(at_start[name], 1)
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
        is_validated = self.validated_at is not None and iteration - self.validated_at <= 1
        if self._is_loss_bad() and not is_validated:
            return _rise("training", self._mean_loss(), self.best_loss)
        return None

    def last_good_iteration(self) -> int:
        limits = [self.loss_good_at]
        if self.blow_up:
            limits.append(self.weights_good_at)
        # If the training loss rose first, that tells more exactly when the run went wrong.
        rose_first = self._is_loss_bad() and self.loss_good_at < (self.validated_at or 0)
        if self._is_validation_bad() and not rose_first:
            limits.append(self.validation_good_at)
        return min(limits)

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
    return not (math.isfinite(loss) and loss <= _RATIO * best + margin)


def _rise(kind: str, loss: float, best: float) -> str:
    if not math.isfinite(loss):
        return f"The {kind} loss is not finite."
    return f"The {kind} loss is {loss:.3f}, well above its best of {best:.3f}."
