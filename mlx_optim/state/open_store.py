"""The state of an optimizer without a rule, whose own code may keep anything in it."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import mlx.core as mx

from mlx_optim.errors import CheckpointError
from mlx_optim.kernels.rule import Slots
from mlx_optim.state.counters import SharedCounters
from mlx_optim.state.layout import CAPTURED, EXTRAS, handle, kind_of
from mlx_optim.state.store import METRICS, Commit, Store
from mlx_optim.storage.snapshot import Snapshot
from mlx_optim.tree.paths import Path, Tree, dotted, flatten, insert, undotted

PYTHON_VALUES = "python_values"
_LEAF = "<leaf>"


class OpenStore(Store):
    """A store that keeps all its state in `tree`, and has no `entries`."""

    def __init__(self, kind: str, keeps_scalars: bool) -> None:
        """With `keeps_scalars`, arrays at the top are options, which a load does not drop."""
        super().__init__(kind)
        self._keeps_scalars = keeps_scalars
        self._set_aside: dict[str, mx.array] = {}
        self.write({"step": mx.array(0, mx.uint64)})

    def note_new_python_value(self) -> None:
        """Invalidate compiled steps, which have the old Python value baked in."""
        if self.draft is None and not self.is_captured():
            self._invalidate()

    def overwrite(self, tree: Mapping[str, Any]) -> None:
        """Copy in another tree's contents, keeping the key order that a compiled step expects."""
        for key in self.tree.keys() - tree.keys():
            del self.tree[key]
        dict.update(self.tree, {**tree, CAPTURED: self.captured})

    def snapshot(self) -> Snapshot:
        self.require()
        snapshot = self.read(self.tree)
        for path, value in snapshot.options.get(PYTHON_VALUES, ()):
            if not all(isinstance(x, int | float | str | None) for _, x in flatten(value)):
                raise CheckpointError(f"A file cannot hold {value!r}, the state {dotted(path)!r}.")
        return snapshot

    def read(self, tree: Tree) -> Snapshot:
        snapshot = Snapshot(kind_of(tree))
        parts = list(_parts(tree, ()))
        entry_paths = {path[:-1] for path, leaf in parts if isinstance(leaf, mx.array)}
        for path, leaf in parts:
            if not isinstance(leaf, mx.array):
                snapshot.options.setdefault(PYTHON_VALUES, []).append([list(path), leaf])
            elif len(path) == 1 or path[0] == EXTRAS:
                snapshot.scalars[str(path[-1])] = handle(leaf)
            else:
                # A slot may be a list or a dict itself, and then its arrays get dotted names.
                depth = next(i for i in range(1, len(path)) if path[:i] in entry_paths)
                name = dotted(path[depth:])
                if undotted(name) != path[depth:]:  # only a path keeps a key with dots whole
                    depth, name = len(path), _LEAF
                snapshot.slots.setdefault(path[:depth], {})[name] = handle(leaf)
        return snapshot

    def prepare(self, snapshot: Snapshot, defaults: Slots, is_fresh: bool = False) -> Commit:
        """`defaults` are the engine's own scalars."""
        self.check(snapshot)
        kept = self._top_level() if self._keeps_scalars else {}
        scalars = kept | {"step": mx.array(0, mx.uint64)} | snapshot.scalars
        extras = {name: scalars.pop(name, default) for name, default in defaults.items()}
        tree = {name: array for name, array in scalars.items() if name not in METRICS}
        try:
            for path, slots in snapshot.slots.items():
                for name, array in slots.items():
                    insert(tree, path if name == _LEAF else (*path, *undotted(name)), array)
            for path, value in snapshot.options.get(PYTHON_VALUES, ()):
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
