"""Schedulers for any scalar of a training loop, such as the weight of a loss term."""

import math
import warnings
from abc import ABC, abstractmethod
from copy import deepcopy
from types import ModuleType
from typing import Any, ClassVar

import mlx.core as mx

from mlx_optim.errors import BuildError
from mlx_optim.options.checks import Check, checked, count, finite, optional, positive
from mlx_optim.options.scalars import read
from mlx_optim.schedules.shapes import blend
from mlx_optim.schedules.stateful import Stateful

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


class _Transition(ScalarScheduler):
    """`start_value + (end_value − start_value)·f(x)`, with x going from 0 to 1 between the epochs.

    `step()` and `get_value()` count epochs on the host. The object is also a schedule: called with
    a step, it is a pure function of that step, and ignores the epoch count and the hard value.
    """

    _SETTINGS: ClassVar[dict[str, Check]] = {
        "start_value": finite,
        "start_epoch": count,
        "end_value": finite,
        "end_epoch": count,
    }
    _PROGRESS: ClassVar[dict[str, Check]] = {"epoch": count, "hard_value": optional(finite)}

    start_value: float
    start_epoch: int
    end_value: float
    end_epoch: int
    _used_as_schedule = False

    def __init__(
        self, start_value: float, start_epoch: int, end_value: float, end_epoch: int
    ) -> None:
        settings = zip(self._SETTINGS, (start_value, start_epoch, end_value, end_epoch))
        self._restore(checked(dict(settings), self._SETTINGS))
        self.epoch = 0
        self.hard_value: float | None = None

    @abstractmethod
    def _shape(self, x: Any, ops: ModuleType) -> Any:
        """f(x), for a float with `ops=math` and for an array with `ops=mx`."""

    def step(self) -> None:
        """Moves on by one epoch."""
        self.epoch += 1

    def get_value(self) -> float:
        """The hard value if one is set, or else the value in the current epoch."""
        if self.hard_value is not None:
            return self.hard_value
        if self.epoch >= self.end_epoch:
            return self.end_value
        x = max(self.epoch - self.start_epoch, 0) / self._length
        return self.start_value + (self.end_value - self.start_value) * float(self._shape(x, math))

    def set_hard_value(self, value: float | None) -> None:
        """Makes `get_value()` return `value`, until `reset()` or `set_hard_value(None)`.

        An optimizer that uses this object as a schedule ignores the hard value, compiled or not,
        and a warning says so. To fix an optimizer's option, assign it: `optimizer.lr = value`.
        """
        self.hard_value = optional(finite)("value", value)
        self._warn_of_unseen_hard_value()

    def reset(self) -> None:
        """Goes back to epoch 0, and drops the hard value."""
        self.epoch, self.hard_value = 0, None

    def __call__(self, step: mx.array | float) -> mx.array:
        if isinstance(step, mx.array):
            self._used_as_schedule = True
            self._warn_of_unseen_hard_value()
        return read(self._formula, step)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Transition) and self.state_dict() == other.state_dict()

    def __hash__(self) -> int:
        return hash(repr(self))

    @property
    def _length(self) -> float:
        return float(max(self.end_epoch - self.start_epoch, 1))

    def _formula(self, step: mx.array) -> mx.array:
        if self.start_epoch == self.end_epoch:
            return mx.where(step < self.end_epoch, self.start_value, self.end_value)
        x = mx.maximum(step - self.start_epoch, 0) / self._length
        return blend(x, self.start_value, self.end_value, lambda x: self._shape(x, mx))

    def _restore(self, fields: dict[str, Any]) -> None:
        if fields["end_epoch"] < fields["start_epoch"]:
            raise BuildError(
                f"end_epoch must be at least start_epoch ({fields['start_epoch']}), "
                f"but is {fields['end_epoch']}."
            )
        if self._used_as_schedule and any(fields[k] != getattr(self, k) for k in self._SETTINGS):
            warnings.warn(
                f"The saved state changes the settings of {self!r}, which is in use as a schedule. "
                "A step that is already compiled keeps the old ones.",
                stacklevel=3,
            )
        super()._restore(fields)

    def _warn_of_unseen_hard_value(self) -> None:
        if self._used_as_schedule and self.hard_value is not None:
            warnings.warn(
                f"{self!r} is in use as a schedule, where its hard value has no effect. "
                f"Assign the option instead, as in `optimizer.lr = {self.hard_value}`.",
                stacklevel=3,
            )


class LinearScalarScheduler(_Transition):
    """From `start_value` at `start_epoch` to `end_value` at `end_epoch` along `f(x) = x`."""

    def _shape(self, x: Any, ops: ModuleType) -> Any:
        return x


class PowerGrowthScalarScheduler(_Transition):
    """From `start_value` at `start_epoch` to `end_value` at `end_epoch` along `f(x) = x^power`."""

    _SETTINGS: ClassVar[dict[str, Check]] = {**_Transition._SETTINGS, "power": positive}

    def __init__(
        self,
        start_value: float,
        start_epoch: int,
        end_value: float,
        end_epoch: int,
        power: float = 1.0,
    ) -> None:
        super().__init__(start_value, start_epoch, end_value, end_epoch)
        self.power = positive("power", power)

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
