"""What the schedulers that keep state on the host share: saving, and a load that checks first."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, ClassVar

from mlx_optim.errors import BuildError, CheckpointError
from mlx_optim.options.checks import Check, checked
from mlx_optim.schedules.base import format_call


def saved_fields(owner: object, state: object, names: Collection[str]) -> dict[str, Any]:
    """The fields of a `state_dict()`, if it is from the same class and has exactly `names`."""
    kind = type(owner).__name__
    if not isinstance(state, Mapping):
        raise CheckpointError(f"The state of a {kind} is a dict, not {type(state).__name__}.")
    fields = dict(state)
    if (saved_kind := fields.pop("class", None)) != kind:
        raise CheckpointError(f"The saved state is of class {saved_kind!r}, not {kind!r}.")
    missing = [name for name in names if name not in fields]
    unknown = [name for name in fields if name not in names]
    if missing or unknown:
        raise CheckpointError(
            f"The saved state does not fit a {kind}: missing {missing}, unknown {unknown}."
        )
    return fields


class Stateful:
    """An object whose attributes are its `_SETTINGS` and its `_PROGRESS`, each with a check."""

    _SETTINGS: ClassVar[dict[str, Check]] = {}
    _PROGRESS: ClassVar[dict[str, Check]] = {}

    def state_dict(self) -> dict[str, Any]:
        """The settings and the progress, as values that strict JSON can hold."""
        return {"class": type(self).__name__, **self._values(self._SETTINGS | self._PROGRESS)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restores settings and progress, or raises `CheckpointError` and changes nothing."""
        fields = saved_fields(self, state_dict, [*self._SETTINGS, *self._PROGRESS])
        try:
            self._restore(checked(fields, self._SETTINGS | self._PROGRESS))
        except BuildError as error:
            raise CheckpointError(f"Cannot load this {type(self).__name__}: {error}") from error

    def __repr__(self) -> str:
        return format_call(type(self).__name__, self._values(self._SETTINGS))

    def _restore(self, fields: dict[str, Any]) -> None:
        """Takes on clean values. An override may raise `BuildError` before it does."""
        vars(self).update(fields)

    def _values(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}
