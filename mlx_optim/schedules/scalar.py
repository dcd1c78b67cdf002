"""Schedulers for any scalar of a training loop, such as the weight of a loss term."""

import math
from abc import ABC, abstractmethod
from copy import deepcopy
from types import ModuleType
from typing import Any, ClassVar

import mlx.core as mx

from mlx_optim.errors import BuildError
from mlx_optim.options.checks import Check, Integer, count, finite, optional
from mlx_optim.options.scalars import read
from mlx_optim.schedules.base import Positive
from mlx_optim.schedules.shapes import blend
from mlx_optim.schedules.stateful import Stateful, with_settings

__all__ = [
    "CosineScalarScheduler",
    "LinearScalarScheduler",
    "PowerGrowthScalarScheduler",
    "ScalarScheduler",
    "SineScalarScheduler",
]


class ScalarScheduler(Stateful, ABC):
    """A number that changes as `step()` is called. Subclass it for a rule of your own.

    `state_dict` copies every attribute. Override it if JSON cannot hold one of them.
    """

    @abstractmethod
    def step(self) -> None:
        """Moves on by one epoch."""

    @abstractmethod
    def get_value(self) -> float:
        """The value in the current epoch."""

    @abstractmethod
    def reset(self) -> None:
        """Goes back to the state after construction."""

    def _fields(self) -> dict[str, Check]:
        return super()._fields() or dict.fromkeys(vars(self), lambda _, value: deepcopy(value))


@with_settings
class _Transition(ScalarScheduler):
    """`start_value + (end_value − start_value)·f(x)`, with x going from 0 to 1 between the epochs.

    `step()` and `get_value()` count epochs on the host. The object is also a schedule: called with
    a step, it is a pure function of that step, so it ignores the epoch count and can have no
    hard value.
    """

    _PROGRESS: ClassVar = {"epoch": count, "hard_value": optional(finite)}

    start_value: float
    start_epoch: int
    end_value: float
    end_epoch: int
    _used_as_schedule = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._restore(self._values(self._SETTINGS))
        self.epoch = 0
        self.hard_value: float | None = None

    @abstractmethod
    def _shape(self, x: Any, ops: ModuleType) -> Any:
        """f(x), for a float with `ops=math` and for an array with `ops=mx`."""

    def step(self) -> None:
        self.epoch += 1

    def get_value(self) -> float:
        """The hard value if one is set, or else the value in the current epoch."""
        if self.hard_value is not None:
            return self.hard_value
        if self.epoch >= self.end_epoch:
            return self.end_value
        x = max(self.epoch - self.start_epoch, 0) / max(self.end_epoch - self.start_epoch, 1)
        return self.start_value + (self.end_value - self.start_value) * float(self._shape(x, math))

    def set_hard_value(self, value: float | None) -> None:
        """Makes `get_value()` return `value`, until `reset()` or `set_hard_value(None)`.

        An object that serves as a schedule takes none. Assign the optimizer's option instead.
        """
        value = optional(finite)("value", value)
        if self._used_as_schedule:
            self._refuse_hard_value(value)
        self.hard_value = value

    def reset(self) -> None:
        """Goes back to epoch 0, and drops the hard value."""
        self.epoch, self.hard_value = 0, None

    def __call__(self, step: mx.array | float) -> mx.array:
        if isinstance(step, mx.array) and step.ndim == 0 and not self._used_as_schedule:
            self._refuse_hard_value(self.hard_value)
            self._used_as_schedule = True
        return read(self._formula, step)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Transition) and self.state_dict() == other.state_dict()

    def __hash__(self) -> int:
        return hash(repr(self))

    def _formula(self, step: mx.array) -> mx.array:
        if self.start_epoch == self.end_epoch:
            return mx.where(step < self.end_epoch, self.start_value, self.end_value)
        x = mx.maximum(step - self.start_epoch, 0) / float(self.end_epoch - self.start_epoch)
        return blend(x, self.start_value, self.end_value, lambda x: self._shape(x, mx))

    def _restore(self, fields: dict[str, Any]) -> None:
        Integer(fields["start_epoch"])("end_epoch, which follows start_epoch,", fields["end_epoch"])
        if self._used_as_schedule and any(fields[k] != getattr(self, k) for k in self._SETTINGS):
            raise BuildError(f"it has other settings than {self!r}, which serves as a schedule.")
        super()._restore(fields)

    def _refuse_hard_value(self, value: float | None) -> None:
        if value is not None:
            raise BuildError(
                f"{self!r} serves as a schedule, where a hard value would have no effect. "
                f"Assign the option instead, as in `optimizer.lr = {value}`."
            )


class LinearScalarScheduler(_Transition):
    """From `start_value` at `start_epoch` to `end_value` at `end_epoch` along `f(x) = x`."""

    def _shape(self, x: Any, ops: ModuleType) -> Any:
        return x


@with_settings
class PowerGrowthScalarScheduler(_Transition):
    """From `start_value` at `start_epoch` to `end_value` at `end_epoch` along `f(x) = x^power`."""

    power: Positive = 1.0

    def _shape(self, x: Any, ops: ModuleType) -> Any:
        return x**self.power


class SineScalarScheduler(_Transition):
    """From `start_value` at `start_epoch` to `end_value` at `end_epoch` along `sin(πx/2)`."""

    def _shape(self, x: Any, ops: ModuleType) -> Any:
        return ops.sin(math.pi / 2 * x)


class CosineScalarScheduler(_Transition):
    """From `start_value` at `start_epoch` to `end_value` at `end_epoch` along `(1 − cos πx)/2`."""

    def _shape(self, x: Any, ops: ModuleType) -> Any:
        return ops.sin(math.pi / 2 * x) ** 2
