"""PyTorch's once-an-epoch schedulers, by name."""

import inspect
import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import mlx.core as mx

from mlx_optim.errors import BuildError
from mlx_optim.options.checks import (
    Check,
    Choice,
    checked,
    non_negative,
    positive_count,
    reject_unknown,
)
from mlx_optim.schedules.driver import EpochScheduler
from mlx_optim.schedules.plateau import ReduceOnPlateau

__all__ = ["get_scheduler"]


class NoScheduler(EpochScheduler):
    """Counts epochs and leaves the optimizer alone, so a schedule on it keeps running."""

    def step(self, metric: mx.array | float | None = None) -> None:
        self.epoch += 1


class _ScaledLearningRate(EpochScheduler):
    """Sets the learning rate to `base_rate · _scale(epoch)`, in float64 to avoid rounding drift."""

    _PROGRESS: ClassVar[dict[str, Check]] = {**EpochScheduler._PROGRESS, "base_rate": non_negative}

    def __init__(self, optimizer: Any, **settings: Any) -> None:
        super().__init__(optimizer)
        vars(self).update(checked(settings, self._SETTINGS))
        self.base_rate = self._read()
        self._rates.tie_unless_scheduled()

    @abstractmethod
    def _scale(self, epoch: int) -> float:
        """The learning rate in this epoch, as a multiple of the initial one."""

    def step(self, metric: mx.array | float | None = None) -> None:
        base_rate, scale, rate = self.base_rate, self._scale(self.epoch), self._read()
        # As in PyTorch, continue from a learning rate that other code assigned.
        if scale and not math.isclose(rate, base_rate * scale, rel_tol=1e-6, abs_tol=1e-37):
            base_rate = rate / scale
        self._rates.warn_of_running_schedules(type(self).__name__)
        self._assign(base_rate * self._scale(self.epoch + 1))
        self.base_rate = base_rate
        self.epoch += 1


class _UpToMaxEpochs(_ScaledLearningRate):
    _SETTINGS: ClassVar[dict[str, Check]] = {"max_epochs": positive_count}
    max_epochs: int

    def __init__(self, optimizer: Any, max_epochs: int) -> None:
        super().__init__(optimizer, max_epochs=max_epochs)


class LinearScheduler(_UpToMaxEpochs):
    """`LinearLR` from the optimizer's learning rate down to 0, where it stays."""

    def _scale(self, epoch: int) -> float:
        return max(1 - epoch / self.max_epochs, 0.0)


class CosineScheduler(_UpToMaxEpochs):
    """`CosineAnnealingLR`, which rises again after `max_epochs`."""

    def _scale(self, epoch: int) -> float:
        return (1 + math.cos(math.pi * epoch / self.max_epochs)) / 2


class StepScheduler(_ScaledLearningRate):
    """`StepLR`."""

    _SETTINGS: ClassVar[dict[str, Check]] = {"step_size": positive_count, "gamma": non_negative}
    step_size: int
    gamma: float

    def __init__(self, optimizer: Any, step_size: int, gamma: float = 0.1) -> None:
        super().__init__(optimizer, step_size=step_size, gamma=gamma)

    def _scale(self, epoch: int) -> float:
        return self.gamma ** (epoch // self.step_size)


class ExponentialScheduler(_ScaledLearningRate):
    """`ExponentialLR`."""

    _SETTINGS: ClassVar[dict[str, Check]] = {"gamma": non_negative}
    gamma: float

    def __init__(self, optimizer: Any, gamma: float) -> None:
        super().__init__(optimizer, gamma=gamma)

    def _scale(self, epoch: int) -> float:
        return self.gamma**epoch


_SCHEDULERS: dict[str, type[EpochScheduler]] = {
    "none": NoScheduler,
    "linear": LinearScheduler,
    "cosine": CosineScheduler,
    "exponential": ExponentialScheduler,
    "step": StepScheduler,
    "plateau": ReduceOnPlateau,
}
_ALL_SETTINGS = {k: check for kind in _SCHEDULERS.values() for k, check in kind._SETTINGS.items()}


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
    reject_unknown("get_scheduler", config, _ALL_SETTINGS)

    kind = _SCHEDULERS[name]
    settings = {key: config[key] for key in kind._SETTINGS if config.get(key) is not None}
    parameters = inspect.signature(kind).parameters
    for key in kind._SETTINGS:
        if key not in settings and parameters[key].default is inspect.Parameter.empty:
            raise BuildError(f"The {name} scheduler needs {key!r} in scheduler_config.")
    return kind(optimizer, **settings)
