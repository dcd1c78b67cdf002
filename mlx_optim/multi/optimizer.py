"""Routes each parameter to one of several optimizers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import mlx.core as mx

from mlx_optim.core.composite import Composite, check_optimizer
from mlx_optim.core.updatable import Updatable
from mlx_optim.engine.preprocess import Preprocessed, Preprocessor
from mlx_optim.engine.request import Proposal, Request
from mlx_optim.errors import BuildError, GradientError
from mlx_optim.kernels.rule import Slots
from mlx_optim.options import checks
from mlx_optim.options.scalars import Scalar, is_scaled, scaled
from mlx_optim.options.types import Numeric, canonical_names
from mlx_optim.quirks.tracing import is_placeholder
from mlx_optim.schedules.driven import DrivenOption
from mlx_optim.state.store import Commit
from mlx_optim.storage.snapshot import COUNT
from mlx_optim.transforms.base import Transforms, check_transforms
from mlx_optim.tree.model import ModelIndex, spellings, warn_of_unmatched
from mlx_optim.tree.paths import Path, Selector, check_selector, selects


class MultiOptimizer(Composite[Updatable]):
    """Sends each parameter to the first optimizer whose filter selects it, or else to the last.

    Args:
        filters: One selector for each optimizer but the last. With none, a parameter goes to the
            optimizer at the index that `parameters.set_optimizer_id` gave it.
        transforms: Applied to all the gradients together, before each optimizer's own.
        skip_nonfinite: Guard all the optimizers together. It is on if any of them has it on.

    `learning_rate` is the first optimizer's. Assigning it keeps the ratios between them all.
    """

    def __init__(
        self,
        optimizers: Sequence[Updatable],
        filters: Sequence[Selector] = (),
        *,
        transforms: Transforms = (),
        skip_nonfinite: checks.Guard = False,
    ) -> None:
        self.optimizers = tuple(map(check_optimizer, optimizers))
        if not self.optimizers or len(set(map(id, self._walk()))) < len(self._walk()):
            raise BuildError("optimizers must be one or more separate optimizers.")
        if self._is_sharded():
            raise BuildError("Put Sharded around the MultiOptimizer, not around its parts.")
        listed = filters if isinstance(filters, list | tuple) else [filters] * (filters is not None)
        self.filters = tuple(map(check_selector, listed))
        if len(self.filters) not in (0, len(self.optimizers) - 1):
            raise BuildError(
                f"{len(self.optimizers)} optimizers need {len(self.optimizers) - 1} filters, "
                f"not {len(self.filters)}: the last optimizer takes what is left."
            )
        self.transforms = check_transforms("transforms", transforms)
        self.skip_nonfinite = checks.guard("skip_nonfinite", skip_nonfinite)
        self._filters_checked = False
        super().__init__()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self.optimizers)}, {list(self.filters)})"

    @property
    def step(self) -> mx.array:
        """The largest step count among the optimizers."""
        return reduce(mx.maximum, [part.step for part in self.optimizers])

    def configure(self, **options: Any) -> None:
        """Assign `transforms` or `skip_nonfinite`. Other options belong to the parts."""
        values = {"transforms": self.transforms, "skip_nonfinite": self.skip_nonfinite}
        assigned = canonical_names(options, values, type(self).__name__)
        new = Preprocessor(**values | assigned)
        self._store.require()
        vars(self).update(transforms=new.transforms, skip_nonfinite=new.guard)
        self._is_guard_assigned |= "skip_nonfinite" in assigned
        existing = self._store.scalars()
        kept = {name: existing[name] for name in existing.keys() & {"ratios"}}
        self._store.configure(self._preprocessor().scalars(existing) | kept, changes_code=True)

    @property
    def learning_rate(self) -> mx.array:
        return self._parts_with_lr()[0].learning_rate

    @learning_rate.setter
    def learning_rate(self, value: Scalar | mx.array) -> None:
        parts = self._parts_with_lr()
        on_device = isinstance(value, mx.array) and is_placeholder(value)
        rate: Any = value if on_device else self._checked_learning_rate(value)
        DrivenOption(self).check(1.0 if on_device else rate)
        rates = mx.stack([part.learning_rate for part in parts])
        remembered = self._store.scalars().get("ratios")
        if remembered is None:
            remembered = mx.ones(len(parts))
            given = [getattr(part, "lr", None) for part in parts]
            if not is_placeholder(rates) and rates[0] == 0 and any(lr != given[0] for lr in given):
                raise BuildError(
                    "The first optimizer's learning rate is 0 now, so its ratio to the others is "
                    "unknown. Assign each optimizer's own learning_rate."
                )
        # Parts that share a schedule may stand at different points of it.
        is_shared = all(is_scaled(vars(p).get("lr")) for o in parts for p in _innermost(o))
        ratios = remembered if is_shared else mx.where(rates[0] != 0, rates / rates[0], remembered)
        for index, part in enumerate(parts):
            part.learning_rate = scaled(rate, ratios[index])
        # Store the ratios, which cannot be recovered from learning rates that reach zero.
        if on_device or callable(rate) or rate == 0:
            self._store.write({"ratios": ratios})

    def _checked_learning_rate(self, value: Any) -> Scalar:
        return Numeric(checks.non_negative)("learning_rate", value)

    def _parts_with_lr(self) -> Sequence[Updatable]:
        """The optimizers that have a learning rate. `compat.Adafactor` may have none."""
        rates = [(o, [vars(p).get("lr", 0) for p in _innermost(o)]) for o in self.optimizers]
        return [o for o, own in rates if any(lr is not None for lr in own)] or self.optimizers

    @property
    def metrics(self) -> dict[str, mx.array]:
        return self._store.metrics()

    def _parts(self) -> Mapping[Path, Updatable]:
        return {("states", index): part for index, part in enumerate(self.optimizers)}

    def _preprocessor(self) -> Preprocessor:
        return Preprocessor(self.transforms, self._guard())

    def _guard(self) -> checks.Guard:
        inner = super()._guard()
        return inner is True or self.skip_nonfinite or inner

    def _is_shardable(self) -> bool:
        return all(part._is_shardable() for part in self.optimizers)

    def _first_scalars(self, existing: Slots) -> Slots:
        scalars = self._preprocessor().scalars({n: x for n, x in existing.items() if n == "key"})
        if "ratios" in existing:
            scalars["ratios"] = mx.ones(len(self._parts_with_lr()))
        elif (ratios := self._store.scalars().get("ratios")) is not None:
            scalars["ratios"] = ratios  # the learning rates are still zero after `state = {}`
        return scalars

    def _restored_part(self, path: Path, model: ModelIndex) -> int | None:
        """The index of the part whose restored state has this path, if a filter routes by state."""
        if not any(getattr(f, "routes_by_state", False) for f in self.filters):
            return None
        stores = ((i, p._store) for i, o in enumerate(self.optimizers) for p in _innermost(o))
        found = (i for i, s in stores if s.restored and s.entry(path, model) is not None)
        return next(found, None)

    def _routes(self, request: Request) -> list[list[int]]:
        """The positions in the request that go to each optimizer."""
        routes: list[list[int]] | None = self._store.plans.get(request.key)
        if routes is not None:
            return routes
        if not (self._filters_checked or request.is_single):
            globs = [f for f in self.filters if not callable(f)]
            warn_of_unmatched("filters", globs, request.model)
            self._filters_checked = True
        routes = [[] for _ in self.optimizers]
        for position, (path, tag) in enumerate(zip(request.paths, request.tags)):
            names, parameter = spellings(path, request.model), request.whole_parameter(position)
            if (restored := self._restored_part(path, request.model)) is not None:
                index = restored
            elif self.filters:
                chosen = (any(selects(f, n, parameter) for n in names) for f in self.filters)
                index = next((i for i, is_in in enumerate(chosen) if is_in), len(self.filters))
            elif (index := (tag or {}).get("optimizer_id", 0)) >= len(routes):
                last = len(routes) - 1
                raise GradientError(f"{names[0]!r} has optimizer id {index}. The last is {last}.")
            routes[index].append(position)
        has_ids = any("optimizer_id" in tag for tag in request.model.tags.values())
        if not self.filters and len(routes) > 1 and not has_ids:
            raise GradientError("MultiOptimizer needs filters, or a model with optimizer ids.")
        self._store.plans = {request.key: routes}
        return routes

    def _averages(self, model: ModelIndex) -> dict[int, mx.array]:
        """Each part's averages, except stale ones of parameters whose optimizer id has changed."""
        return {
            at: average
            for index, part in enumerate(self.optimizers)
            for at, average in part._averages(model).items()
            if self.filters or model.tags.get(at, {}).get("optimizer_id", 0) == index
        }

    def _step_of(self, request: Request) -> mx.array:
        """The step that the transforms read. For `update_single`, the parameter's own count."""
        if not request.is_single:
            return self.step
        for part in _innermost(self):
            if (entry := part._store.entry(request.paths[0], request.model)) is not None:
                return entry.get(COUNT, part.step)
        return mx.array(0)

    def _initialize(self, request: Request) -> list[Commit]:
        routes = zip(self.optimizers, self._routes(request))
        return [commit for part, at in routes for commit in part._initialize(request.subset(at))]

    def _propose(self, request: Request) -> Proposal:
        trace = self._store.begin_step(request.parameters, request.gradients)
        routes, preprocessor = self._routes(request), self._preprocessor()
        gradients = Preprocessed(request.gradients, request.when, request.when_each)
        scalars = preprocessor.scalars(self._store.scalars()) | {"step": self._step_of(request)}
        if not request.flush and (preprocessor.steps or preprocessor.guard):
            gradients = preprocessor(request, scalars, trace)
        given = request
        request = replace(request, gradients=gradients.clipped(), when=gradients.applied)
        if gradients.applied_each is not None:
            request.when_each = request.when_any = gradients.applied_each
            request.key = (request.key, checks.PER_TENSOR)
        proposal, applied = Proposal(list(request.parameters)), []
        for part, positions in zip(self.optimizers, routes):
            is_asked = not request.flush or any(p in request.flush for p in part._walk())
            if is_asked and (positions or not request.is_single):
                proposal.absorb(own := part._propose(request.subset(positions)), positions)
                applied.append(own.applied)
        if not any(flag is None for flag in applied):  # a step counts if any part has taken it
            proposal.applied = reduce(mx.logical_or, applied)  # type: ignore[arg-type]
        gradients.conclude(given, scalars, [] if trace.may_be_mapped else proposal.parameters)
        proposal.also_evaluate += gradients.metrics.values()
        if not trace.is_uncaptured:
            proposal.commits.append(lambda: self._store.write(gradients.metrics))
        return proposal


def _innermost(optimizer: Updatable) -> list[Updatable]:
    return [part for part in optimizer._walk() if not part._parts()]
