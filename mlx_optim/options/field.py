"""A builder's field, which in Rust is a value and a setter under one name."""

import copy
import operator
from collections.abc import Iterator
from inspect import Parameter, Signature
from typing import TYPE_CHECKING, Any, Generic, TypeVar

Owner = TypeVar("Owner")
T = TypeVar("T")


class BoundField(Generic[Owner, T]):
    """A builder's option: calling it sets the option, and any other use reads `value`.

    `value` is the option's value at the time when the attribute was read.
    """

    def __init__(self, builder: Owner, name: str, value: Any) -> None:
        self._builder, self._name, self.value = builder, name, value
        self.__signature__ = Signature([Parameter(name, Parameter.POSITIONAL_OR_KEYWORD)])

    def __call__(self, *value: "T | BoundField[Any, Any]", **by_name: T) -> Owner:
        if len(value) > 1:
            raise TypeError(f"{self._name} takes one value. Write {self._name}({value}).")
        setattr(self._builder, self._name, *self.__signature__.bind(*value, **by_name).args)
        return self._builder

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """The bare value, which is what `dataclasses.asdict` should give."""
        return copy.deepcopy(self.value, memo)

    if TYPE_CHECKING:  # `_forward` defines these

        def __eq__(self, other: object) -> Any: ...
        def __float__(self) -> float: ...
        def __int__(self) -> int: ...
        def __len__(self) -> int: ...
        def __iter__(self) -> Iterator[Any]: ...
        def __getitem__(self, key: Any) -> Any: ...
        def __neg__(self) -> Any: ...
        def __abs__(self) -> Any: ...


def plain(value: Any) -> Any:
    """Unwrap a `BoundField`, which is callable and so would be mistaken for a schedule."""
    return value.value if isinstance(value, BoundField) else value


def _forward(function: Any, *, reflects: bool = False) -> None:
    """Give `BoundField` the special method behind this function, applied to its value."""

    def method(*operands: Any) -> Any:
        return function(*map(plain, operands))

    setattr(BoundField, f"__{function.__name__}__", method)
    if reflects:
        setattr(BoundField, f"__r{function.__name__}__", lambda self, other: method(other, self))


for _function in (repr, str, format, hash, bool, float, int, len, iter, abs):
    _forward(_function)
for _name in ("eq", "lt", "le", "gt", "ge", "neg", "getitem"):
    _forward(getattr(operator, _name))
for _name in ("add", "sub", "mul", "truediv", "pow"):
    _forward(getattr(operator, _name), reflects=True)
