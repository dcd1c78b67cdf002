"""The graph of one step: scalars once for each team, then a kernel call for each batch."""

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
from mlx_optim.options.settings import GroupIds, Settings
from mlx_optim.options.values import Numbers, Variant
from mlx_optim.precision.residual import RESIDUAL
from mlx_optim.quirks.fusion import boundary, choose
from mlx_optim.state.counters import read_clock
from mlx_optim.state.store import Store
from mlx_optim.storage.snapshot import CLOCK, COUNT
from mlx_optim.tree.outline import pick


def levels_at(step: mx.array, settings: Settings, store: Store) -> list[Numbers]:
    """The numbers of the optimizer and of each group, with schedules read at `step`."""
    levels = [dict(constants) for constants in store.captured["options"]]
    if settings.values.get("lr") is not None:
        levels[0]["lr"] = store.tree["learning_rate"]
    for level, name in settings.scheduled:
        levels[level][name] = settings.declared[name].on_device(settings.levels[level][name], step)
    return levels


def merge_levels(levels: list[Numbers], matched: GroupIds, variant: Variant) -> Numbers:
    numbers = {name: value for level in matched for name, value in levels[level].items()}
    for name, _ in variant.static:  # a group may set an optional number to None
        numbers.pop(name, None)
    if "lr_scale" not in numbers:
        numbers["lr_scale"] = 1.0
    elif "lr" in numbers:
        numbers["lr"] = boundary(numbers["lr"] * numbers["lr_scale"])
    return numbers


class Run:
    """Builds the lazy results of one request, and the commit that stores them."""

    def __init__(
        self,
        rule: type[Rule],
        settings: Settings,
        store: Store,
        request: Request,
        screened: Preprocessed,
    ) -> None:
        self._rule, self._settings, self._store = rule, settings, store
        self._request, self._screened = request, screened
        self._applied = screened.applied
        self._path = choose_path(store.is_captured())
        self._step = store.tree["step"]
        self._signed_step = self._step.astype(mx.int32)  # `step - 5` would wrap in a schedule
        self._proposal = Proposal(list(request.parameters), self._applied, [self._commit])
        self._scalars = dict(screened.metrics)
        self._columns: list[tuple[list[Slots], Columns]] = []

    def over(self, plan: Plan) -> Proposal:
        single = self._request.model is None
        now = plan.teams[0].slots[0][COUNT] if single else self._signed_step
        levels = levels_at(now, self._settings, self._store)
        numbers = [self._numbers(team, levels) for team in plan.teams]
        if self._rule.TOTALS:
            totals = self._totals(plan, numbers)
            for team, own in zip(plan.teams, numbers):
                own |= concluded(self._rule, team.variant, totals, own)
        for team, own in zip(plan.teams, numbers):
            self._advance_counters(team, own)
            target = None if isinstance(self._path, str) else Target(self._path, own)
            queue = Queue(self._request.parameters)
            for batch in reversed(team.batches):
                self._update(batch, own, target, queue)

        step = self._step + 1
        if single:
            step = mx.maximum(self._step, numbers[0][COUNT].astype(step.dtype))
        self._scalars["step"] = choose(self._applied, step, self._step)
        if (0, "lr") in self._settings.scheduled:
            self._report_rate(levels[0]["lr"])
        elif "lr" not in levels[0] and numbers and "lr" in numbers[0]:
            self._report_rate(numbers[0]["lr"])
        self._proposal.also_evaluate += self._scalars.values()
        proposal = self._proposal
        del self._proposal  # it refers back to this run, and a cycle would keep old arrays alive
        return proposal

    def _numbers(self, team: CoefficientGroup, levels: list[Numbers]) -> Numbers:
        numbers = merge_levels(levels, team.matched, team.variant)
        shared = team.slots[0]
        numbers[COUNT] = boundary(shared.get(COUNT, self._signed_step) + 1)
        numbers |= {name: shared[name] for name in self._rule.RUNNING}
        numbers |= coefficients(self._rule, team.variant, numbers)
        if team.period is not None:
            flags, clock = read_clock(shared[CLOCK], team.period, self._applied is not None)
            numbers |= flags
            self._share(team, {CLOCK: clock})
        for name, control in ((APPLIED, self._applied), (FACTOR, self._screened.factor)):
            if control is not None:
                numbers[name] = control
        return numbers

    def _totals(self, plan: Plan, numbers: list[Numbers]) -> Slots:
        names = self._rule.TOTALS
        totals = mx.zeros(len(names))
        for team, own in zip(plan.teams, numbers):
            for batch in team.batches:
                for shares in batch.executor.measure(self._inputs(batch), own):
                    totals = totals + mx.stack([shares[name] for name in names])
        if self._request.share is not None:
            totals = self._request.share.total(totals)
            self._proposal.also_evaluate.append(totals)  # a rank with no share must still take part
        return {name: totals[index] for index, name in enumerate(names)}

    def _advance_counters(self, team: CoefficientGroup, numbers: Numbers) -> None:
        old = team.slots[0]
        names = [name for name in (COUNT, *self._rule.RUNNING) if name in old]
        self._share(team, {name: choose(self._applied, numbers[name], old[name]) for name in names})

    def _share(self, team: CoefficientGroup, values: Slots) -> None:
        if values:
            self._proposal.also_evaluate += values.values()
            members = len(team.slots)
            self._columns.append((team.slots, {n: [v] * members for n, v in values.items()}))

    def _inputs(self, batch: Batch) -> Columns:
        request, positions = self._request, batch.positions
        names = batch.executor.step.inputs
        columns = {name: list(map(itemgetter(name), batch.slots)) for name in names}
        if batch.salts:
            columns[SALT] = batch.salts
        columns[GRADIENT] = pick(request.gradients, positions)
        columns[PARAMETER] = pick(request.parameters, positions)
        if batch.masked:
            columns[MASK] = [(request.tags[i] or {})["mask"] for i in positions]
        return columns

    def _update(self, batch: Batch, numbers: Numbers, target: Target | None, queue: Queue) -> None:
        columns = batch.executor.update(self._inputs(batch), numbers, target, queue)
        parameters = self._proposal.parameters
        for position, parameter in zip(batch.positions, columns.pop(PARAMETER)):
            parameters[position] = parameter
        for name in columns.keys() & batch.executor.step.factorized:
            self._proposal.also_evaluate += (
                mx.stop_gradient(x, stream=mx.cpu) for x in columns[name]
            )
            self._proposal.ends_on_cpu = True
        if RESIDUAL in columns:
            paths = pick(self._request.paths, batch.positions)
            self._proposal.residuals.update(zip(paths, zip(columns[RESIDUAL], batch.slots)))
        self._columns.append((batch.slots, columns))

    def _report_rate(self, rate: mx.array) -> None:
        old = self._store.tree["learning_rate"]
        self._scalars["learning_rate"] = choose(self._applied, rate, old)

    def _commit(self) -> None:
        for entries, columns in self._columns:
            for name, column in columns.items():
                for slots, array in zip(entries, column):
                    slots[name] = array
        self._store.write(self._scalars)
