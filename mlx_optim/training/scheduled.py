"""kospeech's optimizer wrapper: clipping, and a scheduler that lasts for a given period."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, ClassVar

import mlx.core as mx

from mlx_optim.core.composite import check_optimizer
from mlx_optim.core.diagnosis import Diagnosis
from mlx_optim.core.updatable import Closure, Updatable
from mlx_optim.errors import BuildError, CheckpointError, GradientError
from mlx_optim.options.checks import count, non_negative, optional, positive_count
from mlx_optim.options.scalars import Schedule, as_schedule, is_scaled, unscaled
from mlx_optim.quirks.tracing import is_placeholder
from mlx_optim.schedules import EpochScheduler, ReduceOnPlateau
from mlx_optim.schedules.driven import DrivenOption
from mlx_optim.training.driver import Driver
from mlx_optim.transforms import clip_by_global_norm
from mlx_optim.tree.paths import Tree

Scheduler = Schedule | EpochScheduler | None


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
    lr = unscaled(lr)
    return _is_window(lr.schedule) if is_scaled(lr) else isinstance(lr, _Window)


class ScheduledOptimizer(Driver):
    """Clips, updates and advances a scheduler in one `step`.

    Args:
        optim: The optimizer. It is changed in place, and available as the attribute `optimizer`.
        scheduler: A schedule, which runs on the device and counts the updates made from now on.
            Or one of `get_scheduler`'s, which each step advances on the host.
            A `ReduceOnPlateau` is left for you to advance with your metric.
        scheduler_period: After this many updates the scheduler is dropped and its last learning
            rate stays. None or 0 keeps the scheduler.
        max_grad_norm: Above 0, the limit of the gradients' global norm.
    """

    _PROGRESS: ClassVar = {
        "scheduler": lambda _, state: state,
        "start": count,
        "period": optional(positive_count),
        "lr": non_negative,
    }

    def __init__(
        self,
        optim: Updatable,
        scheduler: Scheduler = None,
        scheduler_period: int | None = None,
        max_grad_norm: float = 0,
    ) -> None:
        limit = non_negative("max_grad_norm", max_grad_norm)
        scheduler = as_schedule("scheduler", scheduler)
        self.optimizer, self._driven = check_optimizer(optim), DrivenOption(optim)
        self._transforms = (clip_by_global_norm(limit),) if limit else ()
        self._check_scheduler(scheduler, scheduler_period)
        self._add_options(optim)
        self._scheduler: Scheduler = None
        self.set_scheduler(scheduler, scheduler_period)

    def step(self, model: Tree, gradients: Tree = None, *, closure: Closure | None = None) -> Any:
        """Update with `gradients`, or with `closure() -> (loss, gradients)` and return the loss."""
        if (gradients is None) == (closure is None):
            raise GradientError("step takes either the gradients or a closure.")
        closure = closure or (lambda: (None, gradients))
        with self._stepping():
            return self.optimizer.minimize(model, closure)

    def flush(self, model: Tree) -> None:
        """Apply the micro-batches that an `Accumulate` has gathered, as a `step` would."""
        self._flush(model)

    def diagnose(self, model: Tree, gradients: Tree) -> dict[str, Diagnosis]:
        """The optimizer's `diagnose`, for the update that `step` would make."""
        self._add_options(self.optimizer)
        return self.optimizer.diagnose(model, gradients)

    def averaged(self, model: Tree) -> AbstractContextManager[None]:
        """`with wrapper.averaged(model):` evaluates or saves the averaged weights, if any."""
        return self.optimizer.averaged(model)

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        """Also advance a scheduler on the host, if the optimizer took a step."""
        self._add_options(self.optimizer)
        scheduler = self._scheduler
        if not isinstance(scheduler, EpochScheduler) or isinstance(scheduler, ReduceOnPlateau):
            yield
            return
        if is_placeholder(self.optimizer.step):
            raise RuntimeError(
                f"A {type(scheduler).__name__} runs on the host. Use `compile_step` in place of "
                "mx.compile, or a schedule."
            )
        before = self._elapsed()
        yield
        if before < self._elapsed() and self.scheduler is not None:
            scheduler.step()

    @property
    def scheduler(self) -> Scheduler:
        """None once its period is over. Reading it synchronises."""
        is_over = self._period is not None and self._elapsed() >= self._period
        return None if is_over else self._scheduler

    def set_scheduler(self, scheduler: Scheduler, scheduler_period: int | None = None) -> None:
        """Start another scheduler from its beginning. With None, the learning rate stays."""
        scheduler = as_schedule("scheduler", scheduler)
        period, start = self._check_scheduler(scheduler, scheduler_period), int(self.optimizer.step)
        if callable(scheduler):
            self.optimizer.learning_rate = _Window(scheduler, start, period)
        elif callable(self._scheduler) or _is_window(self._driven.assigned()):
            self.optimizer.learning_rate = self.get_lr()
        self._scheduler, self._start, self._period = scheduler, start, period

    def get_lr(self) -> float:
        """The learning rate: under a schedule, that of the latest update. This synchronises."""
        return float(self.optimizer.learning_rate)

    def set_lr(self, lr: float) -> None:
        """Assign the learning rate. A schedule ends; a host-side scheduler continues from `lr`."""
        self._driven.assign(lr)
        if callable(self._scheduler):
            self._scheduler = None

    def _values(self, names: Iterable[str]) -> dict[str, Any]:
        scheduler = self.scheduler
        state = scheduler.state_dict() if isinstance(scheduler, EpochScheduler) else None
        saved = "schedule" if callable(scheduler) else state
        return dict(zip(names, (saved, self._start, self._period, self.get_lr())))

    def _restore(self, fields: dict[str, Any]) -> None:
        """A state that was saved with a running scheduler needs the same kind to be set here."""
        (saved, start, period, lr), scheduler = itemgetter(*self._PROGRESS)(fields), self._scheduler
        if saved is None:
            if callable(scheduler):
                self.optimizer.learning_rate = lr
            self._scheduler = None
        elif saved == "schedule" and callable(scheduler):
            if (start, period) != (self._start, self._period):
                self.optimizer.learning_rate = _Window(scheduler, start, period)
        elif saved != "schedule" and isinstance(scheduler, EpochScheduler):
            scheduler.load_state_dict(saved)
        else:
            raise CheckpointError(
                f"The saved run had the scheduler {saved!r}, but this one has {scheduler!r}. "
                "Call set_scheduler before loading."
            )
        self._start, self._period = start, period

    def _check_scheduler(self, scheduler: Any, period: Any) -> int | None:
        """Raise if the scheduler cannot start now. Return its period."""
        if callable(scheduler):
            self._driven.check(scheduler)
            if len({int(part.step) for part in self._driven.parts()}) > 1:
                raise BuildError(
                    "The optimizer's parts have made different numbers of updates, so they cannot "
                    "start one schedule together. Give each part a schedule of its own."
                )
        elif not isinstance(scheduler, EpochScheduler | None):
            raise BuildError(f"scheduler must be a schedule or a scheduler, not {scheduler!r}.")
        return optional(count)("scheduler_period", period) or None

    def _elapsed(self) -> int:
        return int(self.optimizer.step) - self._start
