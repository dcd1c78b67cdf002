"""Sorts parameters into batches and prepares their slots. A plan lasts until something changes."""

import copy
from dataclasses import dataclass, field

import mlx.core as mx

from mlx_optim.engine.request import Request
from mlx_optim.kernels.executor import Executor, executor_for
from mlx_optim.kernels.pacing import in_spans
from mlx_optim.kernels.rule import Rule, Slots
from mlx_optim.kernels.step import Step
from mlx_optim.options.settings import GroupIds, Settings
from mlx_optim.options.values import Values, Variant
from mlx_optim.precision.residual import RESIDUAL
from mlx_optim.precision.rounding import salt_for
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
from mlx_optim.state.counters import SharedCounters, new_clock
from mlx_optim.state.store import Store
from mlx_optim.storage.snapshot import CLOCK, COUNT
from mlx_optim.transforms.noise import key_for
from mlx_optim.tree.model import spellings
from mlx_optim.tree.paths import Path


@dataclass
class Batch:
    """Nearby parameters of one shape and dtype, which one call updates."""

    executor: Executor
    masked: bool
    positions: list[int] = field(default_factory=list)
    slots: list[Slots] = field(default_factory=list)
    salts: list[mx.array] = field(default_factory=list)


@dataclass
class CoefficientGroup:
    """Parameters with the same options and counters, and so the same coefficients."""

    matched: GroupIds
    variant: Variant
    period: int | None
    cohort: int | None
    paths: list[Path] = field(default_factory=list)
    slots: list[Slots] = field(default_factory=list)
    batches: list[Batch] = field(default_factory=list)


def signature(request: Request) -> object:
    """Requests with equal signatures can share a plan."""
    return request.structure or (
        request.model is None,
        tuple(request.paths),
        tuple([(parameter.shape, parameter.dtype) for parameter in request.parameters]),
        tuple([i for i, tag in enumerate(request.tags) if tag and "mask" in tag]),
    )


class Plan:
    """Building a plan changes nothing. `adopt` makes its slots and cohorts the optimizer's."""

    def __init__(
        self,
        rule: type[Rule],
        settings: Settings,
        store: Store,
        cohorts: SharedCounters,
        request: Request,
    ) -> None:
        self._rule, self._settings, self._store, self._cohorts = rule, settings, store, cohorts
        self._new_slots: list[tuple[Path, Slots, Path | None]] = []
        self._zeros: dict[object, mx.array] = {}
        self._single = request.model is None
        teams: dict[object, CoefficientGroup] = {}
        batches: dict[object, Batch] = {}

        homes = store.homes(request.paths, request.model)
        self._homes = set(homes)
        spans = in_spans(request.parameters)
        for position, (path, home, span) in enumerate(zip(request.paths, homes, spans)):
            parameter, tag = request.parameters[position], request.tags[position]
            cohort = cohorts.of.get(home) if home else None
            matched = settings.match(spellings(path, request.model), parameter)
            if (cohort, matched) not in teams:
                teams[cohort, matched] = self._new_team(matched, cohort)
            team = teams[cohort, matched]

            executor = executor_for(rule, team.variant, parameter.shape, parameter.dtype)
            slots = self._slots_for(path, home, executor.step, team)
            masked = tag is not None and "mask" in tag
            if (batch := batches.get(key := (id(team), executor, masked, span))) is None:
                batch = batches[key] = Batch(executor, masked)
                team.batches.append(batch)
            batch.positions.append(position)
            batch.slots.append(slots)
            if executor.step.is_dithered:
                batch.salts.append(salt_for(path))
            team.paths.append(path)
            team.slots.append(slots)
        self.teams = list(teams.values())
        self._zeros = {}

    def _new_team(self, matched: GroupIds, cohort: int | None) -> CoefficientGroup:
        if len(matched) > 2:  # each group alone was checked when it was assigned
            self._rule.validate(self._settings.merged(matched))
        variant = self._settings.variant(matched)
        return CoefficientGroup(matched, variant, self._rule.period(Values(variant)), cohort)

    def _slots_for(
        self, path: Path, home: Path | None, step: Step, team: CoefficientGroup
    ) -> Slots:
        old = self._store.entries[home] if home else {}
        slots = self._conform(path, old, step) | self._counters(old, home is None, team)
        if home == path and slots.keys() == old.keys() and all(slots[n] is old[n] for n in old):
            return old
        self._new_slots.append((path, slots, home))
        return slots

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

    def _counters(self, old: Slots, is_new: bool, team: CoefficientGroup) -> Slots:
        counters = {
            name: old[name] if name in old else mx.array(first, mx.float32)
            for name, first in self._rule.RUNNING.items()
        }
        if COUNT in old:
            counters[COUNT] = old[COUNT]
        elif is_new and not self._cohorts.fresh:
            counters[COUNT] = mx.array(0, mx.int32)
        elif self._single:
            counters[COUNT] = self._store.tree["step"].astype(mx.int32)
        if team.period is not None:
            first = new_clock(team.period) if is_new else mx.zeros(1, mx.uint8)
            counters[CLOCK] = old.get(CLOCK, first)
        return counters

    def adopt(self, stepping: bool) -> bool:
        """Call before the step's results are written. Returns whether anything changed."""
        store, cohorts = self._store, self._cohorts
        absent = cohorts.in_step - self._homes if stepping else set()
        if absent:
            count = store.tree["step"].astype(mx.int32)
            for path in absent:
                store.entries[path][COUNT] = count
            cohorts.in_step -= absent
        split = [team for team in self.teams if not cohorts.is_whole(team.cohort, len(team.paths))]
        for path, slots, home in self._new_slots:
            store.put(path, slots, replacing=home)
            if home is not None:
                cohorts.in_step.discard(home)
                if home != path and home in cohorts.of:
                    cohorts.of[path] = cohorts.of.pop(home)
            if COUNT not in slots:
                cohorts.in_step.add(path)
        for team in split:
            cohorts.found(team.paths)
            team.cohort = cohorts.of[team.paths[0]]
        self.is_attached = store.watch([path for team in self.teams for path in team.paths])
        changed = bool(absent or split or self._new_slots)
        self._new_slots, self._homes = [], {path for team in self.teams for path in team.paths}
        return changed
