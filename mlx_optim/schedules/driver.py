"""The base of the schedulers that assign to an optimizer from the host, once an epoch."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, ClassVar

import mlx.core as mx

from mlx_optim.options.checks import Check, count, non_negative, optional
from mlx_optim.schedules.rates import Rates
from mlx_optim.schedules.stateful import Stateful

__all__ = ["EpochScheduler"]


class EpochScheduler(Stateful, ABC):
    """Drives one option of an optimizer. Call `step` after each epoch, outside `mx.compile`.

    The scheduler reads the option's value, so it synchronises with the device. Loading a state
    also restores the option's saved value, if the scheduler had assigned it before the save.
    """

    _PROGRESS: ClassVar[dict[str, Check]] = {"epoch": count, "value": optional(non_negative)}

    def __init__(self, optimizer: Any, option: str = "lr") -> None:
        self.optimizer = optimizer
        self.option = "learning_rate" if option == "lr" else str(option)
        self.epoch = 0
        self._has_assigned = False

    @cached_property
    def _rates(self) -> Rates:
        return Rates(self.optimizer, self.option)

    @abstractmethod
    def step(self, metric: mx.array | float | None = None) -> None:
        """Ends an epoch. Only `ReduceOnPlateau` looks at `metric`."""

    @property
    def value(self) -> float | None:
        """The option's present value, or None until this scheduler has assigned one."""
        return self._read() if self._has_assigned else None

    def _read(self) -> float:
        return self._rates.first()

    def _assign(self, value: float) -> None:
        self._rates.assign(value)
        self._has_assigned = True

    def _restore(self, fields: dict[str, Any]) -> None:
        value = fields.pop("value")
        if value is not None and value != self._read():
            self._assign(value)
        self._has_assigned = value is not None
        super()._restore(fields)
