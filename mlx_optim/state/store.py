"""The `state` dict: one object for life, since a compiled step holds on to it."""

import copy
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from operator import getitem, is_
from typing import Any

import mlx.core as mx

from mlx_optim.errors import CheckpointError, GradientError
from mlx_optim.kernels.rule import Slots
from mlx_optim.quirks.tracing import is_placeholder, is_traced
from mlx_optim.state.commit import Commit
from mlx_optim.state.layout import (
    CAPTURED,
    EXTRAS,
    TOP_LEVEL,
    Captured,
    StateDict,
    location_of,
    parameter_at,
)
from mlx_optim.storage.snapshot import Snapshot
from mlx_optim.tree.model import ModelIndex
from mlx_optim.tree.paths import Path, Tree, dotted, flatten, insert, look_up

UNCAPTURED = (
    "This compiled function does not capture the optimizer's state, so every call would repeat the "
    "first step. Add `optimizer.state` to the `inputs` and `outputs` of `mx.compile`, or use "
    "`training.compile_step`."
)


class Store:
    """Scalars at the top, and each parameter's slots nested like the parameters."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.entries: dict[Path, Slots] = {}
        self.restored = False
        self.released = False
        self._by_name: dict[str, Path] = {}
        self._revision = 1
        self._compiled_against = False
        self._parked: weakref.ref[StateDict] | None = None
        self.tree = self._empty_tree(Captured(revision=mx.array([0], mx.uint8)))
        self.captured: Captured = self.tree[CAPTURED]

    def _empty_tree(self, captured: Captured) -> StateDict:
        tree = StateDict({CAPTURED: captured})
        tree.kind = self.kind
        return tree

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_parked": None}

    # Scalars

    def scalars(self) -> dict[str, mx.array]:
        top = {name: self.tree[name] for name in TOP_LEVEL if name in self.tree}
        return top | self.tree.get(EXTRAS, {})  # type: ignore[no-any-return]

    def scalars_to_read(self) -> dict[str, mx.array]:
        """For users: `optimizer.learning_rate *= 0.5` must not edit the state before it assigns."""
        self.require()
        return _copied(self.scalars())

    def write(self, scalars: Mapping[str, mx.array]) -> None:
        for name, value in scalars.items():
            (self.tree if name in TOP_LEVEL else self.tree.setdefault(EXTRAS, {}))[name] = value

    def keep_only(self, names: Iterable[str]) -> None:
        extras = self.tree.get(EXTRAS, {})
        for name in extras.keys() - set(names):
            del extras[name]

    # Compiled steps

    def begin_step(self, *inputs: Sequence[mx.array]) -> bool:
        """Returns whether the step is being compiled without this state among its inputs."""
        self.require()
        if self.is_captured() or any(map(is_traced, self._first_scalar())):
            self._compiled_against = True
            return False
        # `mx.grad` clears the mark of the parameters that it has seen, but not of the gradients.
        return any(is_placeholder(arrays[0]) for arrays in inputs if arrays)

    def is_captured(self) -> bool:
        """Whether `mx.compile` is tracing this step. No other transformation sees the revision."""
        return is_traced(self.captured["revision"])

    def _first_scalar(self) -> list[mx.array]:
        """A state that is passed as an argument after `tree_map` has no revision."""
        return list(self.scalars().values())[:1]

    def invalidate(self) -> None:
        """Make every step that was compiled against this state trace again.

        `mx.compile` traces anew when a captured array changes shape, so one array grows.
        """
        if self._compiled_against:
            self._revision += 1
            self._compiled_against = False
            self.captured["revision"] = mx.array([0] * self._revision, mx.uint8)

    # Slots

    def find(self, path: Path, model: ModelIndex | None) -> Path | None:
        """The entry for a parameter. One that came in as a dotted name may be nested otherwise."""
        if path in self.entries:
            return path
        other = self._by_name.get(dotted(path))
        if other is not None and model is not None and model.has_twins and other in model.paths:
            return None
        return other

    def put(self, path: Path, slots: Slots, replacing: Path | None = None) -> None:
        if replacing is not None and replacing != path and replacing in self.entries:
            del self.entries[replacing]
            self._remove(location_of(replacing))
        self.entries[path] = slots
        self._by_name[dotted(path)] = path
        insert(self.tree, location_of(path), slots)

    def _remove(self, location: Path) -> None:
        parent = look_up(self.tree, location[:-1])
        if isinstance(parent, list):
            parent[int(location[-1])] = {}
        elif parent is not None:
            parent.pop(str(location[-1]), None)
        if len(location) > 1 and parent is not None and not any(parent):
            self._remove(location[:-1])

    def is_intact(self, paths: Iterable[Path]) -> bool:
        """Whether the dict still holds these entries, or was edited from outside."""
        tree, entries = self.tree, self.entries
        return tree.get(CAPTURED) is self.captured and all(
            look_up(tree, location_of(p)) is entries[p] for p in paths if p in entries
        )

    def watch(self, paths: Iterable[Path]) -> Callable[[], bool]:
        """A quick `is_intact` for these paths, for as long as the store itself moves nothing."""
        edges: dict[int, tuple[Any, Any, Any]] = {0: (self.tree, CAPTURED, self.captured)}
        for path in paths:
            node: Any = self.tree
            for part in location_of(path):
                key = int(part) if isinstance(node, list) else str(part)
                edges[id(node[key])] = (node, key, node[key])
                node = node[key]
        return partial(_are_attached, *zip(*edges.values()))

    def homes(self, paths: Sequence[Path], model: ModelIndex | None) -> list[Path | None]:
        """`find` for each path, after checking that those without an entry can be given one."""
        homes = [self.find(path, model) for path in paths]
        newcomers = [path for path, home in zip(paths, homes) if home is None]
        if self.restored and newcomers and model:
            names = set(map(dotted, model.paths))
            if orphans := [name for name in self._by_name if name not in names]:
                raise CheckpointError(
                    f"The restored state is for {orphans[0]!r}, which this model lacks, and has "
                    f"nothing for {dotted(newcomers[0])!r}. Was the parameter renamed?"
                )
        for path in newcomers if model is None else ():
            if look_up(self.tree, location_of(path)) or any(
                path[:i] in self.entries for i in range(len(path))
            ):
                raise GradientError(f"The key {dotted(path)!r} lies inside or around another.")
        return homes

    def drop(self, path: Path) -> None:
        if self.entries.pop(path, None) is not None:
            self._by_name.pop(dotted(path), None)
            self._remove(location_of(path))
            self.invalidate()

    def misfit(self, path: Path, problem: str) -> ValueError:
        error = CheckpointError if self.restored else GradientError
        return error(f"The optimizer's state does not fit {dotted(path)!r}: {problem}.")

    # Saving and restoring

    def snapshot(self) -> Snapshot:
        self.require()
        if not self.is_intact(self.entries):
            return self.read(self.tree)
        slots = {path: _copied(entry) for path, entry in self.entries.items()}
        return Snapshot(self.kind, scalars=_copied(self.scalars()), slots=slots)

    def read(self, tree: Tree) -> Snapshot:
        """Understand a state dict: this class's, MLX's, or either after `tree_unflatten`."""
        if not isinstance(tree, dict):
            raise CheckpointError(f"An optimizer's state is a dict, not {type(tree).__name__}.")
        snapshot = Snapshot(getattr(tree, "kind", None))
        for path, leaf in flatten({key: part for key, part in tree.items() if key != CAPTURED}):
            if not isinstance(leaf, mx.array):
                raise CheckpointError(f"The state has {leaf!r} at {dotted(path)!r}, no array.")
            if len(path) == 1 or path[0] == EXTRAS:
                snapshot.scalars[str(path[-1])] = leaf
            else:
                snapshot.slots.setdefault(parameter_at(path[:-1]), {})[str(path[-1])] = leaf
        return snapshot

    def check_kind(self, snapshot: Snapshot) -> None:
        if snapshot.kind not in (None, self.kind):
            raise CheckpointError(f"The state is {snapshot.kind}'s, not {self.kind}'s.")

    def prepare(self, snapshot: Snapshot, defaults: Mapping[str, mx.array]) -> Commit:
        """Check a snapshot. The commit restores it in place; `defaults` names the scalars."""
        self.check_kind(snapshot)
        if snapshot.slots and "step" in defaults and "step" not in snapshot.scalars:
            raise CheckpointError("The state has no 'step', so it is not an optimizer's.")
        scalars = {}
        for name, default in defaults.items():
            saved = snapshot.scalars.get(name, default)
            if saved.shape != default.shape:
                raise CheckpointError(f"{name!r} has shape {saved.shape}, not {default.shape}.")
            scalars[name] = copy.copy(saved.astype(default.dtype))
        known = {path: self.find(path, None) for path in snapshot.slots}
        homes = {p: k if k and (k == p or k not in known) else p for p, k in known.items()}
        slots = {homes[path]: _copied(entry) for path, entry in snapshot.slots.items()}
        mx.eval(scalars, list(slots.values()))  # a lazy array is tied to its file and its thread
        return lambda: self._restore(scalars, slots)

    def _restore(self, scalars: Slots, slots: dict[Path, Slots]) -> None:
        if self._parked is not None and (parked := self._parked()) is not None:
            self.tree = parked
        # A compiled step matches arrays by position, so keys must keep their order or it must go.
        if (
            not self.released
            and self.is_intact(self.entries)
            and _names(slots) == _names(self.entries)
            and slots.keys() <= self.entries.keys()  # even an empty entry says "in every step"
        ):
            for path, entry in slots.items():
                self.entries.get(path, {}).update(entry)
        else:
            self.tree.clear()
            self.tree[CAPTURED] = self.captured
            self.write(scalars)
            self.entries, self._by_name = {}, {}
            for path, entry in slots.items():
                self.put(path, entry)
            self.invalidate()
        self.write(scalars)
        self.restored, self.released, self._parked = bool(slots), False, None

    def release(self) -> None:
        """Let go of the arrays, but leave the old dict whole for anyone who still holds it."""
        if not self.released:
            self.invalidate()
            self._parked, self.released = weakref.ref(self.tree), True
            self.tree, self.entries, self._by_name = self._empty_tree(self.captured), {}, {}

    def require(self) -> None:
        if self.released:
            raise CheckpointError(
                "The optimizer's state was released with `state = []`. "
                "Assign the saved state back, or `{}` to start again."
            )


def _are_attached(parents: Iterable[Any], keys: Iterable[Any], children: Iterable[Any]) -> bool:
    try:
        return all(map(is_, map(getitem, parents, keys), children))
    except LookupError:
        return False


def _copied(arrays: Mapping[str, mx.array]) -> Slots:
    """New handles on the same memory, which `+=` on the old ones cannot reach."""
    return {name: copy.copy(array) for name, array in arrays.items()}


def _names(entries: Mapping[Path, Slots]) -> dict[Path, set[str]]:
    return {path: set(slots) for path, slots in entries.items() if slots}
