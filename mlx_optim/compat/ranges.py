"""MLX checks few of its options, so its namesakes take more than the main classes do."""

import math
from dataclasses import dataclass, replace
from typing import Any

from mlx_optim.errors import BuildError
from mlx_optim.options import checks
from mlx_optim.options.types import Numeric, Option, Several


@dataclass(frozen=True)
class Real(checks.Number):
    """As in Python's arithmetic, a bool is a number."""

    def __call__(self, name: str, value: Any) -> float:
        return super().__call__(name, float(value) if isinstance(value, bool) else value)


@dataclass(frozen=True)
class _Floored(Real):
    """MLX asks whether it is above 0, so anything below acts as 0."""

    def __call__(self, name: str, value: Any) -> float:
        return max(super().__call__(name, value), 0.0)


@dataclass(frozen=True)
class _Positive(Real):
    def __call__(self, name: str, value: Any) -> float:
        if (number := super().__call__(name, value)) <= 0:
            raise BuildError(f"{name} should be >0, but is {value!r}.")
        return number


ANY, FLOORED, POSITIVE = Real(), _Floored(), _Positive()
NON_NEGATIVE, BETA = Real(0, math.inf, "[)"), Real(0, 1, "[)")
FRACTION = Real(0, 1, "[]")
"""MLX takes more than 1, and then the root of a negative average."""
UNBOUNDED = Real(brackets="(]")


def widened(option: Option, accepted: Real) -> Option:
    """The option with this range, if it is a number, and else as loosely as MLX reads it."""
    check = option.check
    if isinstance(check, Numeric):
        check = replace(check, range=accepted)
    elif isinstance(check, Several):
        check = Several(tuple(replace(each, range=accepted) for each in check.each))
    elif isinstance(check, checks.Integer):
        check = _repeats
    elif check is checks.flag:
        check = _truth
    return replace(option, check=check)


def _repeats(name: str, value: Any) -> int:
    return checks.Integer()(name, max(value, 0) if isinstance(value, int) else value)


def _truth(name: str, value: Any) -> bool:
    """To MLX the word "false" is true, which nobody means."""
    return checks.flag(name, value) if isinstance(value, str) else bool(value)
