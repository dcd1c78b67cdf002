"""Keeps one optimizer's settings, state and plans consistent, and takes requests through them."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import mlx.core as mx

from mlx_optim.engine.plan import Plan, signature
from mlx_optim.engine.preprocess import Preprocessor
from mlx_optim.engine.request import Proposal, Request
from mlx_optim.engine.run import Run, levels_at, merge_levels
from mlx_optim.errors import GradientError
from mlx_optim.kernels.rule import Rule, Slots
from mlx_optim.options.settings import Settings
from mlx_optim.options.values import Values
from mlx_optim.precision.residual import RESIDUAL, exact_weight
from mlx_optim.precision.slots import decode, slot_of
from mlx_optim.quirks.tracing import is_placeholder
from mlx_optim.state.commit import Commit
from mlx_optim.state.counters import SharedCounters
from mlx_optim.state.store import UNCAPTURED, Store
from mlx_optim.storage.snapshot import COUNT, Snapshot
from mlx_optim.tree.model import ModelIndex, spellings, warn_of_idle
from mlx_optim.tree.outline import pick

_PLANNED_TENSORS = 100_000


class Engine:
    def __init__(self, rule: type[Rule], kind: str, settings: Settings) -> None:
        self.rule = rule
        self.store = Store(kind)
        self.cohorts = SharedCounters()
        self.settings = settings
        self._is_baked_in = False
        self._forget_plans()
        self.configure(settings, assigned=settings.values)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_plans": {}, "_planned": 0, "_is_baked_in": False}

    def _forget_plans(self) -> None:
        self._plans: dict[object, Plan] = {}
        self._planned = 0

    # Options and state

    def configure(self, settings: Settings, assigned: Mapping[str, Any]) -> None:
        """Take new options. A compiled step follows numbers as inputs, the rest by retracing."""
        self.store.require()
        if self._is_baked_in and settings.values != self.settings.values:
            warnings.warn(
                "A step that was compiled without `optimizer.state` ignores this.", stacklevel=4
            )
        screen = Preprocessor(settings.values["transforms"], settings.values["skip_nonfinite"])
        existing = self.store.scalars()
        defaults = self._defaults(settings, screen, existing.get("step"))
        scalars = {name: existing.get(name, default) for name, default in defaults.items()}
        if "lr" in assigned:
            scalars["learning_rate"] = defaults["learning_rate"]
        if not is_placeholder(scalars["step"]):
            mx.eval(scalars)  # so that any thread can go on from here
        # A schedule that is assigned again may be one object whose insides have changed.
        rescheduled = any(level == 0 and name in assigned for level, name in settings.scheduled)
        if rescheduled or settings.structure() != self.settings.structure():
            self.store.invalidate()
            self._forget_plans()
        if "groups" in assigned:
            self._groups_checked = not settings.selectors
        self.settings, self.screen = settings, screen
        self.store.write(scalars)
        self.store.keep_only(scalars)
        self.store.captured["options"] = settings.constants()

    def _defaults(self, settings: Settings, screen: Preprocessor, step: mx.array | None) -> Slots:
        step = mx.array(0, mx.uint64) if step is None else step
        lr = settings.values.get("lr")
        if lr is None:
            rate = mx.array(0.0)
        else:
            rate = settings.declared["lr"].on_device(lr, step.astype(mx.int32))
        extras = screen.scalars(self.store.scalars(), needs_key=self.rule.RANDOM)
        return {"step": step, "learning_rate": rate, **extras}

    def prepare(self, snapshot: Snapshot, settings: Settings) -> Commit:
        """Check a snapshot, and return the commit that continues from it with these settings."""
        restore = self.store.prepare(snapshot, self._defaults(settings, self.screen, None))
        SharedCounters.by_value(snapshot.slots, self.rule.RUNNING)  # fails here, if at all
        fresh = "step" not in snapshot.scalars or snapshot.scalars["step"].item() == 0
        if snapshot.kind is None and not snapshot.slots:  # flattening drops entries without slots
            fresh = fresh or not self.rule.slots((2, 2), Values(settings.variant((0,))))

        def commit() -> None:
            restore()
            entries = self.store.entries
            self.cohorts = SharedCounters.by_value(entries, self.rule.RUNNING)
            self.cohorts.fresh = fresh
            if fresh or self.rule.RUNNING or len(self.cohorts.in_step) < len(entries):
                self.store.invalidate()  # a compiled step has the old cohorts baked in
            self._forget_plans()
            self.configure(settings, assigned={})

        return commit

    def release(self) -> None:
        self.store.release()
        self._forget_plans()

    def inspect(self, model: ModelIndex) -> Iterator[tuple[int, mx.array, Slots, Values]]:
        """For each parameter with state: its position, its value with the residual, its float32
        slots with `count` and the running scalars, and its options."""
        self.store.require()
        step = self.store.tree["step"].astype(mx.int32)
        levels = levels_at(step, self.settings, self.store)
        for position, (path, parameter) in enumerate(zip(model.paths, model.arrays)):
            if (home := self.store.find(path, model)) is None:
                continue
            stored = self.store.entries[home]
            matched = self.settings.match(spellings(path, model), parameter)
            variant = self.settings.variant(matched)
            o = Values(variant, merge_levels(levels, matched, variant))
            shapes = {name: s.shape for name, s in self.rule.slots(parameter.shape, o).items()}
            shapes |= dict.fromkeys(self.rule.RUNNING, ())
            held = set(map(slot_of, stored))
            slots = {name: decode(stored, name, x) for name, x in shapes.items() if name in held}
            slots[COUNT] = stored.get(COUNT, step)
            yield position, exact_weight(parameter, stored.get(RESIDUAL)), slots, o

    # Updates

    def initialize(self, request: Request) -> Commit:
        self.store.begin_step([])
        request = request.subset(_owned(request))
        plan, key = self._plan(request)
        return lambda: self._adopt(plan, key, stepping=False)

    def propose(self, request: Request) -> Proposal:
        uncaptured = self.store.begin_step(request.parameters, request.gradients)
        if request.model is None and self.rule.TOTALS:
            raise GradientError(
                f"{self.store.kind} sums over all parameters in each step, so it cannot update "
                "one alone. Use `update`."
            )
        if request.model is None and self.screen.steps:
            warnings.warn("update_single does not apply `transforms`; `update` does.", stacklevel=5)
        owned = None if request.share is None else _owned(request)
        mine = request if owned is None else request.subset(owned)
        plan, key = self._plan(mine)
        screened = self.screen(request, self.store.scalars(), self.store.is_captured())
        gradients = screened.gradients if owned is None else pick(screened.gradients, owned)
        mine = replace(mine, gradients=gradients)
        proposal = Run(self.rule, self.settings, self.store, mine, screened).over(plan)
        proposal.commits.insert(0, lambda: self._adopt(plan, key, stepping=True))
        if uncaptured:
            self._allow_uncaptured(plan)
            proposal.commits.clear()  # what they would store is only the trace's placeholders
        if owned is None:
            return proposal
        whole = Proposal(list(request.parameters), screened.applied)
        whole.absorb(proposal, owned)
        return whole

    def _plan(self, request: Request) -> tuple[Plan, object]:
        if not self._groups_checked and request.model is not None:
            warn_of_idle("groups", self.settings.selectors, request.model)
            self._groups_checked = True
        key = signature(request)
        if (plan := self._plans.get(key)) and plan.is_attached():
            return plan, key
        if plan or not self.store.is_intact(request.paths):  # `state` was edited from outside
            self.prepare(self.store.read(self.store.tree), self.settings)()
        return Plan(self.rule, self.settings, self.store, self.cohorts, request), key

    def _adopt(self, plan: Plan, key: object, stepping: bool) -> None:
        if stepping:
            self.cohorts.fresh = False
            if key in self._plans:
                return
        if plan.adopt(stepping):
            self.store.invalidate()
            self._forget_plans()
        if stepping:
            if self._planned > _PLANNED_TENSORS:
                self._forget_plans()
            self._plans[key] = plan
            self._planned += sum(len(team.paths) for team in plan.teams)

    def _allow_uncaptured(self, plan: Plan) -> None:
        """MLX's own examples compile plain SGD without its state, so that much must work."""
        kept = {
            name for team in plan.teams for b in team.batches for name in b.executor.step.inputs
        }
        if kept - {RESIDUAL} or self.settings.scheduled or "key" in self.store.scalars():
            raise RuntimeError(UNCAPTURED)
        if kept or self.screen.guard:
            lost = "small updates to half-precision weights" if kept else "the metrics"
            warnings.warn(
                f"The step does not capture `optimizer.state`, so loses {lost}.", stacklevel=2
            )
        self._is_baked_in = True


def _owned(request: Request) -> range | list[int]:
    if request.share is None:
        return range(len(request.paths))
    return [i for i, path in enumerate(request.paths) if request.share.owns(path)]
