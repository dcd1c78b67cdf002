"""Gives each parameter the entry that its step expects, from what is stored or from zeros."""

import copy

import mlx.core as mx

from mlx_optim.kernels.rule import Rule, Slots
from mlx_optim.kernels.step import Step
from mlx_optim.options.scalars import signed
from mlx_optim.precision.residual import RESIDUAL
from mlx_optim.precision.slots import (
    Layout,
    Shape,
    blank,
    converted,
    decode,
    has_layout,
    layout_of,
    misfit_of,
    slot_of,
)
from mlx_optim.state.counters import new_clock
from mlx_optim.state.store import Store
from mlx_optim.storage.snapshot import CLOCK, COUNT
from mlx_optim.transforms.noise import key_for
from mlx_optim.tree.paths import Path


class SlotMaker:
    def __init__(self, rule: type[Rule], store: Store, is_single: bool) -> None:
        self._rule, self._store, self._is_single = rule, store, is_single
        self._zeros: dict[object, mx.array] = {}

    def entry(self, path: Path, home: Path | None, step: Step, period: int | None) -> Slots:
        """The stored entry itself, if it needs no change."""
        old = self._store.entries[home] if home else {}
        slots = self._conform(path, old, step) | self._counters(old, home is None, period)
        is_same = slots.keys() == old.keys() and all(slots[name] is old[name] for name in old)
        return old if home == path and is_same else slots

    def _conform(self, path: Path, old: Slots, step: Step) -> Slots:
        """The slots that the step expects, from those at hand in any precision, or zeros."""
        held = set(map(slot_of, old)) - {COUNT, CLOCK, RESIDUAL, *self._rule.RUNNING}
        if self._store.restored and held and step.slots and not held & step.slots.keys():
            raise self._store.misfit(path, f"it has {sorted(held)}, not {list(step.slots)}")
        shapes = {name: slot.shape for name, slot in step.slots.items() if name in held}
        for name, shape in (shapes | ({RESIDUAL: step.shape} if RESIDUAL in old else {})).items():
            if problem := misfit_of(old, name, shape):
                raise self._store.misfit(path, problem)

        slots: Slots = {}
        for name, slot in step.slots.items():
            layout = layout_of(name, slot.shape, step.storage[name])
            if has_layout(old, layout) or (slot.kind == "unused" and name in old):
                slots |= {key: old[key] for key in layout}
            elif name in held:
                slots |= converted(decode(old, name, slot.shape), name, step.storage[name])
            elif slot.kind == "random_key":
                slots[name] = mx.random.split(key_for(self._store.scalars()["key"], path))[0]
            elif slot.kind == "unused":
                slots[name] = mx.broadcast_to(mx.array(0.0), slot.shape)
            else:
                slots |= {key: self._blank(key, layout, slot.shape) for key in layout}
        if RESIDUAL in step.layout:
            has_one = RESIDUAL in old
            slots[RESIDUAL] = (
                old[RESIDUAL] if has_one else self._blank(RESIDUAL, step.layout, step.shape)
            )
        return slots

    def _blank(self, key: str, layout: Layout, shape: Shape) -> mx.array:
        """Slots of one shape start on the same memory, which spares the first step their fills."""
        if (form := (key, layout[key], shape)) not in self._zeros:
            self._zeros[form] = blank(key, layout, shape)
        return copy.copy(self._zeros[form])

    def _counters(self, old: Slots, is_new: bool, period: int | None) -> Slots:
        counters = {
            name: old[name] if name in old else mx.array(first, mx.float32)
            for name, first in self._rule.RUNNING.items()
        }
        if COUNT in old:
            counters[COUNT] = old[COUNT]
        elif is_new and not self._store.counters.is_fresh:
            counters[COUNT] = mx.array(0, mx.int32)
        elif self._is_single:
            counters[COUNT] = signed(self._store.tree["step"])
        if period is not None:
            first = new_clock(period) if is_new else mx.zeros(1, mx.uint8)
            counters[CLOCK] = old.get(CLOCK, first)
        return counters
