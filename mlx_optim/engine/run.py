"""The graph of one step: scalars once for each group, then a kernel call for each batch."""

from functools import partial
from itertools import count, repeat
from operator import itemgetter

import mlx.core as mx

from mlx_optim.engine.plan import Batch, CoefficientGroup, Plan
from mlx_optim.engine.preprocess import Preprocessed
from mlx_optim.engine.request import Proposal, Request
from mlx_optim.kernels.coefficients import coefficients, concluded
from mlx_optim.kernels.generated import Target
from mlx_optim.kernels.pacing import Queue
from mlx_optim.kernels.paths import choose_path
from mlx_optim.kernels.rule import Rule, Slots
from mlx_optim.kernels.step import APPLIED, FACTOR, GRADIENT, MASK, PARAMETER, SALT, Columns
from mlx_optim.options.scalars import signed
from mlx_optim.options.settings import ANCHORS, OptionIds, Settings
from mlx_optim.options.values import Numbers, Variant
from mlx_optim.precision.residual import RESIDUAL
from mlx_optim.quirks.fusion import boundary, choose
from mlx_optim.state.counters import read_clock
from mlx_optim.state.store import Change, Store
from mlx_optim.storage.snapshot import CLOCK, COUNT
from mlx_optim.tree.outline import pick


def numbers_at(step: mx.array, settings: Settings, store: Store) -> list[Numbers]:
    """The numbers of the optimizer and of each group, with schedules read at `step`."""
    option_sets = [dict(constants) for constants in store.captured["options"]]
    if settings.values.get("lr") is not None:
        option_sets[0]["lr"] = store.tree["learning_rate"]
    for at, name in settings.scheduled:
        option_sets[at][name] = settings.declared[name].on_device(
            settings.option_sets[at][name], step
        )
    if (anchors := store.scalars().get(ANCHORS)) is not None and "lr" in option_sets[0]:
        for group, anchor in zip(option_sets[1:], anchors):
            if "lr" in group:
                factor = mx.where(anchor == 0, 1.0, option_sets[0]["lr"] / anchor)
                group["lr"] = boundary(group["lr"] * factor)
            elif "lr_scale" in group:
                group["lr_scale"] = boundary(group["lr_scale"] / anchor)
    return option_sets


def merge_numbers(option_sets: list[Numbers], ids: OptionIds, variant: Variant) -> Numbers:
    numbers = {name: value for at in ids for name, value in option_sets[at].items()}
    for name, _ in variant.static:  # a group may set an optional number to None
        numbers.pop(name, None)
    if "lr_scale" not in numbers:
        numbers["lr_scale"] = 1.0
    elif "lr" in numbers:
        numbers["lr"] = boundary(numbers["lr"] * numbers["lr_scale"])
    return numbers


def run_plan(
    rule: type[Rule],
    settings: Settings,
    store: Store,
    plan: Plan,
    request: Request,
    gradients: Preprocessed,
) -> Proposal:
    """The lazy results of one request, and the commit that stores them."""
    step = _StepBuilder(rule, settings, store, request, gradients)
    step.add(plan)
    step.proposal.commits.append(partial(store.apply, step.change))
    step.proposal.also_evaluate += step.change.scalars.values()
    return step.proposal


class _StepBuilder:
    def __init__(
        self,
        rule: type[Rule],
        settings: Settings,
        store: Store,
        request: Request,
        gradients: Preprocessed,
    ) -> None:
        self._rule, self._settings, self._store = rule, settings, store
        self._request, self._gradients, self._applied = request, gradients, gradients.applied
        self._signed_step = signed(store.tree["step"])
        self.proposal = Proposal(list(request.parameters), self._applied)
        self.change = Change(scalars=dict(gradients.metrics))

    def add(self, plan: Plan) -> None:
        is_single, backend = self._request.is_single, choose_path(self._store.is_captured())
        now = plan.groups[0].slots[0][COUNT] if is_single else self._signed_step
        option_sets = numbers_at(now, self._settings, self._store)
        numbers = [self._numbers(group, option_sets) for group in plan.groups]
        if self._rule.TOTALS:
            totals = self._totals(plan, numbers)
            for group, own in zip(plan.groups, numbers):
                own |= concluded(self._rule, group.variant, totals, own)
        is_mapped = isinstance(backend, str) and self._store.may_be_mapped()
        for group, own in zip(plan.groups, numbers):
            self._advance_counters(group, own)
            target = None if isinstance(backend, str) else Target(backend, own)
            queue = Queue(self._request.parameters, is_mapped)
            for batch in reversed(group.batches):
                self._update(batch, own, target, queue)

        step = self._store.tree["step"]
        following = (
            mx.maximum(step, numbers[0][COUNT].astype(step.dtype)) if is_single else step + 1
        )
        self._advance("step", following)
        if (0, "lr") in self._settings.scheduled:
            self._advance("learning_rate", option_sets[0]["lr"])
        elif "lr" not in option_sets[0] and numbers and "lr" in numbers[0]:
            self._advance("learning_rate", numbers[0]["lr"])

    def _advance(self, name: str, value: mx.array) -> None:
        self.change.scalars[name] = choose(self._applied, value, self._store.tree[name])

    def _numbers(self, group: CoefficientGroup, option_sets: list[Numbers]) -> Numbers:
        numbers = merge_numbers(option_sets, group.option_ids, group.variant)
        shared = group.slots[0]
        numbers[COUNT] = boundary(
            (signed(shared[COUNT]) if COUNT in shared else self._signed_step) + 1
        )
        numbers |= {name: shared[name] for name in self._rule.RUNNING}
        numbers |= coefficients(self._rule, group.variant, numbers)
        if group.period is not None:
            flags, clock = read_clock(shared[CLOCK], group.period, self._applied is not None)
            numbers |= flags
            self._share(group, {CLOCK: clock})
        for name, control in ((APPLIED, self._applied), (FACTOR, self._gradients.factor)):
            if control is not None:
                numbers[name] = control
        return numbers

    def _totals(self, plan: Plan, numbers: list[Numbers]) -> Slots:
        names = self._rule.TOTALS
        totals = mx.zeros(len(names))
        for group, own in zip(plan.groups, numbers):
            for batch in group.batches:
                for shares in batch.executor.measure(self._inputs(batch), own):
                    totals = totals + mx.stack([shares[name] for name in names])
        if self._request.share is not None:
            totals = self._request.share.total(totals)
            self.proposal.also_evaluate.append(totals)  # a rank with no share must still take part
        return {name: totals[index] for index, name in enumerate(names)}

    def _advance_counters(self, group: CoefficientGroup, numbers: Numbers) -> None:
        old = group.slots[0]
        names = [name for name in (COUNT, *self._rule.RUNNING) if name in old]
        self._share(
            group, {name: choose(self._applied, numbers[name], old[name]) for name in names}
        )

    def _share(self, group: CoefficientGroup, values: Slots) -> None:
        if values:
            self.proposal.also_evaluate += values.values()
            members = len(group.slots)
            self.change.columns.append((group.slots, {n: [v] * members for n, v in values.items()}))

    def _inputs(self, batch: Batch) -> Columns:
        request, positions = self._request, batch.positions
        names = batch.executor.step.inputs
        columns = {name: list(map(itemgetter(name), batch.slots)) for name in names}
        if batch.salts:
            columns[SALT] = batch.salts
        columns[GRADIENT] = pick(self._gradients.gradients, positions)
        columns[PARAMETER] = pick(request.parameters, positions)
        if batch.masked:
            columns[MASK] = [(request.tags[i] or {})["mask"] for i in positions]
        return columns

    def _update(self, batch: Batch, numbers: Numbers, target: Target | None, queue: Queue) -> None:
        columns = batch.executor.update(self._inputs(batch), numbers, target, queue)
        parameters = self.proposal.parameters
        for position, parameter in zip(batch.positions, columns.pop(PARAMETER)):
            parameters[position] = parameter
        for name in columns.keys() & batch.executor.step.factorized:
            self.proposal.also_evaluate += (
                mx.stop_gradient(x, stream=mx.cpu) for x in columns[name]
            )
            self.proposal.ends_on_cpu = True
        if RESIDUAL in columns:
            paths = pick(self._request.paths, batch.positions)
            self.proposal.residuals.update(
                zip(paths, zip(batch.slots, repeat(columns[RESIDUAL]), count()))
            )
        self.change.columns.append((batch.slots, columns))
