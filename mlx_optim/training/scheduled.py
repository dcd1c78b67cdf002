"""kospeech's optimizer wrapper: clipping, and a scheduler that lasts for a given period."""

import warnings
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, ClassVar

import mlx.core as mx

from mlx_optim.core.composite import check_optimizer
from mlx_optim.core.diagnosis import Diagnosis
from mlx_optim.core.updatable import Updatable
from mlx_optim.errors import BuildError, CheckpointError, GradientError
from mlx_optim.options import checks
from mlx_optim.options.checks import count, optional, positive_count
from mlx_optim.options.scalars import Schedule, as_schedule, is_scaled
from mlx_optim.quirks.tracing import is_placeholder
from mlx_optim.schedules import EpochScheduler, ReduceOnPlateau
from mlx_optim.schedules.rates import Rates
from mlx_optim.schedules.stateful import Stateful
from mlx_optim.training.driver_options import add_driver_options, averaged, flush
from mlx_optim.transforms import clip_by_global_norm
from mlx_optim.tree.paths import Tree

__all__ = ["ScheduledOptimizer"]


@dataclass(frozen=True)
class _Window:
    """A schedule that begins at optimizer step `start`, and is constant after `period` steps."""

    schedule: Schedule
    start: int = field(repr=False)
    period: int | None = field(repr=False)

    def __call__(self, step: mx.array) -> mx.array | float:
        last = None if self.period is None else self.period - 1
        return self.schedule(mx.clip(step - self.start, 0, last))


def _is_window(lr: Any) -> bool:
    """Whether a ScheduledOptimizer, perhaps an earlier one, assigned this learning rate."""
    return _is_window(lr.schedule) if is_scaled(lr) else isinstance(lr, _Window)


class ScheduledOptimizer(Stateful):
    """Clips, updates and advances a scheduler in one `step`.

    Args:
        optim: The optimizer. It is changed in place, and available as the attribute `optimizer`.
        scheduler: A schedule, which runs on the device and counts the updates made from now on.
            Or one of `get_scheduler`'s, which `step` advances on the host, outside `mx.compile`.
            A `ReduceOnPlateau` is left for you to advance with your metric.
        scheduler_period: After this many updates the scheduler is dropped and its last learning
            rate stays. None or 0 keeps the scheduler.
        max_grad_norm: Above 0, the limit of the gradients' global norm.
    """

    _PROGRESS: ClassVar[dict[str, checks.Check]] = {
        "scheduler": lambda _, state: state,
        "start": count,
        "period": optional(positive_count),
        "lr": checks.non_negative,
    }

    def __init__(
        self,
        optim: Updatable,
        scheduler: Schedule | EpochScheduler | None = None,
        scheduler_period: int | None = None,
        max_grad_norm: float = 0,
    ) -> None:
        limit = checks.non_negative("max_grad_norm", max_grad_norm)
        scheduler = as_schedule("scheduler", scheduler)
        _checked_period(scheduler, scheduler_period)
        self.optimizer, self._rates = check_optimizer(optim), Rates(optim)
        self._clipping = [clip_by_global_norm(limit)] * (limit > 0)
        add_driver_options("ScheduledOptimizer", optim, self._clipping)
        self._scheduler: Schedule | EpochScheduler | None = None
        self.set_scheduler(scheduler, scheduler_period)

    def step(
        self,
        model: Tree,
        gradients: Tree = None,
        *,
        closure: Callable[[], tuple[Any, Tree]] | None = None,
    ) -> Any:
        """Update with `gradients`, or with `closure() -> (loss, gradients)` and return the loss."""
        if (gradients is None) == (closure is None):
            raise GradientError("step takes either the gradients or a closure.")
        closure = closure or (lambda: (None, gradients))
        return self._advance(lambda: self.optimizer.minimize(model, closure))

    def flush(self, model: Tree) -> None:
        """Apply the micro-batches that an `Accumulate` has gathered, as a `step` would."""
        self._advance(lambda: flush(self.optimizer, model))

    def diagnose(self, model: Tree, gradients: Tree) -> dict[str, Diagnosis]:
        """The optimizer's `diagnose`, for the update that `step` would make."""
        add_driver_options("ScheduledOptimizer", self.optimizer, self._clipping)
        return self.optimizer.diagnose(model, gradients)

    def averaged(self, model: Tree) -> AbstractContextManager[None]:
        """`with wrapper.averaged(model):` evaluates or saves the averaged weights, if any."""
        return averaged(self.optimizer, model)

    def _advance(self, update: Callable[[], Any]) -> Any:
        """Call `update`, and advance the scheduler if the optimizer took a step."""
        add_driver_options("ScheduledOptimizer", self.optimizer, self._clipping)
        scheduler = self._scheduler
        if not isinstance(scheduler, EpochScheduler) or isinstance(scheduler, ReduceOnPlateau):
            return update()
        if is_placeholder(self.optimizer.step):
            raise RuntimeError(
                f"A {type(scheduler).__name__} runs on the host. In mx.compile, use a schedule."
            )
        before = self._elapsed()
        loss = update()
        if before < self._elapsed() and self.scheduler is not None:
            scheduler.step()
        return loss

    @property
    def scheduler(self) -> Schedule | EpochScheduler | None:
        """None once its period is over. Reading it synchronises."""
        is_over = self._period is not None and self._elapsed() >= self._period
        return None if is_over else self._scheduler

    def set_scheduler(
        self, scheduler: Schedule | EpochScheduler | None, scheduler_period: int | None = None
    ) -> None:
        """Start another scheduler from its beginning. With None, the learning rate stays."""
        scheduler = as_schedule("scheduler", scheduler)
        period, start = _checked_period(scheduler, scheduler_period), int(self.optimizer.step)
        if callable(scheduler):
            self._start_schedule(_Window(scheduler, start, period))
        elif callable(self._scheduler) or _is_window(getattr(self._rates.parts()[0], "lr", None)):
            self.optimizer.learning_rate = self.get_lr()
        self._scheduler, self._start, self._period = scheduler, start, period

    def get_lr(self) -> float:
        """The learning rate: under a schedule, that of the latest update. This synchronises."""
        return float(self.optimizer.learning_rate)

    def set_lr(self, lr: float) -> None:
        """Assign the learning rate. A schedule ends; a host-side scheduler continues from `lr`."""
        self._rates.assign(lr)
        if callable(self._scheduler):
            self._scheduler = None

    def _values(self, names: Iterable[str]) -> dict[str, Any]:
        scheduler = self.scheduler
        state = scheduler.state_dict() if isinstance(scheduler, EpochScheduler) else None
        values = (
            "schedule" if callable(scheduler) else state,
            self._start,
            self._period,
            self.get_lr(),
        )
        return dict(zip(names, values))

    def _restore(self, fields: dict[str, Any]) -> None:
        """A state that was saved with a running scheduler needs the same kind to be set here."""
        (saved, start, period, lr), scheduler = itemgetter(*self._PROGRESS)(fields), self._scheduler
        if saved is None:
            if callable(scheduler):
                self.optimizer.learning_rate = lr
            self._scheduler = None
        elif saved == "schedule" and callable(scheduler):
            if (start, period) != (self._start, self._period):
                self._start_schedule(_Window(scheduler, start, period))
        elif saved != "schedule" and isinstance(scheduler, EpochScheduler):
            scheduler.load_state_dict(saved)
        else:
            raise CheckpointError(
                f"The saved run had the scheduler {saved!r}, but this one has {scheduler!r}. "
                "Call set_scheduler before loading."
            )
        self._start, self._period = start, period

    def _start_schedule(self, window: _Window) -> None:
        if len({int(part.step) for part in self._rates.parts()}) > 1:
            warnings.warn(
                "The optimizer's parts have made different numbers of updates, so those that are "
                "behind start this schedule late. Give each part a schedule of its own.",
                stacklevel=3,
            )
        self.optimizer.learning_rate = window

    def _elapsed(self) -> int:
        return int(self.optimizer.step) - self._start


def _checked_period(scheduler: Any, period: Any) -> int | None:
    if not (scheduler is None or callable(scheduler) or isinstance(scheduler, EpochScheduler)):
        raise BuildError(f"scheduler must be a schedule or an EpochScheduler, not {scheduler!r}.")
    return optional(count)("scheduler_period", period) or None
