"""What a schedule is, and how a formula becomes one that compares, pickles and prints."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ParamSpec, TypeAlias

import mlx.core as mx

from mlx_optim.checks import Check, Integer
from mlx_optim.errors import BuildError, suggest

__all__ = ["Curve", "Schedule"]

Schedule: TypeAlias = Callable[[mx.array], mx.array | float]
"""Any function from the number of updates made so far to a value."""

MAX_STEP = 2**31 - 1
"""Optimizers count steps in int32."""

P = ParamSpec("P")


class Curve:
    """A built-in schedule. It is known by the call that made it, and never changes.

    Called with a step (a Python number or an array), it returns a lazy float32 array of the
    step's shape.
    """

    def __init__(
        self, factory: Callable[..., "Curve"], arguments: dict[str, Any], formula: Schedule
    ) -> None:
        self._factory = factory
        self._arguments = arguments
        self._formula = formula

    def __call__(self, step: mx.array | float) -> mx.array:
        return read(self._formula, step)

    def __reduce__(self) -> tuple[Callable[..., "Curve"], tuple[Any, ...]]:
        return self._factory, tuple(self._arguments.values())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Curve) and self.__reduce__() == other.__reduce__()

    def __hash__(self) -> int:
        # Only the numbers count, because a user's callable need not be hashable.
        numbers = (value for value in self._arguments.values() if isinstance(value, int | float))
        return hash((self._factory, *numbers))

    def __repr__(self) -> str:
        parameters = inspect.signature(self._factory).parameters
        given = {k: v for k, v in self._arguments.items() if v != parameters[k].default}
        return format_call(self._factory.__name__, given)


def curve(**checks: Check) -> Callable[[Callable[P, Schedule]], Callable[P, Curve]]:
    """Makes a function that returns a formula check its arguments and return a `Curve`."""

    def decorate(make_formula: Callable[P, Schedule]) -> Callable[P, Curve]:
        signature = inspect.signature(make_formula)

        @functools.wraps(make_formula)
        def factory(*args: P.args, **kwargs: P.kwargs) -> Curve:
            reject_unknown(make_formula.__name__, kwargs, checks)
            call = signature.bind(*args, **kwargs)
            call.apply_defaults()
            call.arguments.update(checked(call.arguments, checks))
            return Curve(factory, dict(call.arguments), make_formula(*call.args, **call.kwargs))

        return factory

    return decorate


def read(schedule: Schedule, step: mx.array | float) -> mx.array:
    """The value of any schedule at any kind of step, in float32."""
    if not isinstance(step, mx.array):
        step = mx.array(step)
    if mx.issubdtype(step.dtype, mx.floating):
        step = step.astype(mx.float32)
    elif step.dtype != mx.int32:
        step = step.astype(mx.int64)  # MLX's own counter is unsigned, so `step - 5` would wrap.
    value = schedule(step)
    if not isinstance(value, mx.array):
        value = mx.array(float(value))
    return mx.broadcast_to(value.astype(mx.float32), step.shape)


def format_call(name: str, arguments: Mapping[str, Any]) -> str:
    """`name(key=value, ...)`, with functions by their names."""

    def show(value: Any) -> str:
        if isinstance(value, tuple):
            return f"[{', '.join(map(show, value))}]"
        return getattr(value, "__name__", None) or repr(value)

    return f"{name}({', '.join(f'{key}={show(value)}' for key, value in arguments.items())})"


def checked(values: Mapping[str, Any], checks: Mapping[str, Check]) -> dict[str, Any]:
    """Each value, cleaned by the check of its name."""
    return {name: checks[name](name, value) for name, value in values.items()}


def reject_unknown(owner: str, names: Iterable[str], known: Mapping[str, Check]) -> None:
    for name in names:
        if name not in known:
            raise BuildError(f"{owner} has no option {name!r}. {suggest(name, known)}")


def optional(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


def list_of(check: Check) -> Check:
    def check_items(name: str, values: Any) -> tuple[Any, ...]:
        if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
            raise BuildError(f"{name} must be a list, but is {values!r}.")
        return tuple(check(f"{name}[{index}]", value) for index, value in enumerate(values))

    return check_items


def _steps_from(low: int) -> Check:
    def check_steps(name: str, value: Any) -> int:
        steps = Integer(low)(name, value)
        if steps > MAX_STEP:
            raise BuildError(f"{name} must be an integer in [{low}, {MAX_STEP}], but is {value!r}.")
        return steps

    return check_steps


count = _steps_from(0)
positive_count = _steps_from(1)
