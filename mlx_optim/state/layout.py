"""The layout of `state`: its reserved keys, and where each parameter's slots lie."""

import copy
from collections.abc import Mapping

import mlx.core as mx

from mlx_optim.errors import CheckpointError
from mlx_optim.kernels.rule import Slots
from mlx_optim.storage.snapshot import Snapshot
from mlx_optim.tree.paths import Path, Tree, dotted, flatten

TOP_LEVEL = ("step", "learning_rate")
EXTRAS = "_optim"
CAPTURED = "_captured"
_RESERVED = (*TOP_LEVEL, EXTRAS, CAPTURED)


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


def read_state(tree: Tree) -> Snapshot:
    """Understand a state dict: ours, MLX's, or either after `tree_unflatten`."""
    snapshot = Snapshot(kind_of(tree))
    for path, leaf in flatten({key: part for key, part in tree.items() if key != CAPTURED}):
        if not isinstance(leaf, mx.array):
            raise CheckpointError(f"The state has {leaf!r} at {dotted(path)!r}, no array.")
        if len(path) == 1 or path[0] == EXTRAS:
            snapshot.scalars[str(path[-1])] = leaf
        else:
            snapshot.slots.setdefault(parameter_at(path[:-1]), {})[str(path[-1])] = leaf
    return snapshot


def kind_of(tree: Tree) -> str | None:
    """Whose state this is, if it says."""
    if not isinstance(tree, dict):
        raise CheckpointError(f"An optimizer's state is a dict, not {type(tree).__name__}.")
    return getattr(tree, "kind", None)


def copied(arrays: Mapping[str, mx.array]) -> Slots:
    """New handles on the same memory, which `+=` on the old ones cannot reach."""
    return {name: copy.copy(array) for name, array in arrays.items()}
