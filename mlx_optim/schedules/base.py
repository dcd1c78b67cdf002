"""`Curve`, which turns a formula into a schedule that can be compared, pickled and printed."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec

import mlx.core as mx

from mlx_optim.options.checks import Check, checked, reject_unknown
from mlx_optim.options.scalars import SCHEDULES, Schedule, read

__all__ = ["Curve", "Schedule"]

P = ParamSpec("P")


class Curve:
    """An immutable built-in schedule, identified by the function and arguments that made it.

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
    """Decorate a function that returns a formula: check its arguments, and return a `Curve`."""

    def decorate(make_formula: Callable[P, Schedule]) -> Callable[P, Curve]:
        signature = inspect.signature(make_formula)

        @functools.wraps(make_formula)
        def factory(*args: P.args, **kwargs: P.kwargs) -> Curve:
            reject_unknown(make_formula.__name__, kwargs, checks)
            call = signature.bind(*args, **kwargs)
            call.apply_defaults()
            call.arguments.update(checked(call.arguments, checks))
            return Curve(factory, dict(call.arguments), make_formula(*call.args, **call.kwargs))

        SCHEDULES[make_formula.__name__] = factory
        return factory

    return decorate


def format_call(name: str, arguments: Mapping[str, Any]) -> str:
    """`name(key=value, ...)`, with functions by their names."""

    def show(value: Any) -> str:
        if isinstance(value, tuple):
            return f"[{', '.join(map(show, value))}]"
        return getattr(value, "__name__", None) or repr(value)

    return f"{name}({', '.join(f'{key}={show(value)}' for key, value in arguments.items())})"
