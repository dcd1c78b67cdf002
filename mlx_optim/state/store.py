"""The `state` dict. It is always the same object, since a compiled step keeps a reference to it.

Every write is safe to repeat. A write that changes anything baked into compiled steps or plans
invalidates them.
"""

import copy
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import getitem, is_
from typing import Any

import mlx.core as mx

from mlx_optim.errors import CheckpointError, GradientError
from mlx_optim.kernels import Columns, Slots
from mlx_optim.kernels.paths import disable_compile_if_broken
from mlx_optim.quirks import tracing
from mlx_optim.quirks.capture import Captured, next_revision
from mlx_optim.quirks.tracing import Trace, is_traced, is_transforming
from mlx_optim.state import layout
from mlx_optim.state.counters import SharedCounters
from mlx_optim.state.layout import CAPTURED, EXTRAS, TOP_LEVEL, StateDict, copied, location_of
from mlx_optim.storage.snapshot import COUNT, Snapshot
from mlx_optim.tree.model import ModelIndex
from mlx_optim.tree.paths import Path, Tree, dotted, insert, look_up, remove

UNCAPTURED = (
    "This compiled function does not capture the optimizer's state, so every call would repeat the "
    "first step. Add `optimizer.state` to the `inputs` and `outputs` of `mx.compile`, or use "
    "`training.compile_step`."
)
_MANY_GROUPS = 16
METRICS = ("grad_norm", "skipped_steps", "skipped_tensors")

_WITHOUT_SLOTS = -2
Commit = Callable[[], None]
"""Writes results that are already computed. It cannot fail, and may be called twice."""


def commit(commits: Sequence[Commit]) -> None:
    """Run all the commits, even if Ctrl-C arrives among them."""
    done = 0
    try:
        for done in range(len(commits)):
            commits[done]()
    except KeyboardInterrupt:
        commit(commits[done:])
        raise


@dataclass
class Change:
    """The changes of one update to a store, which `Store.apply` writes."""

    scalars: Slots = field(default_factory=dict)
    columns: list[tuple[list[Slots], Columns]] = field(default_factory=list)
    """Pairs of entries and their new arrays: for each slot name, one array per entry."""
    entries: dict[Path, Slots] = field(default_factory=dict)
    dropped: Iterable[Path] = ()
    counters: SharedCounters | None = None
    changes_code: bool = False
    """The next update needs a different graph, so plans and compiled steps are invalidated."""


class Store:
    """Scalars at the top, and an entry of slots for each parameter, nested like the parameters."""

    def __init__(self, kind: str, running: Iterable[str] = ()) -> None:
        disable_compile_if_broken()
        tracing.require_working_probes()
        self.kind, self._running = kind, tuple(running)
        self.entries: dict[Path, Slots] = {}
        self.counters = SharedCounters()
        self.plans: dict[object, Any] = {}
        """The engine's plans by key. All are dropped whenever one could be out of date."""
        self.planned = 0
        self.is_baked_in = False
        """A step was compiled without capturing this state, and so ignores new options."""
        self.restored = self.released = False
        self.draft: Any = None
        """The `Draft`, while a subclass's own code is changing the state."""
        self._compiled_against = self._was_compiled = False
        """Whether a compiled step has captured this revision of the state, and any revision."""
        self._is_local = is_transforming()
        """The store was created inside the traced function, so there is nothing to capture."""
        self._by_name: dict[str, Path] = {}
        self._parked: weakref.ref[StateDict] | None = None
        self.captured = Captured(revision=next_revision())
        self.tree = self._empty_tree()

    def _empty_tree(self) -> StateDict:
        tree = StateDict({CAPTURED: self.captured})
        tree.kind = self.kind
        return tree

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_parked": None, "plans": {}, "is_baked_in": False}

    # Reading

    def scalars(self) -> Slots:
        tree, keys = self.tree, self.tree.keys()  # `in keys` skips the dotted-key lookup
        top = {name: tree[name] for name in TOP_LEVEL if name in keys}
        return top | tree[EXTRAS] if EXTRAS in keys else top

    def random_key(self) -> Slots:
        """The random key, if any. It is kept when a loaded state has none; metrics are reset."""
        return {name: value for name, value in self.scalars().items() if name == "key"}

    def scalars_to_read(self) -> Slots:
        """Copies of the scalars, so that `learning_rate *= 0.5` cannot edit the state in place."""
        self.require()
        return copied(self.scalars())

    def metrics(self) -> Slots:
        return {name: value for name, value in self.scalars_to_read().items() if name in METRICS}

    def entry(self, path: Path, model: ModelIndex) -> Slots | None:
        """A parameter's slots. They may be nested differently if they came from a dotted name."""
        return self.entries.get(self._stored_as(path, model))

    def _stored_as(self, path: Path, model: ModelIndex | None = None) -> Path:
        other = path if path in self.entries else self._by_name.get(dotted(path), path)
        is_anothers = model is not None and model.has_ambiguous_names and other in model.paths
        return path if is_anothers else other

    def align(self, paths: list[Path], index: Callable[[], ModelIndex], is_single: bool) -> None:
        """Nest these parameters' entries as the model does, and check new paths for conflicts."""
        stored_as = {p: self._stored_as(p, index()) for p in paths if p not in self.entries}
        newcomers = [path for path, other in stored_as.items() if path == other]
        if self.restored and newcomers and not is_single:
            names = set(map(dotted, index().paths))
            if orphans := [name for name in self._by_name if name not in names]:
                raise CheckpointError(
                    f"The restored state is for {orphans[0]!r}, which this model lacks, and has "
                    f"nothing for {dotted(newcomers[0])!r}. Was the parameter renamed?"
                )
        for path in newcomers if is_single else ():
            is_inside = any(path[:depth] in self.entries for depth in range(len(path)))
            if is_inside or look_up(self.tree, location_of(path)):
                raise GradientError(f"The key {dotted(path)!r} lies inside or around another.")
        if moved := {old: new for new, old in stored_as.items() if old != new}:
            labels = {moved.get(path, path): x for path, x in self.counters.labels.items()}
            entries = {new: self.entries[old] for old, new in moved.items()}
            counters = replace(self.counters, labels=labels)
            commit([partial(self.apply, Change(entries=entries, dropped=moved, counters=counters))])

    def misfit(self, path: Path, problem: str) -> ValueError:
        error = CheckpointError if self.restored else GradientError
        return error(f"The optimizer's state does not fit {dotted(path)!r}: {problem}.")

    def is_intact(self, paths: Iterable[Path]) -> bool:
        """Whether the dict still holds these entries. It is false after an edit from outside."""
        tree, entries = self.tree, self.entries
        attached = (look_up(tree, location_of(p)) is entries[p] for p in paths if p in entries)
        return tree.get(CAPTURED) is self.captured and all(attached)

    def watch(self, paths: Iterable[Path]) -> Callable[[], bool]:
        """Return a fast `is_intact` for these paths, which is valid until the plans are dropped."""
        edges: dict[int, tuple[Any, Any, Any]] = {0: (self.tree, CAPTURED, self.captured)}
        for path in paths:
            node: Any = self.tree
            for part in location_of(path):
                key = int(part) if isinstance(node, list) else str(part)
                edges[id(node[key])] = (node, key, node[key])
                node = node[key]
        return partial(_are_attached, *zip(*edges.values()))

    def require(self) -> None:
        if self.released:
            raise CheckpointError(
                "The optimizer's state was released with `state = []`. "
                "Assign the saved state back, or `{}` to start again."
            )

    # Compiled steps

    def begin_step(self, *inputs: Sequence[mx.array]) -> Trace:
        self.require()
        if not is_transforming():
            self._is_local = False
            return Trace()
        # A state that is passed as an argument after `tree_map` has no revision, but has scalars.
        if self.is_captured() or any(map(is_traced, list(self.scalars().values())[:1])):
            self._compiled_against = self._was_compiled = True
            return Trace(self.is_captured(), may_be_mapped=self.may_be_mapped())
        # `mx.grad` clears the tracer flag of the parameters it has seen, but not of the gradients.
        placeholders = (tracing.is_placeholder(arrays[0]) for arrays in inputs if arrays)
        return Trace(False, not self._is_local and any(placeholders), self.may_be_mapped())

    def is_captured(self) -> bool:
        """Whether `mx.compile` is tracing this step. No other transformation sees the revision."""
        return is_traced(self.captured["revision"])

    def may_be_mapped(self) -> bool:
        """Whether the transformation that traces this step may not support `mx.depends`."""
        if not is_transforming() or self.is_captured():
            return tracing.is_shapeless()
        return self._is_local or not self._compiled_against

    def _invalidate(self) -> None:
        self.plans = {}
        if self._compiled_against:
            self.captured["revision"] = next_revision(self.captured["revision"])
            self._compiled_against = False

    # Writing

    def apply(self, change: Change) -> None:
        counters = change.counters or self.counters
        is_regrouped = counters.labels is not self.counters.labels
        if change.entries or change.dropped or change.changes_code or is_regrouped:
            self._invalidate()
        for path in [path for path in change.dropped if path in self.entries]:
            remove(self.tree, location_of(path))
            self._by_name.pop(dotted(path), None)
            del self.entries[path]
        for path, slots in change.entries.items():
            self._put(path, slots)
        for entries, columns in change.columns:
            if entries and not columns.keys() <= entries[0].keys():
                self._invalidate()
            for name, column in columns.items():
                for slots, array in zip(entries, column):
                    slots[name] = array
        self.counters = counters
        self.write(change.scalars)

    def record(self) -> Commit:
        """Return a commit that brings back the state of this moment, in place."""
        put_back, counters = layout.refill(self.tree, layout.handle), self.counters
        entries, by_name = dict(self.entries), dict(self._by_name)

        def restore() -> None:
            put_back()
            self.entries, self._by_name, self.counters = dict(entries), dict(by_name), counters

        return restore

    def regroup(self, paths: Sequence[Path]) -> None:
        """Let counters that have drifted apart, and are equal again, be shared again.

        Otherwise parameters that are updated in turn, such as experts, end up with one call each.
        This reads the counts on the host.
        """
        groups = len(set(map(self.counters.labels.get, paths)))
        if groups > _MANY_GROUPS and not (self._was_compiled or is_transforming()):
            counters = SharedCounters.by_value(self.entries, self._running, self.counters.is_fresh)
            if 2 * len(set(map(counters.labels.get, paths))) <= groups:  # worth new plans
                self.apply(Change(counters=counters))

    def write(self, scalars: Mapping[str, mx.array]) -> None:
        for name, value in scalars.items():
            container = self.tree if name in TOP_LEVEL else self.tree.setdefault(EXTRAS, {})
            if not dict.__contains__(container, name):
                self._invalidate()
            dict.__setitem__(container, name, value)

    def configure(self, scalars: Slots, options: Any = (), *, changes_code: bool = False) -> None:
        """Replace all the scalars and the options. `changes_code` forces a retrace."""
        self.write(scalars)
        extras = self.tree.get(EXTRAS, {})
        if (unwanted := extras.keys() - scalars.keys()) or changes_code:
            self._invalidate()
        for name in unwanted:
            del extras[name]
        self.captured["options"] = options

    def capture(self, name: str, arrays: Captured) -> None:
        """Have compiled steps capture these too."""
        self._invalidate()
        self.captured[name] = arrays

    def _put(self, path: Path, slots: Slots) -> None:
        insert(self.tree, location_of(path), slots)
        self.entries[path], self._by_name[dotted(path)] = slots, path

    # Saving and restoring

    def snapshot(self) -> Snapshot:
        self.require()
        if not self.is_intact(self.entries):
            return self.read(self.tree)
        slots = {path: copied(entry) for path, entry in self.entries.items()}
        return Snapshot(self.kind, scalars=copied(self.scalars()), slots=slots)

    def read(self, tree: Tree) -> Snapshot:
        return layout.read_state(tree)

    def check(self, snapshot: Snapshot, has_step: bool = True) -> None:
        if snapshot.kind not in (None, self.kind):
            raise CheckpointError(f"The state is {snapshot.kind}'s, not {self.kind}'s.")
        if snapshot.slots and has_step and "step" not in snapshot.scalars:
            raise CheckpointError("The state has no 'step', so it is not an optimizer's.")

    def prepare(self, snapshot: Snapshot, defaults: Slots, is_fresh: bool = False) -> Commit:
        """Check a snapshot. The commit restores it in place; `defaults` names the scalars."""
        self.check(snapshot, has_step="step" in defaults)
        scalars = {}
        for name, default in defaults.items():
            saved = snapshot.scalars.get(name, default)
            if saved.shape != default.shape:
                raise CheckpointError(f"{name!r} has shape {saved.shape}, not {default.shape}.")
            scalars[name] = copy.copy(saved.astype(default.dtype))
        known = {path: self._stored_as(path) for path in snapshot.slots}
        slots = {p if k in known else k: copied(snapshot.slots[p]) for p, k in known.items()}
        mx.eval(scalars, list(slots.values()))  # a lazy array is tied to its file and its thread
        counters = SharedCounters.by_value(slots, self._running, is_fresh)
        return partial(self._restore, scalars, slots, counters)

    def _restore(self, scalars: Slots, slots: dict[Path, Slots], counters: SharedCounters) -> None:
        if self._parked is not None and (parked := self._parked()) is not None:
            self.tree = parked
        self.plans = {}
        if counters.is_fresh or self._running or any(COUNT in entry for entry in slots.values()):
            self._invalidate()  # a compiled step has the old counters' sharing baked in
        # A compiled step matches arrays by position, so keep the keys' order or invalidate it.
        if (
            not self.released
            and self.is_intact(self.entries)
            and _names(slots) == _names(self.entries)
            and slots.keys() <= self.entries.keys()  # an empty entry still shares the step count
        ):
            for path, entry in slots.items():
                self.entries[path].update(entry)
            # Entries without slots, which a flattened state lacks, share a label of their own.
            labels = dict.fromkeys(self.entries, _WITHOUT_SLOTS) | dict(counters.labels)
            counters = replace(counters, labels=labels)
        else:
            self._invalidate()
            self.tree.clear()
            self.tree[CAPTURED] = self.captured
            self.write(scalars)
            self.entries, self._by_name = {}, {}
            for path, entry in slots.items():
                self._put(path, entry)
        self.configure(scalars, self.captured.get("options", ()))
        self.counters = counters
        self.restored, self.released, self._parked = bool(slots), False, None

    def release(self) -> None:
        """Drop the arrays, but leave the old dict intact for any caller that still holds it."""
        if not self.released:
            self._invalidate()
            self._parked, self.released = weakref.ref(self.tree), True
            self.tree, self.entries, self._by_name = self._empty_tree(), {}, {}


def _are_attached(parents: Iterable[Any], keys: Iterable[Any], children: Iterable[Any]) -> bool:
    try:
        return all(map(is_, map(getitem, parents, keys), children))
    except LookupError:
        return False


def _names(entries: Mapping[Path, Slots]) -> dict[Path, set[str]]:
    return {path: set(slots) for path, slots in entries.items() if slots}
