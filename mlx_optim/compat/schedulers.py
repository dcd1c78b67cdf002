"""The schedules of `mlx.optimizers.schedulers`. `mlx_optim.schedules` has more."""

import functools
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, ParamSpec

import mlx.core as mx
from mlx.optimizers import schedulers as theirs

from mlx_optim import schedules as ours
from mlx_optim.errors import BuildError
from mlx_optim.quirks.tracing import is_traced

__all__ = ["cosine_decay", "exponential_decay", "join_schedules", "linear_schedule", "step_decay"]

P = ParamSpec("P")


def _ours_or_mlx(make: Callable[P, Any]) -> Callable[P, Callable[[Any], mx.array]]:
    """Use MLX's own schedule for numbers that ours rejects, such as 7.5 steps."""
    fall_back = getattr(theirs, make.__name__)

    @functools.wraps(make)
    def either(*args: P.args, **kwargs: P.kwargs) -> Any:
        given = [*args, *kwargs.values()]
        if any(isinstance(x, mx.array) and is_traced(x) for x in given):
            return fall_back(*args, **kwargs)
        try:
            return make(*args, **kwargs)
        except BuildError as refusal:
            if not all(map(_is_valid_for_mlx, given)):
                raise
            try:
                (schedule := fall_back(*args, **kwargs))(mx.array(0))
            except (TypeError, ValueError):
                raise refusal from None
            return schedule

    either.__module__ = __name__  # where `pickle` looks for it
    return either


def _is_valid_for_mlx(argument: Any) -> bool:
    """Accept a number, a list of schedules, or sorted boundaries.

    With unsorted boundaries, MLX would skip a schedule.
    """
    if not isinstance(argument, Sequence):
        is_number = isinstance(argument, Real) and argument == argument
        return is_number or isinstance(argument, mx.array)
    return all(map(callable, argument)) or (
        all(isinstance(item, Real) for item in argument) and list(argument) == sorted(argument)
    )


cosine_decay = _ours_or_mlx(ours.cosine_decay)
exponential_decay = _ours_or_mlx(ours.exponential_decay)
join_schedules = _ours_or_mlx(ours.join_schedules)
linear_schedule = _ours_or_mlx(ours.linear_schedule)
step_decay = _ours_or_mlx(ours.step_decay)
