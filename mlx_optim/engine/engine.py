"""Takes a request through the stages of an update, for one rule with its settings and its store."""

import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import mlx.core as mx

from mlx_optim.engine.plan import Plan, PlanCache, make_plan
from mlx_optim.engine.preprocess import Preprocessor, key_of
from mlx_optim.engine.request import Proposal, Request
from mlx_optim.engine.run import merge_numbers, numbers_at, run_plan
from mlx_optim.kernels.rule import Rule, Slots
from mlx_optim.options.scalars import signed
from mlx_optim.options.settings import ANCHORS, Settings
from mlx_optim.options.values import Values
from mlx_optim.precision.residual import RESIDUAL, exact_weight
from mlx_optim.precision.slots import decode, slot_of
from mlx_optim.quirks.tracing import is_placeholder
from mlx_optim.state.commit import Commit, commit
from mlx_optim.state.store import UNCAPTURED, Change, Store
from mlx_optim.storage.snapshot import COUNT, Snapshot
from mlx_optim.tree.model import ModelIndex, spellings, warn_of_idle


class Engine:
    def __init__(self, rule: type[Rule], store: Store, settings: Settings) -> None:
        self.rule, self.store, self.settings = rule, store, settings
        self._plans = PlanCache()
        self._is_baked_in = self._groups_checked = False
        self.configure(settings, assigned=settings.values)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_is_baked_in": False}

    def propose(self, request: Request) -> Proposal:
        """The stages of an update. `Updatable.update` pairs before them, and commits after."""
        is_uncaptured = self.store.begin_step(request.parameters, request.gradients)
        self._check(request)
        plan = self._plan(request)
        gradients = self.preprocessor(request, self.store.scalars(), self.store.is_captured())
        proposal = run_plan(self.rule, self.settings, self.store, plan, request, gradients)
        if plan.setup is not None:
            keep = partial(self._plans.keep, request, plan, self.store)
            proposal.commits = [partial(self.store.apply, plan.setup), *proposal.commits, keep]
        if is_uncaptured:
            self._allow_uncaptured(plan)
            proposal.commits.clear()  # what they would store is only the trace's placeholders
        return proposal

    def initialize(self, request: Request) -> Commit:
        self.store.begin_step([])
        return partial(self.store.apply, self._plan(request).setup or Change())

    def _check(self, request: Request) -> None:
        if self.rule.TOTALS:
            request.require_whole(
                f"{self.store.kind} sums over all parameters, so cannot update one alone"
            )
        if request.is_single and self.preprocessor.steps:
            warnings.warn("update_single does not apply `transforms`; `update` does.", stacklevel=6)

    def _plan(self, request: Request) -> Plan:
        if not (self._groups_checked or request.is_single):
            warn_of_idle("groups", self.settings.selectors, request.model)
            self._groups_checked = True
        if plan := self._plans.find(request, self.store):
            return plan
        if not self.store.is_intact(request.paths):  # `state` was edited from outside
            commit([self.prepare(self.store.read(self.store.tree), self.settings)])
        self.store.regroup(request.paths)
        return make_plan(self.rule, self.settings, self.store, request)

    def _allow_uncaptured(self, plan: Plan) -> None:
        """MLX's own examples compile plain SGD without its state, so that much must work."""
        steps = [batch.executor.step for group in plan.groups for batch in group.batches]
        kept = {name for step in steps for name in step.inputs}
        if kept - {RESIDUAL} or self.settings.scheduled or "key" in self.store.scalars():
            raise RuntimeError(UNCAPTURED)
        if kept or self.preprocessor.guard:
            lost = "small updates to half-precision weights" if kept else "the metrics"
            warnings.warn(
                f"The step does not capture `optimizer.state`, so loses {lost}.", stacklevel=2
            )
        self._is_baked_in = True

    # Options and state

    def configure(self, settings: Settings, assigned: Mapping[str, Any]) -> None:
        """Take new options. A compiled step follows numbers as inputs, the rest by retracing."""
        self.store.require()
        if self._is_baked_in and settings.values != self.settings.values:
            warnings.warn(
                "A step that was compiled without `optimizer.state` ignores this.", stacklevel=4
            )
        preprocessor = Preprocessor(
            settings.values["transforms"], settings.values["skip_nonfinite"]
        )
        existing = self.store.scalars()
        scalars = self._scalars(settings, preprocessor, existing)
        if ANCHORS in existing:
            scalars[ANCHORS] = settings.carried_anchors(self.settings, existing[ANCHORS])
        if "lr" not in assigned:
            scalars["learning_rate"] = existing["learning_rate"]
        if not any(is_placeholder(scalars[name]) for name in ("step", "learning_rate")):
            # So that any thread can go on from here. The old ones may be what a trace has left.
            mx.eval([array for name, array in scalars.items() if array is not existing.get(name)])
        # A schedule that is assigned again may be one object whose insides have changed.
        changes_code = any(at == 0 and name in assigned for at, name in settings.scheduled)
        changes_code |= settings.structure() != self.settings.structure()
        self.store.configure(scalars, settings.constants(), changes_code=changes_code)
        self.settings, self.preprocessor = settings, preprocessor
        if "groups" in assigned:
            self._groups_checked = not settings.selectors

    def _scalars(self, settings: Settings, preprocessor: Preprocessor, existing: Slots) -> Slots:
        """The scalars that these settings need, with the rate that they give."""
        step, lr = existing.get("step", mx.array(0, mx.uint64)), settings.values.get("lr")
        rate = mx.array(0.0) if lr is None else settings.declared["lr"].on_device(lr, signed(step))
        extras = preprocessor.scalars(existing, needs_key=self.rule.RANDOM)
        return {"step": step, "learning_rate": rate, **extras}

    def prepare(self, snapshot: Snapshot, settings: Settings) -> Commit:
        """Check a snapshot, and return the commit that continues from it with these settings."""
        is_fresh = not mx.any(snapshot.scalars.get("step", mx.array(0)))
        if snapshot.kind is None and not snapshot.slots:  # flattening drops entries without slots
            is_fresh = is_fresh or not self.rule.slots((2, 2), Values(settings.variant((0,))))
        defaults = self._scalars(settings, self.preprocessor, key_of(self.store.scalars()))
        if ANCHORS in snapshot.scalars | self.store.scalars():
            defaults[ANCHORS] = self.store.scalars().get(ANCHORS, mx.zeros(len(settings.selectors)))
        restore = self.store.prepare(snapshot, defaults, is_fresh)

        def restore_and_configure() -> None:
            restore()
            self.configure(settings, assigned={})

        return restore_and_configure

    def release(self) -> None:
        self.store.release()
        self._plans = PlanCache()

    def inspect(self, model: ModelIndex) -> Iterator[tuple[int, mx.array, Slots, Values]]:
        """For each parameter with state: its position, its value with the residual, its float32
        slots with `count` and the running scalars, and its options."""
        self.store.require()
        step = signed(self.store.tree["step"])
        option_sets = numbers_at(step, self.settings, self.store)
        for position, (path, parameter) in enumerate(zip(model.paths, model.arrays)):
            if (home := self.store.find(path, model)) is None:
                continue
            stored = self.store.entries[home]
            ids = self.settings.match(spellings(path, model), parameter)
            variant = self.settings.variant(ids)
            o = Values(variant, merge_numbers(option_sets, ids, variant))
            shapes = {name: s.shape for name, s in self.rule.slots(parameter.shape, o).items()}
            shapes |= dict.fromkeys(self.rule.RUNNING, ())
            held = set(map(slot_of, stored))
            slots = {name: decode(stored, name, x) for name, x in shapes.items() if name in held}
            slots[COUNT] = stored.get(COUNT, step)
            yield position, exact_weight(parameter, stored.get(RESIDUAL)), slots, o
