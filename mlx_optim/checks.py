"""Checks that turn a value from code, YAML or JSON into a clean one, or raise `BuildError`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mlx_optim.errors import BuildError, suggest

__all__: list[str] = []

Check = Callable[[str, Any], Any]
"""Takes an option's name and value, and returns the clean value."""

_FLOAT32_MAX = 3.4028234e38


@dataclass(frozen=True)
class Number:
    """A real number in an interval; `brackets` says which ends are included."""

    low: float = -math.inf
    high: float = math.inf
    brackets: str = "()"

    def __call__(self, name: str, value: Any) -> float:
        try:
            number = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        above = number >= self.low if self.brackets[0] == "[" else number > self.low
        below = number <= self.high if self.brackets[1] == "]" else number < self.high
        if not (above and below) or _FLOAT32_MAX < abs(number) < math.inf:
            raise BuildError(f"{name} must be a number in {self}, but is {value!r}.")
        return number

    def __str__(self) -> str:
        return f"{self.brackets[0]}{self.low:g}, {self.high:g}{self.brackets[1]}"


@dataclass(frozen=True)
class Integer:
    """A whole number of at least `low`."""

    low: int = 0

    def __call__(self, name: str, value: Any) -> int:
        try:
            number = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not (number.is_integer() and number >= self.low):
            raise BuildError(f"{name} must be an integer in [{self.low}, inf), but is {value!r}.")
        return int(number)


@dataclass(frozen=True)
class Choice:
    """One of a few words, in any letter case."""

    words: tuple[str, ...]

    def __call__(self, name: str, value: Any) -> str:
        word = str(value).strip().lower()
        if word not in self.words:
            raise BuildError(
                f"{name} must be one of {', '.join(self.words)}, but is {value!r}. "
                + suggest(word, self.words)
            )
        return word


def flag(name: str, value: Any) -> bool:
    """True or false, also as a config file spells them."""
    word = str(value).strip().lower()
    if word in ("true", "yes", "on", "1"):
        return True
    if word in ("false", "no", "off", "0"):
        return False
    raise BuildError(f"{name} must be true or false, but is {value!r}.")


finite = Number()
non_negative = Number(0, math.inf, "[)")
positive = Number(0, math.inf, "()")
fraction = Number(0, 1, "[]")
