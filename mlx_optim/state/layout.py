"""The layout of `state`: its reserved keys, where each parameter's slots lie, and dotted keys."""

import copy
import os
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import mlx.core as mx

from mlx_optim.errors import CheckpointError
from mlx_optim.kernels.rule import Slots
from mlx_optim.quirks.capture import Captured, put_back
from mlx_optim.storage import files, foreign
from mlx_optim.storage.snapshot import Snapshot
from mlx_optim.tree.paths import Path, Tree, dotted, flatten

TOP_LEVEL = ("step", "learning_rate")
EXTRAS = "_optim"
CAPTURED = "_captured"
_RESERVED = (*TOP_LEVEL, EXTRAS, CAPTURED)


def location_of(path: Path) -> Path:
    """A parameter called `step` is kept under `step_`, one called `step_` under `step__`."""
    return (f"{path[0]}_", *path[1:]) if str(path[0]).rstrip("_") in _RESERVED else path


def parameter_at(location: Path) -> Path:
    first = str(location[0])
    return (first.removesuffix("_"), *location[1:]) if first.rstrip("_") in _RESERVED else location


def read_state(tree: Tree) -> Snapshot:
    """Parse a state dict: ours, MLX's, or either after `tree_unflatten`."""
    snapshot = Snapshot(kind_of(tree))
    for path, leaf in flatten({key: part for key, part in tree.items() if key != CAPTURED}):
        if not isinstance(leaf, mx.array):
            raise CheckpointError(f"The state has {leaf!r} at {dotted(path)!r}, not an array.")
        if len(path) == 1 or path[0] == EXTRAS:
            snapshot.scalars[str(path[-1])] = leaf
        else:
            snapshot.slots.setdefault(parameter_at(path[:-1]), {})[str(path[-1])] = leaf
    return snapshot


def kind_of(tree: Tree) -> str | None:
    """The `KIND` of the optimizer that this state belongs to, if the state records it."""
    if not isinstance(tree, dict):
        raise CheckpointError(f"An optimizer's state is a dict, not {type(tree).__name__}.")
    return getattr(tree, "kind", None)


def copied(arrays: Mapping[str, mx.array]) -> Slots:
    """New arrays that share the memory, but that `+=` on the originals does not change."""
    return {name: copy.copy(array) for name, array in arrays.items()}


def handle(leaf: Any) -> Any:
    """A new handle on an array's memory, which `+=` on the old one cannot reach."""
    return copy.copy(leaf) if isinstance(leaf, mx.array) else leaf


def refill(tree: Tree, change: Callable[[Any], Any]) -> Callable[[], None]:
    """Return a function that puts the present leaves, changed, back into the same containers."""
    contents: list[tuple[Any, list[Any]]] = []

    def changed(node: Any) -> Any:
        if isinstance(node, tuple):
            items = list(map(changed, node))
            return type(node)(*items) if hasattr(node, "_fields") else type(node)(items)
        if isinstance(node, list):
            contents.append((node, list(map(changed, node))))
        elif not isinstance(node, dict):
            return change(node)
        elif not isinstance(node, Captured):
            contents.append((node, [(key, changed(child)) for key, child in node.items()]))
        return node

    changed(tree)
    return partial(put_back, contents)


class StateDict(dict[str, Any]):
    """A nested dict in MLX's layout, which also takes dotted keys such as "layers.0.weight"."""

    kind: str | None = None
    owner: weakref.ref[Any] | None = None
    """The optimizer that `update` restores this state into."""
    outermost: weakref.ref[Any] | None = None
    """The optimizer whose `state` last returned this dict. It may be a `Sharded` around `owner`."""

    def update(self, *args: Any, **kwargs: Any) -> None:
        """Restore as assigning `state` does. Merely swapping entries could reorder the arrays."""
        if self.owner is None or (optimizer := self.owner()) is None:
            super().update(*args, **kwargs)
        else:
            optimizer.state = self | dict(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # Pass the items to the constructor: `__setitem__` would treat a dotted key as nested.
        return type(self), (dict(self),), {"kind": self.kind}

    def __missing__(self, key: str) -> Any:
        if (place := self._nested(key)) is None:
            raise KeyError(key)
        return place[0][place[1]]

    def __setitem__(self, key: str, value: Any) -> None:
        if not super().__contains__(key) and (place := self._nested(key)):
            place[0][place[1]] = value
        else:
            super().__setitem__(key, value)

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or self._nested(key) is not None

    def get(self, key: str, default: Any = None, /) -> Any:
        """`state[key]`, or the default."""
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self, key: str, default: Any = None, /) -> Any:
        """`state[key]`, which is first set to the default if there is none."""
        return self[key] if key in self else super().setdefault(key, default)

    def _nested(self, key: object) -> tuple[Any, Any] | None:
        if not isinstance(key, str) or "." not in key:
            return None
        first, _, rest = key.partition(".")
        return _find(self, f"{location_of((first,))[0]}.{rest}") or _find(self, key)

    def flatten(self) -> list[tuple[str, mx.array]]:
        """Pairs of a key and an array, as mlx-rs gives them.

        For an optimizer or a slot that mlx-rs lacks, these are the arrays of `tree_flatten`.
        """
        if (pairs := self._as_in_rust()) is not None:
            return pairs
        return [(dotted(path), x) for path, x in flatten(self) if isinstance(x, mx.array)]

    def save_safetensors(self, path: str | os.PathLike[str]) -> None:
        """Write mlx-rs's file, or the optimizer's own if mlx-rs lacks it or one of its slots."""
        is_rust = self._as_in_rust() is not None
        if is_rust and not (self.outermost and self.outermost()):
            files.save_optimizer(path, read_state(self), "mlx-rs", background=False)
        else:
            self._optimizer().save(path, "mlx-rs" if is_rust else "mlx_optim")

    def load_safetensors(self, path: str | os.PathLike[str], *, step: int | None = None) -> None:
        """The optimizer's `load`."""
        self._optimizer().load(path, step=step)

    def _as_in_rust(self) -> list[tuple[str, mx.array]] | None:
        try:
            return list(foreign.rust_tensors(read_state(self)))
        except CheckpointError:
            return None

    def _optimizer(self) -> Any:
        if (optimizer := self.outermost and self.outermost()) is None:
            raise CheckpointError(
                "This state is a copy, or no variable holds its optimizer any more."
            )
        return optimizer


def _find(node: Any, name: str) -> tuple[Any, Any] | None:
    """The container and the key that a dotted name leads to. Keys may hold dots themselves."""
    for end in [*(at for at, letter in enumerate(name) if letter == "."), len(name)]:
        key: Any = name[:end]
        if isinstance(node, list | tuple) and key.isdecimal() and int(key) < len(node):
            key = int(key)
        elif not (isinstance(node, dict) and dict.__contains__(node, key)):
            continue
        if found := (node, key) if end == len(name) else _find(node[key], name[end + 1 :]):
            return found
    return None
