"""The base of the builders."""

import copy
import dataclasses
import inspect
import typing
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Generic, ParamSpec, Self, TypeVar

from mlx_optim.errors import BuildError, suggest
from mlx_optim.options.field import BoundField, plain
from mlx_optim.options.settings import COMMON
from mlx_optim.options.types import canonical, canonical_names

Built = TypeVar("Built")
Owner = TypeVar("Owner")
T = TypeVar("T")
P = ParamSpec("P")


class Field(Generic[T]):
    """One option of a builder. A required option reads as None until it is set."""

    def __init__(self, parameter: inspect.Parameter) -> None:
        self._name = parameter.name
        self._default = None if parameter.default is parameter.empty else parameter.default

    def __get__(self, builder: Owner, owner: type | None = None) -> BoundField[Owner, T]:
        if builder is None:
            return self._default  # type: ignore[return-value]
        return BoundField(builder, self._name, vars(builder).get(self._name, self._default))

    def __set__(self, builder: Any, value: T | BoundField[Any, Any]) -> None:
        vars(builder)[self._name] = plain(value)


@typing.dataclass_transform()
class Builder(Generic[Built]):
    """A dataclass of an optimizer's options, which `build` checks.

    Each field is also a setter, which changes the builder and returns it: `builder.eps(1e-6)`. Not
    called, `builder.eps` reads as the option's value or its default. It can also be assigned.
    """

    _builds: ClassVar[Any]
    _by_optimizer: ClassVar[dict[type, type]] = {}

    def __init_subclass__(cls, builds: Any = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        dataclasses.dataclass(cls, init=False, repr=False)
        if builds is not None:
            cls.__doc__ = f"Builds `{builds.__name__}`."
            cls._builds, cls._by_optimizer[builds] = builds, cls
            cls.__signature__ = builds._signature  # type: ignore[attr-defined]
            for name, parameter in builds._signature.parameters.items():
                setattr(cls, name, Field(parameter))

    def __init__(self, *args: Any, **options: Any) -> None:
        given = canonical_names(options, self._builds._options, type(self).__name__)
        try:
            given = self._builds._signature.bind_partial(*args, **given).arguments
        except TypeError as error:
            raise BuildError(f"{type(self).__name__} was given {error}.") from None
        for name, value in given.items():
            # `dataclasses.replace` passes every field, and `compat`'s constructors take only some.
            if plain(value) is not self._builds._signature.parameters[name].default:
                setattr(self, name, value)

    @classmethod
    def new(cls: Callable[P, Owner], *args: P.args, **options: P.kwargs) -> Owner:
        """The constructor under its Rust name."""
        return cls(*args, **options)

    def build(self) -> Built:
        """Build a new optimizer. A missing or invalid option raises `BuildError`."""
        given = {name: x for name, x in vars(self).items() if name in self._builds._options}
        return self._builds(**given)  # type: ignore[no-any-return]

    def clone(self) -> Self:
        """An independent copy of the builder, with the same options."""
        return copy.copy(self)

    def __repr__(self) -> str:
        shown = (name for name in self._builds._options if name not in COMMON or name in vars(self))
        setters = "".join(f".{name}({getattr(self, name)!r})" for name in shown)
        return f"{type(self).__name__}(){setters}"

    if not TYPE_CHECKING:  # or mypy would accept every misspelt setter

        def __getattr__(self, name):
            if option := canonical(name, self._builds._options):
                return getattr(self, option)
            is_built = hasattr(self._builds, name)
            hint = "Call `build()` first." if is_built else suggest(name, self._builds._options)
            raise AttributeError(f"{type(self).__name__} has no setter {name!r}. {hint}")

        def __setattr__(self, name, value):
            option = canonical(name, self._builds._options)
            if option is None and not name.startswith("_") and "_builds" in vars(type(self)):
                self.__getattr__(name)  # a misspelt option would not be built
            super().__setattr__(option or name, value)
