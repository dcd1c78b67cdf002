"""`Curve`, which turns a formula into a schedule that can be compared, pickled and printed."""

import functools
import inspect
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ParamSpec, get_args

import mlx.core as mx

from mlx_optim.options import checks
from mlx_optim.options.scalars import SCHEDULES, Schedule, read

P = ParamSpec("P")

NonNegative = Annotated[float, checks.non_negative]
Positive = Annotated[float, checks.positive]
Count = Annotated[int, checks.positive_count]


def check_of(annotation: Any) -> checks.Check:
    """An argument's type carries its range. A `float` is finite, and an `int` counts from 0."""
    match get_args(annotation):
        case (required, types.NoneType):
            return checks.optional(check_of(required))
        case (_, check):
            return check  # type: ignore[no-any-return]
    return {float: checks.finite, int: checks.count}[annotation]  # type: ignore[return-value]


@dataclass(frozen=True, repr=False)
class Curve:
    """An immutable built-in schedule, identified by the function and arguments that made it.

    Called with a step (a Python number or an array), it returns a lazy float32 array of the
    step's shape.
    """

    factory: Callable[..., "Curve"]
    arguments: dict[str, Any] = field(hash=False)  # a user's callable need not be hashable
    formula: Schedule = field(compare=False)

    def __call__(self, step: mx.array | float) -> mx.array:
        return read(self.formula, step)

    def __reduce__(self) -> tuple[Callable[..., "Curve"], tuple[Any, ...]]:
        return self.factory, tuple(self.arguments.values())

    def __repr__(self) -> str:
        parameters = inspect.signature(self.factory).parameters
        given = {k: v for k, v in self.arguments.items() if v != parameters[k].default}
        return format_call(self.factory.__name__, given)


def curve(make_formula: Callable[P, Schedule]) -> Callable[P, Curve]:
    """Decorate a function that returns a formula: check its arguments, and return a `Curve`."""
    signature = inspect.signature(make_formula)
    ranges = {name: check_of(p.annotation) for name, p in signature.parameters.items()}

    @functools.wraps(make_formula)
    def factory(*args: P.args, **kwargs: P.kwargs) -> Curve:
        checks.reject_unknown(make_formula.__name__, kwargs, ranges)
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        call.arguments.update(checks.checked(call.arguments, ranges))
        return Curve(factory, dict(call.arguments), make_formula(*call.args, **call.kwargs))

    SCHEDULES[make_formula.__name__] = factory
    return factory


def format_call(name: str, arguments: Mapping[str, Any]) -> str:
    """`name(key=value, ...)`, with functions by their names."""

    def show(value: Any) -> str:
        if isinstance(value, tuple):
            return f"[{', '.join(map(show, value))}]"
        return getattr(value, "__name__", None) or repr(value)

    return f"{name}({', '.join(f'{key}={show(value)}' for key, value in arguments.items())})"
