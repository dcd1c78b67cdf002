"""The state of an optimizer written for MLX, whose own code may keep anything in it."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import mlx.core as mx

from mlx_optim.errors import BuildError, CheckpointError
from mlx_optim.kernels.rule import Slots
from mlx_optim.state.counters import SharedCounters
from mlx_optim.state.layout import CAPTURED, EXTRAS, kind_of
from mlx_optim.state.store import METRICS, Commit, Store
from mlx_optim.storage.snapshot import Snapshot
from mlx_optim.tree.paths import Path, Tree, dotted, flatten, insert, replace_leaves, undotted

_PYTHON_VALUES = "python_values"


class Draft:
    """A copy of the state for the optimizer's code to change, with a record of the old values."""

    def __init__(self, tree: Tree) -> None:
        self.before = dict(flatten(tree))
        self.tree = replace_leaves(tree, map(_handle, self.before.values()))

    def note(self, path: Path, entry: Tree) -> None:
        """Record a parameter's initial state, which a skipped step must restore."""
        self.before |= {path + rest: _handle(leaf) for rest, leaf in flatten(entry)}

    def undo_unless(self, applied: mx.array, owner: str) -> None:
        """Select the old arrays, on the device, if the step is skipped."""

        def selected(path: Path, new: Any) -> Any:
            old = self.before.get(path)
            if isinstance(new, mx.array) and isinstance(old, mx.array) and new.shape == old.shape:
                return mx.where(applied, new, old)
            if isinstance(new, mx.array) or isinstance(old, mx.array) or new != old:
                raise BuildError(
                    f"{owner} cannot skip a step on the device, since its state {dotted(path)!r} "
                    "changes, and is not an array of fixed shape that init_single makes."
                )
            return new

        self.tree = replace_leaves(self.tree, [selected(*leaf) for leaf in flatten(self.tree)])


class OpenStore(Store):
    """A store that keeps all its state in `tree`, and has no `entries`."""

    def __init__(self, kind: str) -> None:
        super().__init__(kind)
        self.draft: Draft | None = None
        self._set_aside: dict[str, mx.array] = {}
        self.write({"step": mx.array(0, mx.uint64)})

    def swap_tree(self, tree: Tree, draft: Draft | None) -> None:
        """Swap in a draft's tree, so that a failed step changes nothing. None swaps back."""
        tree[CAPTURED] = self.captured
        self.tree, self.draft = tree, draft

    def note_new_python_value(self) -> None:
        """Invalidate compiled steps, which have the old Python value baked in."""
        if self.draft is None and not self.is_captured():
            self._invalidate()

    def overwrite(self, tree: Mapping[str, Any]) -> None:
        """Copy in another tree's contents, keeping the key order that a compiled step expects."""
        for key in self.tree.keys() - tree.keys():
            del self.tree[key]
        self.tree.update({**tree, CAPTURED: self.captured})

    def snapshot(self) -> Snapshot:
        self.require()
        snapshot = self.read(self.tree)
        for path, value in snapshot.options.get(_PYTHON_VALUES, ()):
            if not all(isinstance(x, int | float | str | None) for _, x in flatten(value)):
                raise CheckpointError(f"A file cannot hold {value!r}, the state {dotted(path)!r}.")
        return snapshot

    def read(self, tree: Tree) -> Snapshot:
        snapshot = Snapshot(kind_of(tree))
        parts = list(_parts(tree, ()))
        entry_paths = {path[:-1] for path, leaf in parts if isinstance(leaf, mx.array)}
        for path, leaf in parts:
            if not isinstance(leaf, mx.array):
                snapshot.options.setdefault(_PYTHON_VALUES, []).append([list(path), leaf])
            elif len(path) == 1 or path[0] == EXTRAS:
                snapshot.scalars[str(path[-1])] = _handle(leaf)
            else:
                # A slot may be a list or a dict itself, and then its arrays get dotted names.
                depth = next(i for i in range(1, len(path)) if path[:i] in entry_paths)
                snapshot.slots.setdefault(path[:depth], {})[dotted(path[depth:])] = _handle(leaf)
        return snapshot

    def prepare(self, snapshot: Snapshot, defaults: Slots, is_fresh: bool = False) -> Commit:
        """`defaults` are the preprocessor's scalars. Other scalars that the snapshot lacks stay."""
        self.check(snapshot)
        scalars = self._top_level() | {"step": mx.array(0, mx.uint64)} | snapshot.scalars
        extras = {name: scalars.pop(name, default) for name, default in defaults.items()}
        tree = {name: array for name, array in scalars.items() if name not in METRICS}
        try:
            for path, slots in snapshot.slots.items():
                for name, array in slots.items():
                    insert(tree, (*path, *undotted(name)), array)
            for path, value in snapshot.options.get(_PYTHON_VALUES, ()):
                insert(tree, tuple(path), copy.deepcopy(value))
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise CheckpointError(f"The saved state is not a tree: {error}") from None
        mx.eval(tree, extras)  # a lazy array is tied to its file and its thread

        def commit() -> None:
            self._restore({}, {}, SharedCounters())
            self.overwrite(tree)
            self.write(extras)

        return commit

    def release(self) -> None:
        self._set_aside = self._top_level()
        super().release()

    def _top_level(self) -> dict[str, mx.array]:
        tree = self._set_aside if self.released else self.tree
        return {name: leaf for name, leaf in tree.items() if isinstance(leaf, mx.array)}


def _handle(leaf: Any) -> Any:
    """A new handle on an array's memory, which `+=` on the old one cannot reach."""
    return copy.copy(leaf) if isinstance(leaf, mx.array) else leaf


def _parts(node: Tree, path: Path) -> Iterator[tuple[Path, Any]]:
    """Yield a tree's leaves. A list or tuple without any array counts as one leaf."""
    if isinstance(node, dict):
        for key, child in node.items():
            yield from _parts(child, (*path, str(key)))
    elif isinstance(node, list | tuple) and any(isinstance(x, mx.array) for _, x in flatten(node)):
        for index, child in enumerate(node):
            yield from _parts(child, (*path, index))
    else:
        yield path, node
