"""Sorts parameters into batches. A plan lasts until the store's generation changes."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import mlx.core as mx

from mlx_optim.engine.request import Request
from mlx_optim.engine.slots import SlotMaker
from mlx_optim.kernels.executor import Executor, executor_for
from mlx_optim.kernels.pacing import in_spans
from mlx_optim.kernels.rule import Rule, Slots
from mlx_optim.options.scalars import signed
from mlx_optim.options.settings import OptionIds, Settings
from mlx_optim.options.values import Values, Variant
from mlx_optim.precision.rounding import salt_for
from mlx_optim.state.store import Change, Store
from mlx_optim.storage.snapshot import COUNT
from mlx_optim.tree.model import spellings
from mlx_optim.tree.outline import pick
from mlx_optim.tree.paths import Path

_SPARE_TENSORS = 64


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

    option_ids: OptionIds
    variant: Variant
    period: int | None
    paths: list[Path] = field(default_factory=list)
    slots: list[Slots] = field(default_factory=list)
    batches: list[Batch] = field(default_factory=list)


@dataclass
class Plan:
    groups: list[CoefficientGroup]
    setup: Change | None
    """What the store still needs for it: new entries, and counts for parameters that sit out."""


def make_plan(rule: type[Rule], settings: Settings, store: Store, request: Request) -> Plan:
    """For the parameters that this process updates. Nothing is changed."""
    groups: dict[object, CoefficientGroup] = {}
    batches: dict[object, Batch] = {}
    setup, maker, owned = Change(), SlotMaker(rule, store, request.is_single), request.owned()
    homes = store.homes(pick(request.paths, owned), request.model, request.is_single)
    for position, home, span in zip(owned, homes, in_spans(pick(request.parameters, owned))):
        path, parameter = request.paths[position], request.parameters[position]
        ids = settings.match(spellings(path, request.model), parameter)
        label = store.counters.labels.get(home) if home else None
        if (group := groups.get((label, ids))) is None:
            if len(ids) > 2:  # each group of options alone was checked when it was assigned
                rule.validate(settings.merged(ids))
            variant = settings.variant(ids)
            group = groups[label, ids] = CoefficientGroup(
                ids, variant, rule.period(Values(variant))
            )

        executor = executor_for(rule, group.variant, parameter.shape, parameter.dtype)
        slots = maker.entry(path, home, executor.step, group.period)
        if slots is not store.entries.get(path):
            setup.entries.append((path, slots, home))
        masked = "mask" in (request.tags[position] or ())
        if (batch := batches.get(key := (id(group), executor, masked, span))) is None:
            batch = batches[key] = Batch(executor, masked)
            group.batches.append(batch)
        batch.positions.append(position)
        batch.slots.append(slots)
        if executor.step.is_dithered:
            batch.salts.append(salt_for(path))
        group.paths.append(path)
        group.slots.append(slots)

    renamed = [home for path, _, home in setup.entries if home != path]
    setup.counters = store.counters.divided([group.paths for group in groups.values()], renamed)
    if not request.is_init:
        setup.counters = replace(setup.counters, is_fresh=False)
        present = set(homes)
        if absent := [s for p, s in store.entries.items() if COUNT not in s and p not in present]:
            setup.columns.append((absent, {COUNT: [signed(store.tree["step"])] * len(absent)}))
    return Plan(list(groups.values()), setup)


class PlanCache:
    """The plans of recent requests, for a few times as many tensors as the store has."""

    def __init__(self) -> None:
        self._plans: dict[object, tuple[Plan, Callable[[], bool]]] = {}
        self._generation, self._tensors = -1, 0

    def __reduce__(self) -> tuple[Any, ...]:
        return PlanCache, ()

    def find(self, request: Request, store: Store) -> Plan | None:
        found = (
            self._plans.get(_signature(request)) if self._generation == store.generation else None
        )
        return found[0] if found and found[1]() else None

    def keep(self, request: Request, plan: Plan, store: Store) -> None:
        """Call it once the store has the plan's setup."""
        is_full = self._tensors > 4 * len(store.entries) + _SPARE_TENSORS
        if is_full or self._generation != store.generation:
            self._plans, self._generation, self._tensors = {}, store.generation, 0
        paths = [path for group in plan.groups for path in group.paths]
        self._plans[_signature(request)] = (Plan(plan.groups, None), store.watch(paths))
        self._tensors += len(paths) + 1


def _signature(request: Request) -> object:
    """Requests with equal signatures can share a plan."""
    return request.share and tuple(request.owned()), request.structure or (
        request.is_single,
        tuple(request.paths),
        tuple([(parameter.shape, parameter.dtype) for parameter in request.parameters]),
        tuple([i for i, tag in enumerate(request.tags) if tag and "mask" in tag]),
    )
