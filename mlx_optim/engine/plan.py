"""The parts of an update that are the same in every step, cached under the request's key."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import mlx.core as mx

from mlx_optim import kernels
from mlx_optim.engine.preprocess import Preprocessor, preprocessor_of
from mlx_optim.engine.reconcile import EntryMaker, is_guarded_per_tensor, reconcile
from mlx_optim.engine.request import Request
from mlx_optim.engine.shards import rule_for
from mlx_optim.kernels import Executor, Rule, Slots
from mlx_optim.options.settings import OptionIds, Settings
from mlx_optim.options.values import Values, Variant
from mlx_optim.precision.rounding import rounding_seed
from mlx_optim.precision.slots import Shape, precision_for
from mlx_optim.state.store import Commit, Store
from mlx_optim.tree.model import spellings
from mlx_optim.tree.paths import Path, pick

_SPARE_TENSORS = 64


@dataclass
class Group:
    """Parameters with the same options and counters, and so the same coefficients."""

    option_ids: OptionIds
    variant: Variant
    period: int | None
    first: int
    """The position of the group's first parameter. With a per-tensor guard it is the only one."""
    paths: list[Path] = field(default_factory=list)
    entries: list[Slots] = field(default_factory=list)


@dataclass
class Batch:
    """Nearby parameters of one group, shape and dtype, which one call updates."""

    group: int
    executor: Executor
    is_masked: bool
    is_sharded: bool
    positions: list[int]
    paths: list[Path]
    entries: list[Slots]
    seeds: list[mx.array]


@dataclass
class Plan:
    preprocessor: Preprocessor | None
    groups: list[Group]
    batches: list[Batch]
    is_intact: Callable[[], bool] = lambda: False
    """Whether `state` still holds these entries. It is false after an edit from outside."""


def find_plan(
    rule: type[Rule], settings: Settings, store: Store, request: Request
) -> tuple[Plan, list[Commit]]:
    """Return the plan, and for a new one the commits that prepare the store for it."""
    if not request.is_init and (plan := store.plans.get(request.key)) and plan.is_intact():
        return plan, []
    reconcile(rule, settings, store, request)

    is_per_tensor = is_guarded_per_tensor(settings, request)
    maker, owned = EntryMaker(rule, store, request, is_per_tensor), request.owned()
    numbered: dict[object, int] = {}
    groups: list[Group] = []
    kinds, entries = [], []
    for position in owned:
        path, parameter = request.paths[position], request.parameters[position]
        sharding, whole = request.shardings.get(path), request.whole_parameter(position)
        ids = settings.match(spellings(path, request.model), whole)
        label = path if is_per_tensor else store.counters.labels.get(path)
        number = numbered.setdefault((label, ids), len(groups))
        if number == len(groups):
            if len(ids) > 2:  # each group of options alone was checked when it was assigned
                rule.validate(settings.merged(ids))
            variant = settings.variant(ids)
            groups.append(Group(ids, variant, rule.period(Values(variant)), position))
        group = groups[number]
        loaded = store.entries.get(path, {}) if store.restored else {}
        variant = _variant_for(rule, group.variant, whole.shape, parameter.dtype, loaded)
        code = rule_for(rule, variant, sharding) if sharding else (rule, variant)
        executor = kernels.executor_for(*code, parameter.shape, parameter.dtype)  # type: ignore[arg-type]
        entries.append(maker.entry(path, executor.step, group.period))
        kinds.append((number, executor, "mask" in (request.tags[position] or ()), bool(sharding)))
        group.paths.append(path)
        group.entries.append(entries[-1])

    batches = []
    for kind, members in kernels.batches(kinds, pick(request.parameters, owned)):
        paths = pick(request.paths, positions := pick(owned, members))
        seeds = list(map(rounding_seed, paths)) if kind[1].step.is_dithered else []
        batches.append(Batch(*kind, positions, paths, pick(entries, members), seeds))
    has_preprocessor = settings.values["transforms"] or settings.values["skip_nonfinite"]
    plan = Plan(preprocessor_of(settings) if has_preprocessor else None, groups, batches)
    commits: list[Commit] = [partial(store.apply, maker.setup([group.paths for group in groups]))]
    if not request.is_init:
        commits.append(partial(_cache_plan, plan, request, store))
    return plan, commits


def _variant_for(
    rule: type[Rule], variant: Variant, shape: Shape, dtype: mx.Dtype, loaded: Slots
) -> Variant:
    """The group's variant, with what depends on one parameter's dtype and loaded state."""
    flags = rule._flags_for(shape, loaded)
    if (o := Values(variant)).precision is None:
        slots = rule.slots(shape, o) if loaded else {}
        flags = {"precision": precision_for(dtype, loaded, slots)} | flags
    return variant.with_flags(flags)


def _cache_plan(plan: Plan, request: Request, store: Store) -> None:
    """Cache the plan. The cache is cleared once it covers about four times the store's tensors."""
    if not store.plans or store.planned > 4 * len(store.entries) + _SPARE_TENSORS:
        store.plans, store.planned = {}, 0
    paths = [path for group in plan.groups for path in group.paths]
    plan.is_intact = store.watch(paths)
    store.plans[request.key] = plan
    store.planned += len(paths) + 1
