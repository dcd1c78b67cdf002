"""Checks that turn a value from code, YAML or JSON into a clean one, or raise `BuildError`."""

import inspect
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Final, Literal

from mlx_optim.errors import BuildError, suggest

Check = Callable[[str, Any], Any]
"""Takes an option's name and value, and returns the clean value."""

MAX_STEP = 2**31 - 1
"""Optimizers count steps in int32."""

_FLOAT32_MAX = 3.4028234e38
_TRUE, _FALSE = ("true", "yes", "on", "1"), ("false", "no", "off", "0")


@dataclass(frozen=True)
class Number:
    """A real number in an interval; `brackets` says which ends are included."""

    low: float = -math.inf
    high: float = math.inf
    brackets: str = "()"

    def __call__(self, name: str, value: Any) -> float:
        number = _as_float(value)
        above = number >= self.low if self.brackets[0] == "[" else number > self.low
        below = number <= self.high if self.brackets[1] == "]" else number < self.high
        if not (above and below) or _FLOAT32_MAX < abs(number) < math.inf:
            raise BuildError(f"{name} must be a number in {self}, but is {value!r}.")
        return number

    def __str__(self) -> str:
        return f"{self.brackets[0]}{self.low:g}, {self.high:g}{self.brackets[1]}"


@dataclass(frozen=True)
class Integer:
    """A whole number from `low` to `high`."""

    low: int = 0
    high: float = math.inf

    def __call__(self, name: str, value: Any) -> int:
        number = _as_float(value)
        if math.isfinite(number) and math.isclose(number, round(number), rel_tol=1e-13):
            number = float(round(number))  # accept 0.07 * 100 as 7
        if not (number.is_integer() and self.low <= number <= self.high):
            end = f"{self.high}]" if number > self.high else "inf)"
            raise BuildError(f"{name} must be an integer in [{self.low}, {end}, but is {value!r}.")
        return int(number)


def _as_float(value: Any) -> float:
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


@dataclass(frozen=True)
class Choice:
    """One of a few words, in any letter case."""

    words: tuple[str, ...]

    def __call__(self, name: str, value: Any) -> str:
        word = str(value).strip().lower()
        if word not in self.words:
            words, hint = ", ".join(self.words), suggest(word, self.words)
            raise BuildError(f"{name} must be one of {words}, but is {value!r}. {hint}")
        return word


def letters(name: object) -> str:
    """A name in lower case, without spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]", "", str(name)).lower()


def flag(name: str, value: Any, choices: str = "true or false") -> bool:
    """True or false, also as a config file spells them."""
    if (word := str(value).strip().lower()) not in _TRUE + _FALSE:
        raise BuildError(f"{name} must be {choices}, but is {value!r}.")
    return word in _TRUE


Guard = bool | Literal["per_tensor"]
PER_TENSOR: Final = "per_tensor"


def guard(name: str, value: Any) -> Guard:
    if letters(value) == "pertensor":
        return PER_TENSOR
    return flag(name, value, "true or false, or 'per_tensor'")


finite = Number()
non_negative = Number(0, math.inf, "[)")
positive = Number(0, math.inf, "()")
fraction = Number(0, 1, "[]")


def checked(values: Mapping[str, Any], checks: Mapping[str, Check]) -> dict[str, Any]:
    """Each value, cleaned by the check of its name."""
    return {name: checks[name](name, value) for name, value in values.items()}


def reject_unknown(owner: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise BuildError(f"{owner} has no option {name!r}. {suggest(name, known)}")


def is_none(value: Any) -> bool:
    """None, also as a config file spells it."""
    return value is None or (isinstance(value, str) and value.strip().lower() in ("none", "null"))


def from_data(name: str, data: Mapping[Any, Any], known: Mapping[str, Callable[..., Any]]) -> Any:
    """Build the object that `{"name": ..., **arguments}` describes."""
    arguments = {str(key).strip(): value for key, value in data.items()}
    if "name" not in arguments:
        raise BuildError(f"{name} is a dict, so it needs a 'name', but it has {list(arguments)}.")
    spelling = str(arguments.pop("name"))
    if (kind := re.sub(r"[\s-]+", "_", spelling.strip().lower())) not in known:
        raise BuildError(f"{name} cannot be called {spelling!r}. {suggest(spelling, known)}")
    signature = inspect.signature(known[kind])
    reject_unknown(kind, arguments, signature.parameters)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise BuildError(f"{kind}, given as {name}, is {error}.") from None
    return known[kind](**arguments)


def optional(check: Check) -> Check:
    return lambda name, value: None if is_none(value) else check(name, value)


def list_of(check: Check) -> Check:
    def check_items(name: str, values: Any) -> tuple[Any, ...]:
        if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
            raise BuildError(f"{name} must be a list, but is {values!r}.")
        return tuple(check(f"{name}[{index}]", value) for index, value in enumerate(values))

    return check_items


count = Integer(0, MAX_STEP)
positive_count = Integer(1, MAX_STEP)
