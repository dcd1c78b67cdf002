"""Declaring an optimizer's options: types that each carry a range, and a dataclass of them."""

import dataclasses
import inspect
import math
import typing
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Union, dataclass_transform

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
_ANY: Any = None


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

# Ranges that only a built-in rule or two need, so `rules` does not export them.
AtLeastOne = Annotated[Scalar, Numeric(checks.Number(1, math.inf, "[)"))]
NonPositive = Annotated[Scalar, Numeric(checks.Number(-math.inf, 0, "(]"))]
NonNegativePair = Annotated[Sequence[Scalar], Several((Numeric(checks.non_negative),) * 2)]
ThreeBetas = Annotated[Sequence[Scalar], Several((BETA, BETA, BETA))]


@dataclass(frozen=True)
class Option:
    """How one option is checked."""

    check: checks.Check | None
    optional: bool = False

    @classmethod
    def declared_by(cls, annotation: Any) -> "Option":
        origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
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


def canonical(name: str, known: Collection[str]) -> str | None:
    """The name under which `known` has this option, whichever alias spells it."""
    spellings = next((group for group in ALIASES if name in group), ())
    return next((spelling for spelling in (name, *spellings) if spelling in known), None)


def canonical_names(given: Mapping[str, Any], known: Collection[str], owner: str) -> dict[str, Any]:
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


@dataclass_transform(eq_default=False)
class Declared:
    """Annotated class attributes are options, and each default is also `DEFAULT_<NAME>`.

    A subclass may restate either one.
    """

    _options: ClassVar[dict[str, Option]]
    _signature: ClassVar[inspect.Signature]

    if TYPE_CHECKING:  # the constants that mlx-rs has
        DEFAULT_LR = DEFAULT_MOMENTUM = DEFAULT_WEIGHT_DECAY = DEFAULT_DAMPENING = _ANY
        DEFAULT_ALPHA = DEFAULT_EPSILON = DEFAULT_EPS = DEFAULT_RHO = DEFAULT_BETAS = _ANY
        DEFAULT_NESTEROV = DEFAULT_CLIP_THRESHOLD = DEFAULT_DECAY_RATE = DEFAULT_BETA1 = _ANY
        DEFAULT_SCALE_PARAMETER = DEFAULT_RELATIVE_STEP = DEFAULT_WARMUP_INIT = _ANY

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _check_style(cls)
        dataclasses.dataclass(cls, init=False, repr=False, eq=False, match_args=False)
        hints = typing.get_type_hints(cls, include_extras=True)
        fields = sorted(dataclasses.fields(cls), key=lambda field: field.kw_only is True)  # type: ignore[arg-type]
        cls._options = {field.name: Option.declared_by(hints[field.name]) for field in fields}
        parameters = [_parameter(cls, field) for field in fields]
        cls._signature = inspect.Signature(parameters, __validate_parameters__=False)
        for name in cls._options.keys() & vars(cls).keys():
            setattr(cls, f"DEFAULT_{name.upper()}", vars(cls)[name])
        inherits_init = cls.__init__.__qualname__ == "Optimizer.__init__"
        cls.__signature__ = cls._signature if inherits_init else None  # type: ignore[attr-defined]

    @classmethod
    def _bind(
        cls,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        positional: Sequence[str] = (),
        keywords: Sequence[str] = (),
    ) -> dict[str, Any]:
        """Every option's value, from the arguments of a constructor that may take only some."""
        parameters = cls._signature.parameters
        known = [*positional, *keywords] or list(parameters)
        positional = positional or [n for n, p in parameters.items() if p.kind != p.KEYWORD_ONLY]
        if len(args) > len(positional):
            raise BuildError(f"{cls.__name__} takes only {', '.join(positional)} by position.")
        given = canonical_names(kwargs, known, cls.__name__)
        if twice := given.keys() & positional[: len(args)]:
            hint = " It takes no parameters: `update` does." if isinstance(args[0], dict) else ""
            raise BuildError(f"{cls.__name__} was given {min(twice)} twice.{hint}")
        given |= dict(zip(positional, args))
        values = {name: given.get(name, p.default) for name, p in parameters.items()}
        if missing := [name for name, value in values.items() if value is Parameter.empty]:
            raise BuildError(f"{cls.__name__} needs a value for {', '.join(missing)}.")
        return values


def _parameter(cls: type, field: dataclasses.Field[Any]) -> Parameter:
    """The default is the most derived class's, as `DEFAULT_<NAME>` or as the field's value."""
    kind = Parameter.KEYWORD_ONLY if field.kw_only else Parameter.POSITIONAL_OR_KEYWORD
    constant = f"DEFAULT_{field.name.upper()}"
    for base in cls.__mro__:
        stated = [vars(base)[name] for name in (constant, field.name) if name in vars(base)]
        if stated and stated[0] != stated[-1]:
            raise TypeError(f"{base.__name__} gives {field.name} a default other than {constant}.")
        if stated:
            return Parameter(field.name, kind, default=stated[0])
    return Parameter(field.name, kind)


def _check_style(cls: type) -> None:
    """Reject subclasses written in the style of `mlx.optimizers`, and say what to change."""
    if "learning_rate" in inspect.get_annotations(cls):
        raise TypeError(f"{cls.__name__} must call its learning rate `lr`, not `learning_rate`.")
    if "apply_single" in vars(cls):
        raise TypeError(f"{cls.__name__} has apply_single, so must subclass compat.Optimizer.")
    for name in ("slots", "coefficients", "rule"):
        if inspect.isfunction(vars(cls).get(name)):
            raise TypeError(f"{cls.__name__}.{name} must be a @classmethod. Options are on `o`.")
