"""One update, from top to bottom. It builds a lazy graph, and changes nothing."""

from functools import partial
from itertools import compress, count, repeat
from operator import itemgetter

import mlx.core as mx

from mlx_optim import kernels
from mlx_optim.engine.plan import Batch, Group, Plan, find_plan
from mlx_optim.engine.preprocess import Preprocessed
from mlx_optim.engine.reconcile import allow_uncaptured
from mlx_optim.engine.request import Proposal, Request
from mlx_optim.engine.shards import any_sharding
from mlx_optim.kernels import Columns, Rule, Slots
from mlx_optim.kernels.step import APPLIED, FACTOR, GRADIENT, MASK, PARAMETER, SEED
from mlx_optim.options.settings import ANCHORS, OptionIds, Settings
from mlx_optim.options.values import Numbers, Variant
from mlx_optim.precision.residual import RESIDUAL
from mlx_optim.quirks.fusion import boundary, choose
from mlx_optim.quirks.tracing import after
from mlx_optim.state.counters import read_clock, signed
from mlx_optim.state.store import Change, Store
from mlx_optim.storage.snapshot import CLOCK, COUNT


def propose(rule: type[Rule], settings: Settings, store: Store, request: Request) -> Proposal:
    """Return the new parameters, and the commits that store the new state."""
    trace = store.begin_step(request.parameters, request.gradients)

    # 1. Find the plan: which tensors are updated together, and with which slots.
    plan, setup = find_plan(rule, settings, store, request)
    scalars = store.scalars()
    step = signed(scalars["step"])
    now = plan.groups[0].entries[0][COUNT] if request.is_single else step

    # 2. Run the transforms and the guard, unless a subclass's walk over `update_single` has.
    gradients = Preprocessed(request.gradients, request.when, request.when_each)
    if plan.preprocessor is not None and store.draft is None:
        gradients = plan.preprocessor(request, scalars | {"step": now}, trace)
    proposal = Proposal(list(request.parameters))
    change = Change()

    # 3. Compute the coefficients, once for each group.
    options = options_at(now, settings, store)
    numbers = [_numbers(rule, group, options, step, gradients) for group in plan.groups]
    work = [(b.executor, _inputs(b, request, gradients), numbers[b.group]) for b in plan.batches]
    if rule.TOTALS:
        totals = _totals(rule, plan, work, request, proposal)
        for group, own in zip(plan.groups, numbers):
            own |= kernels.concluded(rule, group.variant, totals, own)

    # 4. Advance each group's counters, unless it is skipped.
    for group, own in zip(plan.groups, numbers):
        if counters := _counters(rule, group, own):
            columns = {name: [x] * len(group.entries) for name, x in counters.items()}
            change.columns.append((group.entries, columns))
            if gradients.applied_each is None or trace.may_be_mapped:
                proposal.also_evaluate += counters.values()
            else:  # tie them to their tensor, or MLX would compute every gradient first
                own[APPLIED] = after([own[APPLIED]], list(counters.values()))[0]

    # 5. Run the batches.
    for batch, new in zip(plan.batches, kernels.update(work, trace)):
        _collect(batch, new, proposal)
        change.columns.append((batch.entries, new))

    # 6. Record the metrics, and advance the step.
    if gradients.applied_each:
        gradients.conclude(request, scalars, [] if trace.may_be_mapped else proposal.parameters)
    proposal.applied = gradients.applied
    change.scalars |= gradients.metrics
    following = {"step": scalars["step"] + 1}
    if request.is_single:
        following["step"] = mx.maximum(scalars["step"], numbers[0][COUNT].astype(mx.uint64))
    if (0, "lr") in settings.scheduled:
        following["learning_rate"] = options[0]["lr"]
    elif "lr" not in options[0] and numbers and "lr" in numbers[0]:  # the rule computes its own
        following["learning_rate"] = numbers[0]["lr"]
    change.scalars |= {n: choose(gradients.applied, x, scalars[n]) for n, x in following.items()}
    proposal.also_evaluate += change.scalars.values()

    # 7. Hand over the commits. Without the state captured, they would store only placeholders.
    if trace.is_uncaptured:
        allow_uncaptured((batch.executor for batch in plan.batches), settings, store)
    else:
        proposal.commits = [*setup, partial(store.apply, change)]
    return proposal


def options_at(step: mx.array, settings: Settings, store: Store) -> list[Numbers]:
    """The numeric options of the optimizer and of each of its `groups`, at this step."""
    options, scalars = [dict(constants) for constants in store.captured["options"]], store.scalars()
    if settings.values.get("lr") is not None:
        options[0]["lr"] = scalars["learning_rate"]
    for at, name in settings.scheduled:
        options[at][name] = settings.declared[name].on_device(settings.option_sets[at][name], step)
    if ANCHORS in scalars and "lr" in options[0]:
        for group, anchor in zip(options[1:], scalars[ANCHORS]):
            if "lr" in group:
                factor = mx.where(anchor == 0, 1.0, options[0]["lr"] / anchor)
                group["lr"] = boundary(group["lr"] * factor)
            elif "lr_scale" in group:
                group["lr_scale"] = boundary(group["lr_scale"] / anchor)
    return options


def merge_options(options: list[Numbers], ids: OptionIds, variant: Variant) -> Numbers:
    numbers = {name: value for at in ids for name, value in options[at].items()}
    for name, _ in variant.static:  # a group may set an optional number to None
        numbers.pop(name, None)
    if "lr_scale" not in numbers:
        numbers["lr_scale"] = 1.0
    elif "lr" in numbers:
        numbers["lr"] = boundary(numbers["lr"] * numbers["lr_scale"])
    return numbers


def _numbers(
    rule: type[Rule], group: Group, options: list[Numbers], step: mx.array, gradients: Preprocessed
) -> Numbers:
    """Every scalar that the group's kernels take."""
    numbers, shared = merge_options(options, group.option_ids, group.variant), group.entries[0]
    numbers[COUNT] = boundary((signed(shared[COUNT]) if COUNT in shared else step) + 1)
    numbers |= {name: shared[name] for name in rule.RUNNING}
    numbers |= kernels.coefficients(rule, group.variant, numbers)
    applied = gradients.applied_each[group.first] if gradients.applied_each else gradients.applied
    if group.period is not None:
        numbers |= read_clock(shared[CLOCK], group.period, applied is not None)[0]
    controls = {APPLIED: applied, FACTOR: gradients.factor}
    return numbers | {name: x for name, x in controls.items() if x is not None}


def _inputs(batch: Batch, request: Request, gradients: Preprocessed) -> Columns:
    columns = {n: list(map(itemgetter(n), batch.entries)) for n in batch.executor.step.inputs}
    if batch.seeds:
        columns[SEED] = batch.seeds
    columns[GRADIENT] = list(map(gradients.gradients.__getitem__, batch.positions))
    columns[PARAMETER] = list(map(request.parameters.__getitem__, batch.positions))
    if gradients.factors:
        columns[FACTOR] = list(map(gradients.factors.__getitem__, batch.positions))
    if batch.is_masked:
        columns[MASK] = [(request.tags[at] or {})["mask"] for at in batch.positions]
    return columns


def _totals(
    rule: type[Rule], plan: Plan, work: list[kernels.Work], request: Request, proposal: Proposal
) -> Slots:
    is_sharded = [batch.is_sharded for batch in plan.batches]
    totals = kernels.totals([x for x, flag in zip(work, is_sharded) if not flag], rule.TOTALS)
    if request.shardings:
        sharding = any_sharding(request)
        own = kernels.totals(list(compress(work, is_sharded)), rule.TOTALS)
        totals = sharding.of_all_ranks(own + totals / sharding.ranks).sum(axis=0)
    if request.share is not None:
        totals = request.share.total(totals)
        proposal.also_evaluate.append(totals)  # a rank that owns nothing must still take part
    return dict(zip(rule.TOTALS, totals))


def _collect(batch: Batch, new: Columns, proposal: Proposal) -> None:
    """Move the new parameters into the proposal, and leave the new slots."""
    parameters = proposal.parameters
    for position, parameter in zip(batch.positions, new.pop(PARAMETER)):
        parameters[position] = parameter
    for name in new.keys() & batch.executor.step.factorized:
        proposal.also_evaluate += (mx.stop_gradient(x, stream=mx.cpu) for x in new[name])
        proposal.ends_on_cpu = True
    if RESIDUAL in new:
        places = zip(batch.entries, repeat(new[RESIDUAL]), count())
        proposal.residuals.update(zip(batch.paths, places))


def _counters(rule: type[Rule], group: Group, numbers: Numbers) -> Slots:
    old, applied = group.entries[0], numbers.get(APPLIED)
    new = {n: choose(applied, numbers[n], old[n]) for n in (COUNT, *rule.RUNNING) if n in old}
    if group.period is not None:
        new[CLOCK] = read_clock(old[CLOCK], group.period, applied is not None)[1]
    return new
