"""The base of the typed builders."""

from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar

from mlx_optim.errors import suggest
from mlx_optim.options.settings import Groups
from mlx_optim.options.types import canonical
from mlx_optim.precision.slots import Precision
from mlx_optim.transforms.base import Transforms

__all__ = ["Builder"]

Built = TypeVar("Built")


class Builder(Generic[Built]):
    """Collects options; each setter returns the builder. `build` checks them."""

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
        return cls(*required, **options)

    def build(self) -> Built:
        return self._builds(**self._values)  # type: ignore[no-any-return]

    def transforms(self, transforms: Transforms) -> Self:
        return self._set("transforms", transforms)

    def groups(self, groups: Groups) -> Self:
        return self._set("groups", groups)

    def skip_nonfinite(self, skip_nonfinite: bool) -> Self:
        return self._set("skip_nonfinite", skip_nonfinite)

    def precision(self, precision: Precision) -> Self:
        return self._set("precision", precision)

    def _set(self, name: str, value: Any) -> Self:
        self._values[canonical(name, self._builds._options) or name] = value
        return self

    def __repr__(self) -> str:
        setters = "".join(f".{name}({value!r})" for name, value in self._values.items())
        return f"{type(self).__name__}(){setters}"

    if not TYPE_CHECKING:  # or mypy would accept every misspelt setter

        def __getattr__(self, name):
            """Setters for aliases, and for the options of optimizers from outside this package."""
            if canonical(name, self._builds._options):
                return lambda value: self._set(name, value)
            hint = suggest(name, self._builds._options)
            raise AttributeError(f"{type(self).__name__} has no setter {name!r}. {hint}")


class FindsBuilder:
    """`X.builder` is the builder class of `X`, made on demand if there is no typed one."""

    def __get__(self, instance: object, owner: type) -> type:
        known = Builder._by_optimizer.get(owner)
        return known or type(f"{owner.__name__}Builder", (Builder,), {}, builds=owner)
