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


def _or_mlxs(make: Callable[P, Any]) -> Callable[P, Callable[[Any], mx.array]]:
    """MLX's own schedule takes the numbers that ours does not, such as 7.5 steps."""
    fall_back = getattr(theirs, make.__name__)

    @functools.wraps(make)
    def either(*args: P.args, **kwargs: P.kwargs) -> Any:
        given = [*args, *kwargs.values()]
        if any(isinstance(x, mx.array) and is_traced(x) for x in given):
            return fall_back(*args, **kwargs)
        try:
            return make(*args, **kwargs)
        except BuildError as refusal:
            if not all(map(_is_sound, given)):
                raise
            try:
                (schedule := fall_back(*args, **kwargs))(mx.array(0))
            except (TypeError, ValueError):
                raise refusal from None
            return schedule

    either.__module__ = __name__  # where `pickle` looks for it
    return either


def _is_sound(argument: Any) -> bool:
    """A number, a list of schedules, or boundaries in order: MLX would skip a schedule."""
    if not isinstance(argument, Sequence):
        return isinstance(argument, mx.array) or (
            isinstance(argument, Real) and argument == argument
        )
    return all(map(callable, argument)) or (
        all(isinstance(item, Real) for item in argument) and list(argument) == sorted(argument)
    )


cosine_decay = _or_mlxs(ours.cosine_decay)
exponential_decay = _or_mlxs(ours.exponential_decay)
join_schedules = _or_mlxs(ours.join_schedules)
linear_schedule = _or_mlxs(ours.linear_schedule)
step_decay = _or_mlxs(ours.step_decay)
