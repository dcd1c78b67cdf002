"""Runs an optimizer that is written as MLX's are, with `init_single` and `apply_single`."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar

import mlx.core as mx

from mlx_optim.compat import ranges
from mlx_optim.core.updatable import Updatable
from mlx_optim.engine import unfused
from mlx_optim.engine.preprocess import Preprocessor
from mlx_optim.engine.reconcile import NOT_PER_TENSOR
from mlx_optim.engine.request import Proposal, Request
from mlx_optim.errors import BuildError, CheckpointError, GradientError
from mlx_optim.options.checks import PER_TENSOR, Guard
from mlx_optim.options.scalars import Scalar, as_schedule
from mlx_optim.options.settings import COMMON
from mlx_optim.options.types import canonical_names
from mlx_optim.schedules.base import format_call
from mlx_optim.state.counters import signed
from mlx_optim.state.open_store import OpenStore
from mlx_optim.state.store import Commit
from mlx_optim.storage.snapshot import Snapshot
from mlx_optim.tree import paths
from mlx_optim.tree.paths import Path, Tree, dotted, flatten, look_up, nest, replace_leaves

InitSingle = Callable[[Any, mx.array, dict[str, Any]], None]
ApplySingle = Callable[[Any, mx.array, mx.array, dict[str, Any]], mx.array]

_PLAIN = {"transforms": (), "groups": (), "skip_nonfinite": False, "precision": None}


class Unfused(Updatable):
    """Calls the class's own methods on a draft of the state, and commits the draft afterwards."""

    _store: OpenStore
    init_single: ClassVar[InitSingle]
    apply_single: ClassVar[ApplySingle]

    def _start(self, schedulers: Mapping[str, Any], common: Mapping[str, Any]) -> None:
        self._store = OpenStore(self.KIND, keeps_scalars=True)
        self._schedulers = dict(schedulers)
        self._initialized = False
        self._overrides_ran = False
        self.__dict__.update(_PLAIN)
        Unfused.configure(self, **common)

    def configure(self, **options: Any) -> None:
        """Assign `transforms` or `skip_nonfinite`. If one is bad, none changes."""
        owner = type(self).__name__
        values = {name: getattr(self, name) for name in COMMON}
        assigned = canonical_names(options, values, owner)
        values |= assigned
        if values["groups"] or values["precision"] not in (None, "float32"):
            raise BuildError(
                f"{owner} runs its own apply_single, so it has no groups and no precision. "
                "Use a MultiOptimizer, or write it as a rule of mlx_optim.Optimizer."
            )
        preprocessor = Preprocessor(values["transforms"], values["skip_nonfinite"])
        if preprocessor.guard == PER_TENSOR:
            raise BuildError(f"{owner} runs its own apply_single, so {NOT_PER_TENSOR}")
        scalars = preprocessor.scalars(self._store.scalars_to_read())
        self._store.configure(scalars, changes_code=True)
        self._preprocessor = preprocessor
        self._is_guard_assigned |= "skip_nonfinite" in assigned
        self.__dict__.update(transforms=preprocessor.transforms, skip_nonfinite=preprocessor.guard)

    def __setattr__(self, name: str, value: Any) -> None:
        started = "_preprocessor" in self.__dict__
        if started and name in COMMON:
            return Unfused.configure(self, **{name: value})
        object.__setattr__(self, name, value)
        if started and name in self.__dict__ and not name.startswith("_"):
            self._store.note_new_python_value()

    def __repr__(self) -> str:
        public = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        shown = {n: value for n, value in public.items() if n not in COMMON or value != _PLAIN[n]}
        return format_call(type(self).__name__, shown)

    # What MLX's subclasses call

    def init(self, parameters: Tree) -> None:
        if self._store.draft is None:
            self._after_overrides(super().init, parameters)
            return
        for path, parameter in flatten(parameters):
            if isinstance(parameter, mx.array):
                self._entry(path, parameter)
        self._initialized = True

    def apply_gradients(self, gradients: Tree, parameters: Tree) -> Tree:
        if self._store.draft is None:
            return self._after_overrides(super().apply_gradients, gradients, parameters)
        leaves = [(path, g, look_up(parameters, path)) for path, g in flatten(gradients)]
        if not self._initialized:
            self.init(replace_leaves(gradients, (p for _, _, p in leaves)))
        for name, schedule in self._schedulers.items():
            self._state[name] = self._value_of(schedule)
        self._state["step"] = self._state["step"] + 1
        if type(self).update_single is Unfused.update_single:
            new = [self.apply_single(g, p, self._entry(path, p)) for path, g, p in leaves]
        else:
            new = [self.update_single(dotted(path), g, p) for path, g, p in leaves]
        return replace_leaves(gradients, new)

    def update_single(self, key: str, gradient: mx.array, parameter: mx.array) -> mx.array:
        """`apply_single` on the state under `key`. Only an override can call it."""
        if self._store.draft is None:
            raise GradientError(
                f"{type(self).__name__} runs its own apply_single, with one step count. "
                "Use `update`, not `update_single`."
            )
        return self.apply_single(gradient, parameter, self._entry(paths.undotted(key), parameter))

    def _maybe_schedule(self, name: str, param: Any) -> None:
        """Keep a number, or the current value of a schedule, in `state[name]`."""
        self._store.require()
        self._state[name] = self._value_of(param := as_schedule(name, param))
        if callable(param) or name in self._schedulers:
            self._store.note_new_python_value()
        if callable(param):
            self._schedulers[name] = param
        elif self._store.draft is None:  # a number set within a step applies to that step only
            self._schedulers.pop(name, None)

    def _value_of(self, param: Any) -> mx.array:
        return mx.array(param(signed(self._state["step"])) if callable(param) else param)

    @property
    def _state(self) -> dict[str, Any]:
        return self._store.tree

    @_state.setter
    def _state(self, state: dict[str, Any]) -> None:
        self._store.overwrite(state)

    @property
    def learning_rate(self) -> mx.array:
        return self._store.scalars_to_read()["learning_rate"]

    @learning_rate.setter
    def learning_rate(self, value: Scalar | mx.array) -> None:
        value = as_schedule("learning_rate", value)
        if not (callable(value) or isinstance(value, mx.array)):
            value = ranges.ANY("learning_rate", value)
        self._maybe_schedule("learning_rate", value)

    def _guard(self) -> Guard:
        return self._preprocessor.guard

    def _entry(self, path: Path, parameter: mx.array) -> dict[str, Any]:
        """A parameter's state, made if it has none. `tree_unflatten` may have nested it anew."""
        entry = look_up(self._state, path)
        if entry is None:
            entry = look_up(self._state, paths.undotted(dotted(path)))
        if entry is None:
            paths.insert(self._state, path, entry := {})
        if not isinstance(entry, dict):
            raise GradientError(f"The state has something else under {dotted(path)!r}. Rename it.")
        if not entry and self._store.draft is not None:
            self.init_single(copy.copy(parameter), entry)
            self._store.draft.note(path, entry)
        return entry

    # Proposals

    def _after_overrides(self, method: Callable[..., Any], *trees: Tree) -> Any:
        """Run `init` or `apply_gradients` without re-entering an override that already ran."""

        def run() -> Any:
            self._overrides_ran = True
            return method(*trees)

        return unfused.with_cleanup(run, lambda: setattr(self, "_overrides_ran", False))

    def _call(self, method: str, *trees: Tree) -> Any:
        """Call the subclass's method on the draft. Only a commit marks it as initialized."""
        function = getattr(Unfused if self._overrides_ran else type(self), method)
        return unfused.with_cleanup(lambda: function(self, *trees), self._mark(self._initialized))

    def _mark(self, initialized: bool) -> Commit:
        return partial(setattr, self, "_initialized", initialized)

    def _initialize(self, request: Request) -> list[Commit]:
        self._store.begin_step(request.parameters)
        parameters = nest(zip(request.paths, map(copy.copy, request.parameters)))
        _, commit = unfused.on_draft(self._store, lambda _: self._call("init", parameters))
        return [commit, self._mark(initialized=True)]

    def _propose(self, request: Request) -> Proposal:
        request.require_whole(f"{self.KIND} runs its own apply_single, with one step count")

        def step(*columns: list[mx.array]) -> list[Any]:
            result = self._call("apply_gradients", *(nest(zip(request.paths, x)) for x in columns))
            return [look_up(result, path) for path in request.paths]

        is_scheduled = bool(self._schedulers)
        proposal = unfused.propose(self._store, self._preprocessor, request, step, is_scheduled)
        if proposal.commits:
            proposal.commits.append(self._mark(initialized=True))
        return proposal

    # Saving and restoring

    def save(self, path: Any, format: Any = "mlx_optim", *, background: bool = False) -> Any:
        if format != "mlx_optim":
            raise CheckpointError(
                f"The format {format!r} could lose part of {self.KIND}'s state. "
                "Use the default format, or save `tree_flatten(optimizer.state)` yourself."
            )
        return super().save(path, background=background)

    def _snapshot(self) -> Snapshot:
        if self.state is not self._store.tree:
            raise CheckpointError(f"{self.KIND} defines its own `state`, so save that instead.")
        return self._store.snapshot()

    # In a subclass of a drop-in class, these must take precedence over `Optimizer`'s.
    _tree = Updatable._tree
    _snapshot_header = Updatable._snapshot_header
    _release = Updatable._release

    def _prepare(self, snapshot: Snapshot) -> list[Commit]:
        scalars = self._preprocessor.scalars(self._store.random_key())
        return [self._store.prepare(snapshot, scalars), self._mark(initialized=False)]
