"""Runs an optimizer that is written as MLX's are, with `init_single` and `apply_single`."""

import copy
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import mlx.core as mx

from mlx_optim.compat import ranges
from mlx_optim.compat.open_store import Draft, OpenStore
from mlx_optim.core.updatable import Updatable
from mlx_optim.engine.preprocess import Preprocessor
from mlx_optim.engine.reconcile import NOT_PER_TENSOR
from mlx_optim.engine.request import Proposal, Request
from mlx_optim.errors import BuildError, CheckpointError, GradientError
from mlx_optim.options.checks import PER_TENSOR, Guard
from mlx_optim.options.scalars import Scalar, as_schedule
from mlx_optim.options.settings import COMMON
from mlx_optim.options.types import canonical_names
from mlx_optim.quirks.fusion import choose
from mlx_optim.quirks.tracing import Trace, is_placeholder
from mlx_optim.schedules.base import format_call
from mlx_optim.state.counters import signed
from mlx_optim.state.store import UNCAPTURED, Commit
from mlx_optim.storage.snapshot import Snapshot
from mlx_optim.tree.paths import (
    Path,
    Tree,
    dotted,
    flatten,
    insert,
    look_up,
    nest,
    replace_leaves,
    undotted,
)

_PLAIN = {"transforms": (), "groups": (), "skip_nonfinite": False, "precision": "float32"}


class Unfused(Updatable):
    """Calls the class's own methods on a draft of the state, and commits the draft afterwards."""

    _store: OpenStore

    if TYPE_CHECKING:

        def init_single(self, parameter: mx.array, state: dict[str, Any]) -> None: ...

        def apply_single(
            self, gradient: mx.array, parameter: mx.array, state: dict[str, Any]
        ) -> mx.array: ...

    def _start(self, schedulers: Mapping[str, Any], common: Mapping[str, Any]) -> None:
        self._store = OpenStore(self.KIND)
        self._schedulers = dict(schedulers)
        self._initialized = False
        self._overrides_ran = False
        self.__dict__.update(_PLAIN)
        Unfused.configure(self, **common)

    def configure(self, **options: Any) -> None:
        """Assign `transforms` or `skip_nonfinite`. If one is bad, none changes."""
        owner = type(self).__name__
        values = {name: getattr(self, name) for name in COMMON}
        values |= canonical_names(options, values, owner)
        if values["groups"] or values["precision"] != _PLAIN["precision"]:
            raise BuildError(
                f"{owner} runs its own apply_single, so it has no groups and no precision. "
                "Use a MultiOptimizer, or write it as a rule of mlx_optim.Optimizer."
            )
        preprocessor = Preprocessor(values["transforms"], values["skip_nonfinite"])
        if preprocessor.guard == PER_TENSOR:
            raise BuildError(f"{owner} runs its own apply_single, so {NOT_PER_TENSOR}")
        self._store.configure(
            preprocessor.scalars(self._store.scalars_to_read()), changes_code=True
        )
        self._preprocessor = preprocessor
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
        new = [self.apply_single(g, p, self._entry(path, p)) for path, g, p in leaves]
        return replace_leaves(gradients, new)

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
            entry = look_up(self._state, undotted(dotted(path)))
        if entry is None:
            insert(self._state, path, entry := {})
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

        return _with_cleanup(run, lambda: setattr(self, "_overrides_ran", False))

    def _run_on_draft(self, method: str, *trees: Tree) -> tuple[Any, Draft, Commit]:
        """Call a method on a draft. Returns its result, the draft, and the commit of the draft."""
        function: Callable[..., Any] = getattr(
            Unfused if self._overrides_ran else type(self), method
        )
        live, was_initialized, draft = self._store.tree, self._initialized, Draft(self._store.tree)

        def run() -> tuple[Any, bool]:
            self._store.swap_tree(draft.tree, draft)
            return function(self, *trees), self._initialized

        def restore_arrays() -> None:
            self._store.swap_tree(live, None)
            self._initialized = was_initialized

        result, initialized = _with_cleanup(run, restore_arrays)

        def commit() -> None:
            self._store.overwrite(draft.tree)
            self._initialized = initialized

        return result, draft, commit

    def _initialize(self, request: Request) -> list[Commit]:
        self._begin(request)
        return [self._run_on_draft("init", _nested(request, request.parameters))[2]]

    def _propose(self, request: Request) -> Proposal:
        if request.when_each is not None:
            raise BuildError(f"{self.KIND} runs its own apply_single, so {NOT_PER_TENSOR}")
        trace = self._begin(request)
        prepared = self._preprocessor(request, self._store.scalars_to_read(), trace)
        gradients = [new.astype(g.dtype) for new, g in zip(prepared.clipped(), request.gradients)]
        trees = _nested(request, gradients), _nested(request, request.parameters)
        result, draft, commit = self._run_on_draft("apply_gradients", *trees)
        if prepared.applied is not None:
            draft.undo_unless(prepared.applied, type(self).__name__)
        proposal = Proposal(
            self._checked_parameters(result, request, prepared.applied), prepared.applied
        )
        state = [leaf for _, leaf in flatten(draft.tree) if isinstance(leaf, mx.array)]
        if not trace.is_uncaptured:
            proposal.commits = [commit, lambda: self._store.write(prepared.metrics)]
            proposal.also_evaluate = [*state, *prepared.metrics.values()]
        elif self._schedulers or any(map(is_placeholder, state)):
            raise RuntimeError(UNCAPTURED)
        return proposal

    def _begin(self, request: Request) -> Trace:
        request.require_whole(
            f"{type(self).__name__} runs its own apply_single, with one step count"
        )
        return self._store.begin_step(request.parameters, request.gradients)

    def _checked_parameters(
        self, result: Tree, request: Request, applied: mx.array | None
    ) -> list[mx.array]:
        """The new parameters in their old dtypes, with frozen elements put back."""
        parameters = []
        for path, old, tag in zip(request.paths, request.parameters, request.tags):
            new = look_up(result, path)
            if not isinstance(new, mx.array) or new.shape != old.shape:
                raise GradientError(
                    f"{type(self).__name__} must return an array of shape {old.shape} for "
                    f"{dotted(path)!r}, but gave {getattr(new, 'shape', new)}."
                )
            new = choose(applied, new.astype(old.dtype), old)
            parameters.append(mx.where(tag["mask"], old, new) if tag and "mask" in tag else new)
        return parameters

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
    _tree, _snapshot_header, _release = (
        Updatable._tree,
        Updatable._snapshot_header,
        Updatable._release,
    )

    def _prepare(self, snapshot: Snapshot) -> list[Commit]:
        restore = self._store.prepare(
            snapshot, self._preprocessor.scalars(self._store.random_key())
        )
        return [restore, lambda: setattr(self, "_initialized", False)]


def _with_cleanup(run: Callable[[], Any], tidy: Commit) -> Any:
    """Like `try` and `finally`, but `tidy` runs again if Ctrl-C interrupts it."""
    try:
        result = run()
        tidy()
    except BaseException:
        tidy()
        raise
    return result


def _nested(request: Request, arrays: list[mx.array]) -> Tree:
    """Nest new handles on the arrays, since MLX's optimizers use `-=` on their arguments."""
    return nest(zip(request.paths, map(copy.copy, arrays)))
