"""A builder's field, which in Rust is a value and a setter under one name."""

import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar

P = ParamSpec("P")
Owner = TypeVar("Owner")


class Field(Generic[Owner, P]):
    """A builder's option: calling it sets the option, and any other use reads `value`.

    `value` is the option's value at the time when the attribute was read.
    """

    def __init__(self, value: Any, setter: Callable[P, Owner]) -> None:
        self.value, self.__wrapped__ = value, setter

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Owner:
        return self.__wrapped__(*args, **kwargs)

    def __eq__(self, other: object) -> Any:
        return self.value == plain(other)

    def __hash__(self) -> int:
        return hash(self.value)

    def __repr__(self) -> str:
        return repr(self.value)

    def __str__(self) -> str:
        return str(self.value)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __float__(self) -> float:
        return float(self.value)

    def __int__(self) -> int:
        return int(self.value)

    def __len__(self) -> int:
        return len(self.value)

    def __iter__(self) -> Iterator[Any]:
        yield from self.value

    def __getitem__(self, key: Any) -> Any:
        return self.value[key]

    def __neg__(self) -> Any:
        return -self.value

    def __abs__(self) -> Any:
        return abs(self.value)


def plain(value: Any) -> Any:
    """Unwrap a `Field`, which is callable and so would be mistaken for a schedule."""
    return value.value if isinstance(value, Field) else value


def _forward(name: str, is_reflected: bool = False) -> None:
    apply = getattr(operator, name)

    def method(self: Any, other: Any) -> Any:
        return apply(other, self.value) if is_reflected else apply(self.value, plain(other))

    setattr(Field, f"__{'r' * is_reflected}{name}__", method)


for _name in ("lt", "le", "gt", "ge"):
    _forward(_name)
for _name in ("add", "sub", "mul", "truediv", "pow"):
    _forward(_name)
    _forward(_name, is_reflected=True)


if TYPE_CHECKING:

    class setter(Generic[P]):
        """Tells a type checker that a builder hands this method out as a `Field`."""

        def __init__(self, method: Callable[Concatenate[Any, P], Any]) -> None: ...

        def __get__(self, instance: Owner, owner: Any = None) -> Field[Owner, P]: ...

        def __set__(self, instance: Any, value: Any) -> None: ...

else:

    def setter(method):
        return method
