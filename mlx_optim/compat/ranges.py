"""Option ranges for the drop-in classes. MLX checks few options, so these ranges are wider."""

import math
from dataclasses import replace
from typing import Any

from mlx_optim.errors import BuildError
from mlx_optim.options import checks
from mlx_optim.options.types import Numeric, Option, Several


class Real(checks.Number):
    """As in Python's arithmetic, a bool is a number."""

    def __call__(self, name: str, value: Any) -> float:
        return super().__call__(name, float(value) if isinstance(value, bool) else value)


class _Floored(Real):
    """A negative value acts as 0, because MLX only tests whether the option is above 0."""

    def __call__(self, name: str, value: Any) -> float:
        return max(super().__call__(name, value), 0.0)


class _Positive(Real):
    def __call__(self, name: str, value: Any) -> float:
        if (number := super().__call__(name, value)) <= 0:
            raise BuildError(f"{name} should be >0, but is {value!r}.")
        return number


ANY, FLOORED, POSITIVE = Real(), _Floored(), _Positive()
NON_NEGATIVE, BETA = Real(0, math.inf, "[)"), Real(0, 1, "[)")
FRACTION = Real(0, 1, "[]")
"""Stricter than MLX, which accepts values above 1 and then takes the root of a negative average."""
UNBOUNDED = Real(brackets="(]")


def widened(option: Option, accepted: Real) -> Option:
    """Give a numeric option the range `accepted`. Check integers and flags as loosely as MLX."""
    check = option.check
    if isinstance(check, Numeric):
        check = replace(check, range=accepted)
    elif isinstance(check, Several):
        check = Several(tuple(replace(each, range=accepted) for each in check.each))
    elif isinstance(check, checks.Integer):
        check = _loose_count
    elif check is checks.flag:
        check = _loose_flag
    return replace(option, check=check)


def _loose_count(name: str, value: Any) -> int:
    return checks.Integer()(name, max(value, 0) if isinstance(value, int) else value)


def _loose_flag(name: str, value: Any) -> bool:
    """Use truthiness as MLX does, but parse strings, so that "false" is false."""
    return checks.flag(name, value) if isinstance(value, str) else bool(value)
