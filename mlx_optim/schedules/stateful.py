"""Saving and validated loading, for schedulers that keep their state on the host."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from mlx_optim.errors import BuildError, CheckpointError
from mlx_optim.options.checks import Check, checked
from mlx_optim.schedules.base import format_call


class Stateful:
    """An object whose attributes are its `_SETTINGS` and its `_PROGRESS`, each with a check."""

    _SETTINGS: ClassVar[dict[str, Check]] = {}
    _PROGRESS: ClassVar[dict[str, Check]] = {}

    def state_dict(self) -> dict[str, Any]:
        """The settings and the progress, as values that strict JSON can hold."""
        return {"class": type(self).__name__, **self._values(self._fields())}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restores settings and progress, or raises `CheckpointError` and changes nothing."""
        kind, expected = type(self).__name__, self._fields()
        if not isinstance(state_dict, Mapping):
            raise CheckpointError(
                f"The state of a {kind} is a dict, not {type(state_dict).__name__}."
            )
        fields = dict(state_dict)
        if (saved_kind := fields.pop("class", None)) != kind:
            raise CheckpointError(f"The saved state is of class {saved_kind!r}, not {kind!r}.")
        missing = [name for name in expected if name not in fields]
        unknown = [name for name in fields if name not in expected]
        if missing or unknown:
            raise CheckpointError(
                f"The saved state does not fit a {kind}: missing {missing}, unknown {unknown}."
            )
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
        return {name: copy.deepcopy(getattr(self, name)) for name in names}
