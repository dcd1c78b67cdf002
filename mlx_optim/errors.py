"""This package's errors. Each is a `ValueError`, and the call that raises it changes nothing."""

from collections.abc import Iterable
from difflib import get_close_matches

__all__ = [
    "AdaDeltaBuildError",
    "AdafactorBuildError",
    "BuildError",
    "CheckpointError",
    "GradientError",
    "RmsPropBuildError",
]


class BuildError(ValueError):
    """An option is unknown, missing or out of range."""


class AdafactorBuildError(BuildError):
    """A bad option of `Adafactor`."""


class RmsPropBuildError(BuildError):
    """A bad option of `RmsProp`."""


class AdaDeltaBuildError(BuildError):
    """A bad option of `AdaDelta`."""


class GradientError(ValueError):
    """The gradients do not fit the parameters."""


class CheckpointError(ValueError):
    """A file or a saved state is damaged, foreign, or belongs to another optimizer or model."""


def suggest(name: object, valid: Iterable[str]) -> str:
    """A sentence that gives the nearest valid spelling of `name`, or else some valid names."""
    by_lower_case = {choice.lower(): choice for choice in valid}
    if nearest := get_close_matches(str(name).lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[nearest[0]]!r}?"
    choices = list(by_lower_case.values())
    return f"Choose from: {', '.join(choices[:30]) or 'nothing'}{', ...' * (len(choices) > 30)}."
