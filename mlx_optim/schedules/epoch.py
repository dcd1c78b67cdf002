"""The schedulers that assign to an optimizer from the host, once an epoch, as PyTorch's do."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import mlx.core as mx

from mlx_optim.errors import BuildError
from mlx_optim.options import checks
from mlx_optim.options.checks import Choice, Number, count, list_of, non_negative, optional
from mlx_optim.schedules.base import Count, NonNegative
from mlx_optim.schedules.driven import LEARNING_RATE, DrivenOption
from mlx_optim.schedules.stateful import Stateful, with_settings


@dataclass(eq=False, repr=False)
class EpochScheduler(Stateful, ABC):
    """Drives one option of an optimizer. Call `step` after each epoch, outside `mx.compile`.

    The scheduler reads the option's value, so it synchronises with the device. A learning rate's
    schedule keeps running, multiplied by a factor. Loading a state also restores the option's
    saved value or that factor, if the scheduler had assigned it before the save.
    """

    _PROGRESS: ClassVar = {
        "epoch": count,
        "value": optional(non_negative),
        "schedule_factor": optional(non_negative),
    }
    _OPTIONAL: ClassVar[tuple[str, ...]] = ("schedule_factor",)

    optimizer: Any
    option = LEARNING_RATE

    def __post_init__(self) -> None:
        super().__post_init__()
        self._driven = DrivenOption(self.optimizer, self.option)
        self.epoch = 0
        self._has_assigned = False

    @abstractmethod
    def step(self, metric: mx.array | float | None = None) -> None:
        """Ends an epoch. Only `ReduceOnPlateau` looks at `metric`."""

    @property
    def value(self) -> float | None:
        """The option's present value, or None until this scheduler has assigned one."""
        return self._driven.first() if self._has_assigned else None

    @property
    def _schedule_factor(self) -> float | None:
        return self._driven.factor() if self._has_assigned and self._driven.is_scheduled() else None

    def _take_over(self) -> None:
        """An option that cannot be driven fails now, not hours into the run."""
        self._read()
        self._driven.check()
        self._driven.tie_unless_scheduled()

    def _read(self) -> float:
        """What the scheduler drives: the option's value, or the factor of its schedule."""
        return self._driven.factor() if self._driven.is_scheduled() else self._driven.first()

    def _restore(self, fields: dict[str, Any]) -> None:
        value, factor = fields.pop("value"), fields.pop("schedule_factor")
        if factor is not None:
            self._driven.rescale(factor, fields.get("min_lr"))
        elif value is not None and value != self._driven.first():
            self._driven.assign(value)
        self._has_assigned = value is not None
        super()._restore(fields)


class NoScheduler(EpochScheduler):
    """Counts epochs and leaves the optimizer alone."""

    def step(self, metric: mx.array | float | None = None) -> None:
        self.epoch += 1


class _ScaledLearningRate(EpochScheduler):
    """Sets the learning rate to `base_rate · _scale(epoch)`, in float64 to avoid rounding drift."""

    _PROGRESS: ClassVar = {**EpochScheduler._PROGRESS, "base_rate": non_negative}

    def __post_init__(self) -> None:
        super().__post_init__()
        self._take_over()
        self.base_rate = self._read()

    @abstractmethod
    def _scale(self, epoch: int) -> float:
        """The learning rate in this epoch, as a multiple of the initial one."""

    def step(self, metric: mx.array | float | None = None) -> None:
        base_rate, scale, rate = self.base_rate, self._scale(self.epoch), self._read()
        # As in PyTorch, continue from a learning rate that other code assigned.
        if scale and not math.isclose(rate, base_rate * scale, rel_tol=1e-6, abs_tol=1e-37):
            base_rate = rate / scale
        assign = self._driven.rescale if self._driven.is_scheduled() else self._driven.assign
        assign(base_rate * self._scale(self.epoch + 1))
        self.base_rate, self._has_assigned = base_rate, True
        self.epoch += 1


@with_settings
class LinearScheduler(_ScaledLearningRate):
    """`LinearLR` from the optimizer's learning rate down to 0, where it stays."""

    max_epochs: Count

    def _scale(self, epoch: int) -> float:
        return max(1 - epoch / self.max_epochs, 0.0)


@with_settings
class CosineScheduler(_ScaledLearningRate):
    """`CosineAnnealingLR`, which rises again after `max_epochs`."""

    max_epochs: Count

    def _scale(self, epoch: int) -> float:
        return (1 + math.cos(math.pi * epoch / self.max_epochs)) / 2


@with_settings
class StepScheduler(_ScaledLearningRate):
    """`StepLR`."""

    step_size: Count
    gamma: NonNegative = 0.1

    def _scale(self, epoch: int) -> float:
        return self.gamma ** (epoch // self.step_size)


@with_settings
class ExponentialScheduler(_ScaledLearningRate):
    """`ExponentialLR`."""

    gamma: NonNegative

    def _scale(self, epoch: int) -> float:
        return self.gamma**epoch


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


@with_settings
class ReduceOnPlateau(EpochScheduler):
    """Multiplies an option by `factor` after more than `patience` epochs without improvement.

    The values match PyTorch's `ReduceLROnPlateau`. It runs on the host and synchronises:
    call `step(metric)` once an epoch, outside `mx.compile`.

    Args:
        mode: "min" if a lower metric is better, "max" if a higher one is.
        patience: How many bad epochs in a row are tolerated. A non-finite metric is a bad epoch.
        threshold: By how much a metric must beat the best so far.
        threshold_mode: "rel" if `threshold` is a fraction of the best, "abs" if a difference.
        cooldown: How many epochs after a reduction do not count as bad.
        min_lr: The floor of the option.
        eps: A reduction of this size or less is not made, be it of a value or a schedule's factor.
        option: The numeric option to lower.
    """

    mode: Annotated[str, Choice(("min", "max"))] = "min"
    factor: Annotated[float, Number(0, 1, "()")] = 0.1
    patience: int = 10
    threshold: NonNegative = 1e-4
    threshold_mode: Annotated[str, Choice(("rel", "abs"))] = "rel"
    cooldown: int = 0
    min_lr: NonNegative = 0.0
    eps: NonNegative = 1e-8
    option: Annotated[str, lambda _, name: LEARNING_RATE if name == "lr" else str(name)] = "lr"

    _PROGRESS: ClassVar = {
        **EpochScheduler._PROGRESS,
        "best": optional(_finite_metric),
        "bad_epochs": count,
        "cooldown_left": count,
        "uneven_values": optional(list_of(list_of(non_negative))),
    }
    _OPTIONAL = (*EpochScheduler._OPTIONAL, "uneven_values")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.best: float | None = None
        self.bad_epochs = 0
        self.cooldown_left = 0
        self._is_uneven = False
        self._take_over()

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

    @property
    def _uneven_values(self) -> list[list[float]] | None:
        """All parts and groups stay proportional to `value`, until `min_lr` or `eps` stops some."""
        is_needed = self._is_uneven and not self._driven.is_scheduled()
        return self._driven.values() if is_needed else None

    def _improves(self, metric: float) -> bool:
        if not math.isfinite(metric):
            return False
        if self.best is None:
            return True
        margin = self.threshold * (self.best if self.threshold_mode == "rel" else 1)
        return metric < self.best - margin if self.mode == "min" else metric > self.best + margin

    def _reduce(self) -> None:
        if self._driven.is_scheduled():
            if (factor := self._driven.factor()) * (1 - self.factor) > self.eps:
                self._driven.rescale(factor * self.factor, self.min_lr)
                self._has_assigned = True
            return
        factors = set()

        def lowered(old: float) -> float:
            new = max(old * self.factor, self.min_lr)
            new = new if old - new > self.eps else old
            factors.add(round(new / old, 9) if old else 1.0)
            return new

        self._has_assigned |= self._driven.lower(lowered)
        self._is_uneven |= len(factors) > 1

    def _restore(self, fields: dict[str, Any]) -> None:
        if fields["option"] != self.option:
            raise BuildError(f"the saved option is {fields['option']!r}, not {self.option!r}.")
        if (values := fields.pop("uneven_values")) is not None:
            self._driven.restore(values)
        super()._restore(fields)
        self._is_uneven = values is not None


_SCHEDULERS: dict[str, type[EpochScheduler]] = {
    "none": NoScheduler,
    "linear": LinearScheduler,
    "cosine": CosineScheduler,
    "exponential": ExponentialScheduler,
    "step": StepScheduler,
    "plateau": ReduceOnPlateau,
}


def get_scheduler(
    name: str | None, optimizer: Any, scheduler_config: Mapping[str, Any] | None = None
) -> EpochScheduler:
    """A scheduler whose `step(metric=None)`, once an epoch, sets the learning rate as in PyTorch.

    It runs on the host and synchronises. In epoch `e`, the initial learning rate is multiplied by:

        none         1
        linear       max(1 − e/max_epochs, 0)
        cosine       (1 + cos(πe/max_epochs))/2
        exponential  gamma^e
        step         gamma^⌊e/step_size⌋, where gamma defaults to 0.1
        plateau      see `ReduceOnPlateau`, whose options it takes

    One config may serve all of them: the keys of the other schedulers are ignored, and so are
    values of None. A key that no scheduler has is a `BuildError`. Values may be strings.
    """
    name = Choice(tuple(_SCHEDULERS))("The scheduler's name", name)
    config = {} if scheduler_config is None else scheduler_config
    if not isinstance(config, Mapping):
        raise BuildError(f"scheduler_config must be a dict, but is {config!r}.")
    every_setting = [key for each in _SCHEDULERS.values() for key in each._SETTINGS]
    checks.reject_unknown("get_scheduler", config, every_setting)
    kind = _SCHEDULERS[name]
    settings = {key: config[key] for key in kind._SETTINGS if config.get(key) is not None}
    for key in kind._SETTINGS:
        if key not in settings and not hasattr(kind, key):
            raise BuildError(f"The {name} scheduler needs {key!r} in scheduler_config.")
    return kind(optimizer, **settings)
