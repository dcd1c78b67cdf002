"""The layout of `state`: its reserved keys, and the two kinds of dict that it is made of."""

import weakref
from typing import Any

from mlx_optim.tree.paths import Path

TOP_LEVEL = ("step", "learning_rate")
EXTRAS = "_optim"
CAPTURED = "_captured"
_RESERVED = (*TOP_LEVEL, EXTRAS, CAPTURED)


class StateDict(dict[str, Any]):
    """Remembers whose it is."""

    kind: str | None = None
    owner: weakref.ref[Any] | None = None

    def update(self, *args: Any, **kwargs: Any) -> None:
        """Restore as assigning `state` does. Merely swapping entries could reorder the arrays."""
        if self.owner is None or (optimizer := self.owner()) is None:
            super().update(*args, **kwargs)
        else:
            optimizer.state = self | dict(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {"kind": self.kind}


class Captured(dict[str, Any]):
    """Arrays that `mx.compile` captures, but that `tree_flatten` and `tree_map` pass over.

    They restate Python values, so they are not worth saving, and without them a flattened state
    is exactly what `mlx.optimizers` writes and reads.
    """

    def items(self) -> Any:
        return ()

    def __reduce__(self) -> tuple[Any, ...]:
        return Captured, (list(dict.items(self)),)


def location_of(path: Path) -> Path:
    """A parameter called `step` is kept under `step_`, one called `step_` under `step__`."""
    first = path[0]
    if isinstance(first, str) and first.rstrip("_") in _RESERVED:
        return (first + "_", *path[1:])
    return path


def parameter_at(location: Path) -> Path:
    first = str(location[0])
    if first.rstrip("_") in _RESERVED:
        return (first.removesuffix("_"), *location[1:])
    return location
