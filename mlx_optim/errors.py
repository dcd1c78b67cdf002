"""This package's errors. Each is a `ValueError`, and the call that raises it changes nothing."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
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


# Control characters but tab and newline, those that reorder a line, and undecodable bytes of a path
_ACTIVE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    r"""The text, with whatever a terminal would act on written out, as in `\x1b`."""
    return _ACTIVE.sub(lambda found: ascii(found[0])[1:-1], str(text))


def nearest(name: object, valid: Iterable[str], likeness: float = 0.6) -> str | None:
    """The valid name that `name` may be a misspelling of, in any letter case."""
    by_lower_case = {choice.lower(): choice for choice in valid}
    matches = get_close_matches(str(name).lower(), by_lower_case, n=1, cutoff=likeness)
    return by_lower_case[matches[0]] if matches else None


def suggest(name: object, valid: Iterable[str]) -> str:
    """A sentence that gives the nearest valid spelling of `name`, or else some valid names."""
    choices = list(dict.fromkeys(valid))
    if (meant := nearest(name, choices)) is not None:
        return f"Did you mean {meant!r}?"
    shown = [*choices[:30], "..."] if len(choices) > 30 else choices
    return f"Choose from: {', '.join(shown) or 'nothing'}."


@contextmanager
def raised_as(kind: type[ValueError], caught: type[ValueError]) -> Iterator[None]:
    """Turn one of these errors into another, with the same message."""
    try:
        yield
    except caught as error:
        raise kind(*error.args) from None
