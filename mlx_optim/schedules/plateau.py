"""Lowering an option when a metric stops improving."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import mlx.core as mx

from mlx_optim.errors import BuildError
from mlx_optim.options.checks import Check, Choice, Number, count, non_negative, optional
from mlx_optim.schedules.driver import EpochScheduler

__all__ = ["ReduceOnPlateau"]

_MODE = Choice(("min", "max"))
_THRESHOLD_MODE = Choice(("rel", "abs"))
_FACTOR = Number(0, 1, "()")
_UNEVEN = "uneven_values"


def _metric(name: str, value: Any) -> float:
    """Accept any number, even NaN or infinity: a diverging loss must not stop the scheduler."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise BuildError(f"{name} must be one number, but is {value!r}.") from error


def _finite_metric(name: str, value: Any) -> float:
    if not math.isfinite(number := _metric(name, value)):
        raise BuildError(f"{name} must be finite, but is {value!r}.")
    return number


def _table(name: str, value: Any) -> list[list[float]]:
    if not (isinstance(value, list) and all(isinstance(row, list) for row in value)):
        raise BuildError(f"{name} must be a list of lists, but is {value!r}.")
    return [[non_negative(name, number) for number in row] for row in value]


class ReduceOnPlateau(EpochScheduler):
    """Multiplies an option by `factor` after more than `patience` epochs without improvement.

    The values match PyTorch's `ReduceLROnPlateau`. It runs on the host and synchronises:
    call `step(metric)` once an epoch, outside `mx.compile`.

    Args:
        optimizer: The optimizer to drive.
        mode: "min" if a lower metric is better, "max" if a higher one is.
        factor: What a reduction multiplies by.
        patience: How many bad epochs in a row are tolerated. A non-finite metric is a bad epoch.
        threshold: By how much a metric must beat the best so far.
        threshold_mode: "rel" if `threshold` is a fraction of the best, "abs" if a difference.
        cooldown: How many epochs after a reduction do not count as bad.
        min_lr: The floor of the option.
        eps: A reduction of this size or less is not made.
        option: The numeric option to lower.
    """

    _SETTINGS: ClassVar[dict[str, Check]] = {
        "mode": _MODE,
        "factor": _FACTOR,
        "patience": count,
        "threshold": non_negative,
        "threshold_mode": _THRESHOLD_MODE,
        "cooldown": count,
        "min_lr": non_negative,
        "eps": non_negative,
        "option": lambda name, value: value,
    }
    _PROGRESS: ClassVar[dict[str, Check]] = {
        **EpochScheduler._PROGRESS,
        "best": optional(_finite_metric),
        "bad_epochs": count,
        "cooldown_left": count,
        _UNEVEN: optional(_table),
    }

    def __init__(
        self,
        optimizer: Any,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float = 0.0,
        eps: float = 1e-8,
        option: str = "lr",
    ) -> None:
        super().__init__(optimizer, option)
        self.mode = _MODE("mode", mode)
        self.factor = _FACTOR("factor", factor)
        self.patience: int = count("patience", patience)
        self.threshold = non_negative("threshold", threshold)
        self.threshold_mode = _THRESHOLD_MODE("threshold_mode", threshold_mode)
        self.cooldown: int = count("cooldown", cooldown)
        self.min_lr = non_negative("min_lr", min_lr)
        self.eps = non_negative("eps", eps)
        self.best: float | None = None
        self.bad_epochs = 0
        self.cooldown_left = 0
        self._is_uneven = False
        self._read()  # An option that cannot be driven fails now, not hours into the run.
        self._rates.tie_unless_scheduled()

    def step(self, metric: mx.array | float | None = None) -> None:
        """Ends an epoch with its `metric`, and lowers the option if patience has run out."""
        latest = _metric("The metric of ReduceOnPlateau.step", metric)
        if improved := self._improves(latest):
            self.best = latest
        if improved or self.cooldown_left:
            self.bad_epochs = 0
            self.cooldown_left = max(self.cooldown_left - 1, 0)
        elif self.bad_epochs < self.patience:
            self.bad_epochs += 1
        else:
            self._reduce()
            self.bad_epochs = 0
            self.cooldown_left = self.cooldown
        self.epoch += 1

    def state_dict(self) -> dict[str, Any]:
        """The settings and the progress, as values that strict JSON can hold."""
        # All parts and groups stay proportional to `value`, until `min_lr` or `eps` stops some.
        return super().state_dict() | ({_UNEVEN: self._rates.values()} if self._is_uneven else {})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restores settings and progress, or raises `CheckpointError` and changes nothing."""
        is_mapping = isinstance(state_dict, Mapping)
        super().load_state_dict({_UNEVEN: None, **state_dict} if is_mapping else state_dict)

    def _values(self, names: Iterable[str]) -> dict[str, Any]:
        return super()._values(name for name in names if name != _UNEVEN)

    def _improves(self, metric: float) -> bool:
        if not math.isfinite(metric):
            return False
        if self.best is None:
            return True
        margin = self.threshold * (self.best if self.threshold_mode == "rel" else 1)
        return metric < self.best - margin if self.mode == "min" else metric > self.best + margin

    def _reduce(self) -> None:
        factors = set()

        def lowered(old: float) -> float:
            new = max(old * self.factor, self.min_lr)
            new = new if old - new > self.eps else old
            factors.add(round(new / old, 9) if old else 1.0)
            return new

        if lowered(first := self._read()) != first:
            self._rates.warn_of_running_schedules(type(self).__name__)
        self._has_assigned |= self._rates.lower(lowered)
        self._is_uneven |= len(factors) > 1

    def _restore(self, fields: dict[str, Any]) -> None:
        if fields["option"] != self.option:
            raise BuildError(f"the saved option is {fields['option']!r}, not {self.option!r}.")
        if (values := fields.pop(_UNEVEN)) is not None:
            self._rates.restore(values)
        super()._restore(fields)
        self._is_uneven = values is not None
