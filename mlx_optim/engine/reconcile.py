"""The rare cases, which run only when no plan fits: new parameters, a load, an edited state."""

import copy
import warnings
from collections.abc import Iterable
from dataclasses import replace

import mlx.core as mx

from mlx_optim.engine.preprocess import preprocessor_of
from mlx_optim.engine.request import Request
from mlx_optim.errors import BuildError
from mlx_optim.kernels import Executor, Rule, Slots, Step
from mlx_optim.options.checks import PER_TENSOR
from mlx_optim.options.settings import ANCHORS, Settings
from mlx_optim.options.values import Values
from mlx_optim.precision import slots as stored
from mlx_optim.precision.residual import RESIDUAL
from mlx_optim.precision.slots import Layout, Shape
from mlx_optim.state.counters import new_clock, signed
from mlx_optim.state.resuming import warn_if_weights
from mlx_optim.state.store import UNCAPTURED, Change, Commit, Store, commit
from mlx_optim.storage.snapshot import CLOCK, COUNT, Snapshot
from mlx_optim.transforms.noise import key_for
from mlx_optim.tree.model import warn_of_unmatched
from mlx_optim.tree.paths import Path
from mlx_optim.tree.shards import with_whole_arrays

NOT_PER_TENSOR = (
    "cannot leave one tensor out of a step. Use skip_nonfinite=True, not 'per_tensor' "
    "(in the command, --no-per-tensor)."
)


def is_guarded_per_tensor(settings: Settings, request: Request) -> bool:
    """Whether one tensor's update may be skipped on the device, so each needs its own count."""
    return settings.values["skip_nonfinite"] == PER_TENSOR or request.when_each is not None


def reconcile(rule: type[Rule], settings: Settings, store: Store, request: Request) -> None:
    """Check a new kind of request, and rearrange the store to match. No value changes."""
    if rule.TOTALS:
        request.require_whole(f"{store.kind} sums over all parameters, so cannot update one alone")
        if is_guarded_per_tensor(settings, request):
            raise BuildError(f"{store.kind} {NOT_PER_TENSOR}")
    if not request.is_single:
        whole = with_whole_arrays(request.model) if request.shardings else request.model
        warn_of_unmatched("groups", settings.unchecked_selectors, whole)
        settings.unchecked_selectors = []
    elif preprocessor_of(settings).steps:
        warnings.warn("update_single does not apply `transforms`; `update` does.", stacklevel=7)
    if not store.is_intact(request.paths):
        commit([restoring(rule, settings, store, store.read(store.tree))])
    store.align([request.paths[at] for at in request.owned()], request.index, request.is_single)
    store.regroup(request.paths)
    if store.restored:
        warn_if_weights(store, request.paths, request.parameters)


def scalars_for(rule: type[Rule], settings: Settings, existing: Slots) -> Slots:
    """The scalars that these settings need: existing values, or initial ones."""
    step, lr = existing.get("step", mx.array(0, mx.uint64)), settings.values.get("lr")
    value = mx.array(0.0) if lr is None else settings.declared["lr"].on_device(lr, signed(step))
    extras = preprocessor_of(settings).scalars(existing, needs_key=rule.RANDOM)
    return {"step": step, "learning_rate": value, **extras}


def restoring(rule: type[Rule], settings: Settings, store: Store, snapshot: Snapshot) -> Commit:
    """Check a snapshot, and return the commit that restores the store from it."""
    is_fresh = not mx.any(snapshot.scalars.get("step", mx.array(0)))
    if snapshot.kind is None and not snapshot.slots:  # flattening drops entries without slots
        is_fresh = is_fresh or not rule.slots((2, 2), Values(settings.variant((0,))))
    defaults = scalars_for(rule, settings, store.random_key())
    if ANCHORS in snapshot.scalars | store.scalars():
        defaults[ANCHORS] = store.scalars().get(ANCHORS, mx.zeros(len(settings.selectors)))
    return store.prepare(snapshot, defaults, is_fresh)


def allow_uncaptured(executors: Iterable[Executor], settings: Settings, store: Store) -> None:
    """Raise or warn if a compiled step loses state because it does not capture it.

    MLX's own examples compile plain SGD without its state, so that case must work.
    """
    kept = {name for executor in executors for name in executor.step.inputs}
    if kept - {RESIDUAL} or settings.scheduled or store.random_key():
        raise RuntimeError(UNCAPTURED)
    if kept or settings.values["skip_nonfinite"]:
        lost = "small updates to half-precision weights" if kept else "the metrics"
        warnings.warn(
            f"The step does not capture `optimizer.state`, so loses {lost}.", stacklevel=2
        )
    store.is_baked_in = True


class EntryMaker:
    """Gives each parameter the entry that its step expects, from what is stored or from zeros."""

    def __init__(
        self, rule: type[Rule], store: Store, request: Request, is_per_tensor: bool
    ) -> None:
        self._rule, self._store, self._request = rule, store, request
        self._needs_count = is_per_tensor or request.is_single
        self._made: dict[Path, Slots] = {}
        self._zeros: dict[object, mx.array] = {}

    def entry(self, path: Path, step: Step, period: int | None) -> Slots:
        """Return the stored entry itself, if it needs no change."""
        is_new, old = path not in self._store.entries, self._store.entries.get(path, {})
        # `init` may have been given a dict of shards, and have treated them as whole tensors.
        is_blank = path in self._request.shardings and self._store.counters.is_fresh
        has_misfits = is_blank and any(
            stored.mismatch_of(old, n, x.shape) for n, x in step.slots.items()
        )
        slots = self._slots(
            path, {} if has_misfits and not self._store.restored else old, step
        ) | self._counters(old, is_new, period)
        if is_new or slots.keys() != old.keys() or any(slots[n] is not old[n] for n in old):
            return self._made.setdefault(path, slots)
        return old

    def setup(self, groups: list[list[Path]]) -> Change:
        """The new entries, and a separate count for each parameter that this update omits."""
        store = self._store
        change = Change(entries=self._made, counters=store.counters.divided(groups))
        if not self._request.is_init:
            change.counters = replace(change.counters or store.counters, is_fresh=False)
            present = {path for group in groups for path in group}
            absent = [s for p, s in store.entries.items() if COUNT not in s and p not in present]
            change.columns.append((absent, {COUNT: [signed(store.tree["step"])] * len(absent)}))
        return change

    def _slots(self, path: Path, old: Slots, step: Step) -> Slots:
        held = set(map(stored.slot_of, old)) - {COUNT, CLOCK, RESIDUAL, *self._rule.RUNNING}
        if self._store.restored and held and step.slots and not held & step.slots.keys():
            raise self._store.misfit(path, f"it has {sorted(held)}, not {list(step.slots)}")
        shapes = {name: slot.shape for name, slot in step.slots.items() if name in held}
        for name, shape in (shapes | ({RESIDUAL: step.shape} if RESIDUAL in old else {})).items():
            if problem := stored.mismatch_of(old, name, shape):
                raise self._store.misfit(path, problem)

        slots: Slots = {}
        for name, slot in step.slots.items():
            storage = step.storage[name]
            layout = stored.layout_of(name, slot.shape, storage)
            if stored.has_layout(old, layout) or (slot.kind == "unused" and name in old):
                slots |= {key: old[key] for key in layout}
            elif name in held:
                slots |= stored.converted(stored.decode(old, name, slot.shape), name, storage)
            elif slot.kind == "random_key":
                slots[name] = mx.random.split(key_for(self._store.scalars()["key"], path))[0]
            elif slot.kind == "unused":
                slots[name] = mx.broadcast_to(mx.array(0.0), slot.shape)
            else:
                slots |= {key: self._blank(key, layout, slot.shape) for key in layout}
        if RESIDUAL in step.layout:
            slots[RESIDUAL] = old.get(RESIDUAL, self._blank(RESIDUAL, step.layout, step.shape))
        return slots

    def _blank(self, key: str, layout: Layout, shape: Shape) -> mx.array:
        """Zeros for a new slot. Equal shapes share one buffer, so the first step fills only one."""
        if (form := (key, layout[key], shape)) not in self._zeros:
            self._zeros[form] = stored.blank(key, layout, shape)
        return copy.copy(self._zeros[form])

    def _counters(self, old: Slots, is_new: bool, period: int | None) -> Slots:
        counters = {n: old.get(n, mx.array(x, mx.float32)) for n, x in self._rule.RUNNING.items()}
        if COUNT in old:
            counters[COUNT] = old[COUNT]
        elif is_new and not self._store.counters.is_fresh:
            counters[COUNT] = mx.array(0, mx.int32)
        elif self._needs_count:
            counters[COUNT] = signed(self._store.tree["step"])
        if period is not None:
            counters[CLOCK] = old.get(CLOCK, new_clock(period) if is_new else mx.zeros(1, mx.uint8))
        return counters
