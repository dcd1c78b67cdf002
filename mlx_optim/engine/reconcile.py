"""The rare cases, which run only when no plan fits: new parameters, a load, an edited state."""

import copy
import warnings
from collections.abc import Iterable
from dataclasses import replace
from itertools import product
from typing import Any

import mlx.core as mx

from mlx_optim.engine.preprocess import preprocessor_of
from mlx_optim.engine.request import Request
from mlx_optim.errors import BuildError, CheckpointError
from mlx_optim.kernels import Executor, Rule, Slots, Step
from mlx_optim.options.checks import PER_TENSOR
from mlx_optim.options.settings import ANCHORS, COMMON, Settings, describe, scaled_as
from mlx_optim.options.values import Values
from mlx_optim.precision import slots as stored
from mlx_optim.precision.residual import RESIDUAL
from mlx_optim.precision.slots import Layout, Shape
from mlx_optim.quirks.tracing import is_transforming
from mlx_optim.state.counters import new_clock, signed
from mlx_optim.state.open_store import PYTHON_VALUES
from mlx_optim.state.store import UNCAPTURED, Change, Commit, Store, commit
from mlx_optim.storage.snapshot import CLOCK, COUNT, Snapshot
from mlx_optim.transforms.standard import key_for
from mlx_optim.tree.model import warn_of_unmatched
from mlx_optim.tree.paths import Path, dotted
from mlx_optim.tree.shards import with_whole_arrays

NOT_PER_TENSOR = (
    "cannot leave one tensor out of a step. Use skip_nonfinite=True, not 'per_tensor' "
    "(in the command, --no-per-tensor)."
)
_NEARLY, _MANY = 0.3, 256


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
    if not store.is_intact(request.paths):
        commit([restoring(rule, settings, store, store.read(store.tree))])
    store.align([request.paths[at] for at in request.owned()], request.index, request.is_single)
    store.regroup(request.paths)
    if store.restored:
        _refuse_weights(store, request.paths, request.parameters)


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
    """Raise if a compiled step would lose state because it does not capture it.

    MLX's own examples compile plain SGD without its state, so that case must work. Stochastic
    rounding needs the count, or each element would round the same way in every step.
    """
    needs_state = any(x.step.inputs or x.step.rounds_weights for x in executors)
    if needs_state or settings.scheduled or store.random_key() or settings.values["skip_nonfinite"]:
        raise RuntimeError(UNCAPTURED)
    store.is_baked_in = True


class EntryMaker:
    """Gives each parameter the entry that its step expects, from what is stored or from zeros."""

    def __init__(self, rule: type[Rule], store: Store, request: Request, is_per_tensor: bool):
        self._rule, self._store, self._request = rule, store, request
        self._needs_count = is_per_tensor or request.is_single
        self._made: dict[Path, Slots] = {}
        self._zeros: dict[object, mx.array] = {}

    def entry(self, path: Path, step: Step, period: int | None) -> Slots:
        """Return the stored entry itself, if it needs no change."""
        is_new, old = path not in self._store.entries, self._store.entries.get(path, {})
        # `init` may have been given a dict of shards, and have treated them as whole tensors.
        is_blank = path in self._request.shardings and self._store.counters.is_fresh
        misfits = (stored.mismatch_of(old, name, x.shape) for name, x in step.slots.items())
        starts_again = is_blank and not self._store.restored and any(misfits)
        slots = self._slots(path, {} if starts_again else old, step)
        slots |= self._counters(old, is_new, period)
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
        held = _slot_names(self._rule, old)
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


def resumed_options(settings: Settings, snapshot: Snapshot) -> dict[str, Any]:
    """The options after a load: the file's numbers, and the program's code. Flags must agree."""
    values = dict(settings.values)
    for name, saved in snapshot.options.items():
        if name in (ANCHORS, PYTHON_VALUES):
            continue
        if name not in values:
            raise CheckpointError(f"The file has an option {name!r} that this optimizer lacks.")
        own = values[name] = scaled_as(values[name], saved)
        option = settings.declared[name]
        if saved == describe(own) or name in ("precision", "skip_nonfinite"):
            continue
        is_number = option.is_numeric(saved if own is None else own)
        if name in COMMON or (is_number and _has_code(saved)):
            _warn(name, saved, own, "this optimizer's, since a file holds no code")
        elif is_number:
            if option.is_scheduled(own):
                _warn(name, saved, own, "the file's")
            values[name] = saved
        else:
            raise CheckpointError(f"The file has {name}={saved!r}, but this optimizer has {own!r}.")
    lr = snapshot.scalars.get("learning_rate")
    if isinstance(values.get("lr"), float) and lr is not None and lr.shape == ():
        saved_lr = lr.astype(mx.float32).item()
        if saved_lr != mx.array(values["lr"]).item():
            values["lr"] = saved_lr
    return values


def _has_code(described: Any) -> bool:
    items = described if isinstance(described, list) else [described]
    return any(isinstance(item, dict) for item in items)


def _warn(name: str, saved: Any, own: Any, winner: str) -> None:
    warnings.warn(
        f"The file was saved with {name}={saved}, but this optimizer has {describe(own)}. "
        f"Going on with {winner}.",
        stacklevel=4,
    )


def _slot_names(rule: type[Rule], entry: Slots) -> set[str]:
    return set(map(stored.slot_of, entry)) - {COUNT, CLOCK, RESIDUAL, *rule.RUNNING}


def check_slot_names(rule: type[Rule], settings: Settings, snapshot: Snapshot) -> None:
    """For a state of unknown origin, check that this rule could have written its slots."""
    variants = [settings.variant((0, at)) for at in range(len(settings.option_sets))]
    shapes = [shape for axes in range(5) for shape in product((2, 1 << 20), repeat=axes)]
    declared = [rule.slots(shape, Values(v)) for v in variants for shape in shapes]
    possible = list(map(set, declared))
    divisors = {name for each in declared for name in each if each[name].kind == "non_negative"}
    if not any(possible):  # MLX and mlx-rs keep an unused slot for SGD without momentum
        possible.append({"v"})
    for path, slots in snapshot.slots.items():
        names = _slot_names(rule, slots)
        if names not in possible:
            raise CheckpointError(
                f"The state has the slots {sorted(names)} for {dotted(path)!r}, "
                f"but {rule.__name__} with these options keeps {sorted(possible[3])}."
            )
        for name in divisors & slots.keys():
            if mx.any(slots[name] < 0):
                raise CheckpointError(
                    f"The state's {name} for {dotted(path)!r} is negative, as {rule.__name__}'s "
                    "never is. Is it another optimizer's?"
                )


def _refuse_weights(store: Store, paths: list[Path], parameters: list[mx.array]) -> None:
    """Raise if a loaded momentum is the weights, perhaps as they were a while ago.

    An mlx-rs file with one momentum per parameter has the same layout as a file of weights.
    """
    if store.kind not in ("Lion", "Sgd") or is_transforming() or store.tree["step"] != 0:
        return
    for path, parameter in zip(paths, parameters):
        slots = [x for name, x in store.entries.get(path, {}).items() if name in ("m", "v")]
        if len(slots) != 1 or slots[0].shape != parameter.shape or not parameter.any():
            continue
        weights = parameter.astype(mx.float32)
        share = _NEARLY if weights.size >= _MANY else 0.0  # a few values may be close by chance
        if mx.linalg.norm(slots[0] - weights) <= share * mx.linalg.norm(weights):
            raise CheckpointError(
                f"The loaded momentum of {dotted(path)!r} is its weights, so the file was not the "
                f"state of {store.kind}. Load another, or start again with `state = {{}}`."
            )
