"""Makes each optimizer class a dataclass of its options."""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, dataclass_transform, get_type_hints

from mlx_optim.core.options import Option, canonical_names
from mlx_optim.errors import BuildError

__all__: list[str] = []

_REQUIRED = inspect.Parameter.empty


@dataclass_transform(eq_default=False)
class Declared:
    """Annotated class attributes are options. `DEFAULT_<NAME>` holds an option's default."""

    _options: ClassVar[dict[str, Option]]
    _signature: ClassVar[inspect.Signature]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        dataclasses.dataclass(cls, init=False, repr=False, eq=False, match_args=False)
        hints = get_type_hints(cls, localns={"BuilderOf": Any}, include_extras=True)
        fields = sorted(dataclasses.fields(cls), key=lambda field: field.kw_only is True)  # type: ignore[arg-type]
        cls._options = {field.name: Option.declared_by(hints[field.name]) for field in fields}
        parameters = [_parameter(cls, field) for field in fields]
        cls._signature = inspect.Signature(parameters, __validate_parameters__=False)
        inherits_init = cls.__init__.__qualname__ == "Optimizer.__init__"
        cls.__signature__ = cls._signature if inherits_init else None  # type: ignore[attr-defined]

    @classmethod
    def _bind(cls, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Every option's value, from a constructor's arguments and the defaults."""
        parameters = cls._signature.parameters
        positional = [name for name, p in parameters.items() if p.kind != p.KEYWORD_ONLY]
        if len(args) > len(positional):
            raise BuildError(f"{cls.__name__} takes only {', '.join(positional)} by position.")
        given = canonical_names(kwargs, parameters, cls.__name__)
        if twice := given.keys() & positional[: len(args)]:
            raise BuildError(f"{cls.__name__} was given {min(twice)} twice.")
        given |= dict(zip(positional, args))
        values = {name: given.get(name, p.default) for name, p in parameters.items()}
        if missing := [name for name, value in values.items() if value is _REQUIRED]:
            raise BuildError(f"{cls.__name__} needs a value for {', '.join(missing)}.")
        return values


def _parameter(cls: type, field: dataclasses.Field[Any]) -> inspect.Parameter:
    default = _REQUIRED if field.default is dataclasses.MISSING else field.default
    return inspect.Parameter(
        field.name,
        inspect.Parameter.KEYWORD_ONLY
        if field.kw_only
        else inspect.Parameter.POSITIONAL_OR_KEYWORD,
        default=getattr(cls, f"DEFAULT_{field.name.upper()}", default),
    )
