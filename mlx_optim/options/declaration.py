"""Makes each optimizer class a dataclass of its options."""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, dataclass_transform, get_type_hints

from mlx_optim.errors import BuildError
from mlx_optim.options.types import Option, canonical_names

_REQUIRED = inspect.Parameter.empty


@dataclass_transform(eq_default=False)
class Declared:
    """Annotated class attributes are options. A subclass may restate `DEFAULT_<NAME>` alone."""

    _options: ClassVar[dict[str, Option]]
    _signature: ClassVar[inspect.Signature]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _check_style(cls)
        dataclasses.dataclass(cls, init=False, repr=False, eq=False, match_args=False)
        hints = get_type_hints(cls, localns={"BuilderOf": Any}, include_extras=True)
        fields = sorted(dataclasses.fields(cls), key=lambda field: field.kw_only is True)  # type: ignore[arg-type]
        cls._options = {field.name: Option.declared_by(hints[field.name]) for field in fields}
        parameters = [_parameter(cls, field) for field in fields]
        cls._signature = inspect.Signature(parameters, __validate_parameters__=False)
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
        known = dict.fromkeys([*positional, *keywords] or parameters)
        positional = positional or [n for n, p in parameters.items() if p.kind != p.KEYWORD_ONLY]
        if len(args) > len(positional):
            raise BuildError(f"{cls.__name__} takes only {', '.join(positional)} by position.")
        given = canonical_names(kwargs, known, cls.__name__)
        if twice := given.keys() & positional[: len(args)]:
            raise BuildError(f"{cls.__name__} was given {min(twice)} twice.")
        given |= dict(zip(positional, args))
        values = {name: given.get(name, p.default) for name, p in parameters.items()}
        if missing := [name for name, value in values.items() if value is _REQUIRED]:
            raise BuildError(f"{cls.__name__} needs a value for {', '.join(missing)}.")
        return values


def _parameter(cls: type, field: dataclasses.Field[Any]) -> inspect.Parameter:
    kind = (
        inspect.Parameter.KEYWORD_ONLY if field.kw_only else inspect.Parameter.POSITIONAL_OR_KEYWORD
    )
    return inspect.Parameter(field.name, kind, default=_default(cls, field))


def _default(cls: type, field: dataclasses.Field[Any]) -> Any:
    """The default from the most derived class with one, as `DEFAULT_<NAME>` or a field value."""
    constant = f"DEFAULT_{field.name.upper()}"
    for base in cls.__mro__:
        stated = [vars(base)[name] for name in (constant, field.name) if name in vars(base)]
        if stated and stated[0] != stated[-1]:
            raise TypeError(f"{base.__name__} gives {field.name} a default other than {constant}.")
        if stated:
            return stated[0]
    return _REQUIRED


def _check_style(cls: type) -> None:
    """Reject subclasses written in the style of `mlx.optimizers`, and say what to change."""
    if "learning_rate" in inspect.get_annotations(cls):
        raise TypeError(
            f"{cls.__name__} must call its learning rate `lr`. `learning_rate` is its alias."
        )
    if "apply_single" in vars(cls):
        raise TypeError(f"{cls.__name__} has apply_single, so must subclass compat.Optimizer.")
    for name in ("slots", "coefficients", "rule"):
        if inspect.isfunction(vars(cls).get(name)):
            raise TypeError(f"{cls.__name__}.{name} must be a @classmethod. Options are on `o`.")
