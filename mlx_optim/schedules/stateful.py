"""Saving and validated loading, for schedulers that keep their state on the host."""

import copy
import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar, dataclass_transform

from mlx_optim.errors import BuildError, CheckpointError
from mlx_optim.options.checks import Check, checked
from mlx_optim.schedules.base import check_of, format_call


class Stateful:
    """An object whose attributes are its `_SETTINGS` and its `_PROGRESS`, each with a check."""

    _SETTINGS: ClassVar[dict[str, Check]] = {}
    _PROGRESS: ClassVar[dict[str, Check]] = {}
    _OPTIONAL: ClassVar[tuple[str, ...]] = ()
    """Fields that a saved state may lack, and that are None then. Their attributes are private."""

    def state_dict(self) -> dict[str, Any]:
        """The settings and the progress, as values that strict JSON can hold."""
        return {"class": type(self).__name__, **self._values(self._fields())}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restores settings and progress, or raises `CheckpointError` and changes nothing."""
        kind, expected = type(self).__name__, self._fields()
        if not isinstance(state_dict, Mapping):
            raise CheckpointError(f"A {kind}'s state is a dict, not {type(state_dict).__name__}.")
        fields: dict[str, Any] = dict.fromkeys(self._OPTIONAL) | dict(state_dict)
        if (saved_kind := fields.pop("class", None)) != kind:
            raise CheckpointError(f"The saved state is of class {saved_kind!r}, not {kind!r}.")
        missing = [name for name in expected if name not in fields]
        unknown = [name for name in fields if name not in expected]
        if missing or unknown:
            raise CheckpointError(f"Cannot load this {kind}: missing {missing}, unknown {unknown}.")
        try:
            self._restore(checked(fields, expected))
        except BuildError as error:
            raise CheckpointError(f"Cannot load this {kind}: {error}") from error

    def _fields(self) -> dict[str, Check]:
        return self._SETTINGS | self._PROGRESS

    def __repr__(self) -> str:
        return format_call(type(self).__name__, self._values(self._SETTINGS))

    def _restore(self, fields: dict[str, Any]) -> None:
        """Assign validated values. An override may raise `BuildError` before assigning any."""
        vars(self).update(fields)

    def _values(self, names: Iterable[str]) -> dict[str, Any]:
        attributes = {name: f"_{name}" if name in self._OPTIONAL else name for name in names}
        return {name: copy.deepcopy(getattr(self, held)) for name, held in attributes.items()}

    def __post_init__(self) -> None:
        vars(self).update(checked({n: vars(self)[n] for n in self._SETTINGS}, self._SETTINGS))


Kind = TypeVar("Kind", bound=type[Stateful])


@dataclass_transform(eq_default=False)
def with_settings(cls: Kind) -> Kind:
    """Make a dataclass, whose annotated attributes are its arguments and its `_SETTINGS`."""
    declared = inspect.get_annotations(cls).items()
    cls._SETTINGS = cls._SETTINGS | {name: check_of(x) for name, x in declared if name[0] != "_"}
    return dataclass(eq=False, repr=False)(cls)  # type: ignore[return-value]
