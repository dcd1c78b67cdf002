"""The types that declare an optimizer's options. Each carries its own range."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import mlx.core as mx

from mlx_optim.errors import BuildError, suggest
from mlx_optim.options import checks
from mlx_optim.options.field import plain
from mlx_optim.options.scalars import Scalar, as_schedule, read
from mlx_optim.quirks.fusion import boundary
from mlx_optim.quirks.tracing import is_placeholder

ALIASES = (("lr", "learning_rate"), ("beta1", "beta_1"), ("eps", "epsilon"))

# Hints for unknown options whose closest match by spelling would mislead.
_REASONS = {"cautious_decay": "It needs decoupled weight decay, as in AdamW, not an L2 penalty."}


@dataclass(frozen=True)
class Numeric:
    """An option that a rule receives as an array, so that a new value needs no new kernel."""

    range: checks.Number
    decay: bool = False
    """Hand it to the rule as a `Decay`."""
    switch: bool = False
    """Zero switches the option's term off. The rule checks for that with `o.uses`."""

    def __call__(self, name: str, value: Any) -> Scalar:
        if not callable(value := as_schedule(name, value)):
            return self.range(name, value)
        first = value(mx.array(0, mx.int32))
        if not (isinstance(first, mx.array) and is_placeholder(first)):
            self.range(f"The schedule for {name} at step 0", first)
        return value  # type: ignore[no-any-return]

    def on_device(self, value: Any, step: mx.array) -> Any:
        number = read(value, step) if callable(value) else value
        if not self.decay:
            return _scalar(number)
        return {"value": _scalar(number), "complement": _scalar(1 - number)}


def _scalar(number: mx.array | float) -> mx.array:
    return boundary(number) if isinstance(number, mx.array) else mx.array(number)


@dataclass(frozen=True)
class Several:
    """A fixed number of numeric options under one name."""

    each: tuple[Numeric, ...]

    def __call__(self, name: str, value: Any) -> tuple[Scalar, ...]:
        items = value.strip("()[] ").split(",") if isinstance(value, str) else value
        items = items.tolist() if hasattr(items, "tolist") else items
        if not isinstance(items, list | tuple) or len(items) != len(self.each):
            raise BuildError(f"{name} must be {len(self.each)} numbers, but is {value!r}.")
        return tuple(check(f"{name}[{i}]", items[i]) for i, check in enumerate(self.each))

    def on_device(self, value: Sequence[Scalar], step: mx.array) -> Any:
        return [check.on_device(item, step) for check, item in zip(self.each, value)]


BETA = Numeric(checks.Number(0, 1, "[)"), decay=True)

NonNegative = Annotated[Scalar, Numeric(checks.non_negative)]
Positive = Annotated[Scalar, Numeric(checks.positive)]
Fraction = Annotated[Scalar, Numeric(checks.fraction, decay=True)]
"""A `Decay` in [0, 1]."""
Beta = Annotated[Scalar, BETA]
"""A `Decay` in [0, 1)."""
Betas = Annotated[Sequence[Scalar], Several((BETA, BETA))]
Strength = Annotated[Scalar, Numeric(checks.non_negative, switch=True)]
"""The weight of a term, such as weight decay, that 0 switches off."""
Momentum = Annotated[Scalar, Numeric(checks.fraction, switch=True)]
"""A number in [0, 1] that 0 switches off."""
Count = Annotated[int, checks.Integer(1)]


@dataclass(frozen=True)
class Option:
    """How one option is checked."""

    check: checks.Check | None
    optional: bool = False

    @classmethod
    def declared_by(cls, annotation: Any) -> "Option":
        origin, arguments = get_origin(annotation), get_args(annotation)
        if origin in (Union, UnionType) and len(arguments) == 2 and arguments[1] is NoneType:
            return cls(cls.declared_by(arguments[0]).check, optional=True)
        if origin is Annotated:
            return cls(arguments[1])
        if origin is Literal:
            return cls(checks.Choice(arguments))
        bare: dict[Any, checks.Check]
        bare = {bool: checks.flag, int: checks.Integer(), float: Numeric(checks.finite)}
        return cls(Numeric(checks.finite) if annotation == Scalar else bare.get(annotation))

    def clean(self, name: str, value: Any) -> Any:
        value = plain(value)
        if self.optional and checks.is_none(value):
            return None
        return value if self.check is None else self.check(name, value)

    def is_numeric(self, value: Any) -> bool:
        return value is not None and isinstance(self.check, Numeric | Several)

    def is_scheduled(self, value: Any) -> bool:
        items = value if isinstance(value, tuple) else (value,)
        return self.is_numeric(value) and any(map(callable, items))

    def is_off(self, value: Any) -> bool:
        switch = isinstance(self.check, Numeric) and self.check.switch
        return value is None or (switch and value == 0)

    def on_device(self, value: Any, step: mx.array) -> Any:
        assert isinstance(self.check, Numeric | Several)
        return self.check.on_device(value, step)


def canonical(name: str, known: Mapping[str, Any]) -> str | None:
    """The name under which `known` has this option, whichever alias spells it."""
    spellings = next((group for group in ALIASES if name in group), ())
    return next((spelling for spelling in (name, *spellings) if spelling in known), None)


def canonical_names(
    given: Mapping[str, Any], known: Mapping[str, Any], owner: str
) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for spelling, value in given.items():
        name = canonical(str(spelling).strip(), known)
        if name is None:
            aliases = [alias for group in ALIASES for alias in group if canonical(alias, known)]
            hint = _REASONS.get(str(spelling).strip()) or suggest(spelling, [*known, *aliases])
            raise BuildError(f"{owner} has no option {spelling!r}. {hint}")
        if name in options:
            raise BuildError(f"{owner} was given {name} twice, once as {spelling!r}.")
        options[name] = value
    return options
