"""The base of the typed builders."""

import copy
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar

from mlx_optim.errors import suggest
from mlx_optim.options.checks import Guard
from mlx_optim.options.field import Field, plain, setter
from mlx_optim.options.settings import COMMON, Groups
from mlx_optim.options.types import canonical
from mlx_optim.precision.slots import Precision
from mlx_optim.transforms.base import Transforms

__all__ = ["Builder"]

Built = TypeVar("Built")


class Builder(Generic[Built]):
    """Collects an optimizer's options, which `build` checks.

    Each option has a setter, which changes the builder and returns it: `builder.eps(1e-6)`. Not
    called, `builder.eps` reads as the option's value or its default. It can also be assigned.
    """

    _builds: ClassVar[Any]
    _by_optimizer: ClassVar[dict[type, type]] = {}

    def __init_subclass__(cls, builds: type | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if builds is not None:
            cls._builds = builds
            cls._by_optimizer[builds] = cls

    def __init__(self, *required: Any, **options: Any) -> None:
        self._values: dict[str, Any] = {}
        for name, value in (*zip(self._builds._options, required), *options.items()):
            self._set(name, value)

    @classmethod
    def new(cls, *required: Any, **options: Any) -> Self:
        """The constructor under its Rust name."""
        return cls(*required, **options)

    def build(self) -> Built:
        """Build a new optimizer. A missing or invalid option raises `BuildError`."""
        return self._builds(**self._values)  # type: ignore[no-any-return]

    def clone(self) -> Self:
        """An independent copy of the builder, with the same options."""
        return copy.copy(self)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _values=dict(self._values))
        return twin

    @setter
    def transforms(self, transforms: Transforms) -> Self:
        return self._set("transforms", transforms)

    @setter
    def groups(self, groups: Groups) -> Self:
        return self._set("groups", groups)

    @setter
    def skip_nonfinite(self, skip_nonfinite: Guard) -> Self:
        return self._set("skip_nonfinite", skip_nonfinite)

    @setter
    def precision(self, precision: Precision) -> Self:
        return self._set("precision", precision)

    def _set(self, name: str, value: Any) -> Self:
        self._values[canonical(name, self._builds._options) or name] = plain(value)
        return self

    def _fields(self) -> dict[str, Any]:
        """Each option's value or default. A required option is None until it is set."""
        parameters = self._builds._signature.parameters.values()
        defaults = {p.name: None if p.default is p.empty else p.default for p in parameters}
        return defaults | self._values

    def __repr__(self) -> str:
        shown = ((n, x) for n, x in self._fields().items() if n not in COMMON or n in self._values)
        return f"{type(self).__name__}(){''.join(f'.{name}({x!r})' for name, x in shown)}"

    if not TYPE_CHECKING:  # or mypy would accept every misspelt setter

        def __getattribute__(self, name):
            option = _option_of(type(self), name)
            if option is None or name in vars(self):
                return super().__getattribute__(name)
            # Aliases have no method, nor have the options of optimizers from outside this package.
            has_method = hasattr(type(self), name)
            method = super().__getattribute__(name) if has_method else partial(self._set, name)
            return Field(self._fields()[option], method)

        def __getattr__(self, name):
            hint = suggest(name, self._builds._options)
            raise AttributeError(f"{type(self).__name__} has no setter {name!r}. {hint}")

        def __setattr__(self, name, value):
            if _option_of(type(self), name) and "_values" in vars(self):
                self._set(name, value)
            else:
                super().__setattr__(name, value)


def _option_of(builder: Any, name: str) -> str | None:
    return None if name.startswith("_") else canonical(name, builder._builds._options)


class FindsBuilder:
    """`X.builder` is the builder class of `X`, made on demand if there is no typed one."""

    def __get__(self, instance: object, owner: type) -> type:
        known = Builder._by_optimizer.get(owner)
        return known or type(f"{owner.__name__}Builder", (Builder,), {}, builds=owner)
