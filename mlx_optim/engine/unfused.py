"""One update by a subclass's `update_single` or `apply_single`, which changes `state` in place.

That code runs on a draft of the state. So the update is still proposed first and committed later,
and it has the transforms, the guard and the masks.
"""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import mlx.core as mx

from mlx_optim.engine.plan import find_plan
from mlx_optim.engine.preprocess import Preprocessor, preprocessor_of
from mlx_optim.engine.reconcile import NOT_PER_TENSOR
from mlx_optim.engine.request import Proposal, Request
from mlx_optim.errors import BuildError, GradientError
from mlx_optim.kernels import Rule
from mlx_optim.options.checks import PER_TENSOR
from mlx_optim.options.scalars import read
from mlx_optim.options.settings import Settings
from mlx_optim.precision.residual import HALF
from mlx_optim.precision.rounding import Dither, round_stochastically, rounding_seed
from mlx_optim.quirks.fusion import choose
from mlx_optim.quirks.tracing import is_placeholder
from mlx_optim.state.counters import signed
from mlx_optim.state.layout import CAPTURED, EXTRAS, handle, refill
from mlx_optim.state.store import METRICS, UNCAPTURED, Commit, Store, commit
from mlx_optim.storage.snapshot import CLOCK, COUNT
from mlx_optim.tree.paths import Path, Tree, dotted, flatten

Result = TypeVar("Result")

_STREAM = 63  # other noise than that of the rule's own rounding

Step = Callable[[list[mx.array], list[mx.array]], list[Any]]
"""From the gradients and the parameters to the new parameters."""


class Draft:
    """The state while a subclass's code changes it in place, with a record of the old values."""

    def __init__(self, store: Store) -> None:
        self._store, self._restore = store, store.record()
        self._before: dict[Path, Any] = {}
        self.note((), store.tree)

    def note(self, path: Path, state: Tree) -> None:
        """Record the initial values of this part of the state, which a skipped step restores."""
        self._before |= {path + rest: handle(leaf) for rest, leaf in flatten(state)}

    def discard(self) -> None:
        self._restore()
        self._store.draft = None

    def undo_unless(self, applied: mx.array) -> None:
        """Select the old arrays, on the device, if the step is skipped."""
        leaves = flatten(self._store.tree)
        if any(path not in self._before for path, _ in leaves) and not is_placeholder(applied):
            # State that this step has made has no old value to select, so ask the device, once.
            return None if applied else self._restore()
        new = iter([self._selected(applied, *leaf) for leaf in leaves])
        refill(self._store.tree, lambda _: next(new))()

    def _selected(self, applied: mx.array, path: Path, new: Any) -> Any:
        old = self._before.get(path)
        if path[-1] == CLOCK and self._store.entries:  # only the device knows its position now
            return mx.zeros(1, mx.uint8)
        if isinstance(new, mx.array) and isinstance(old, mx.array) and new.shape == old.shape:
            return mx.where(applied, new, old)
        if isinstance(new, mx.array) or isinstance(old, mx.array) or new != old:
            raise BuildError(
                f"{self._store.kind} cannot skip a step on the device, since its state "
                f"{dotted(path)!r} changes, and is not an array of fixed shape that init or "
                "init_single makes."
            )
        return new


def on_draft(store: Store, run: Callable[[Draft], Result]) -> tuple[Result, Commit]:
    """Return the result of `run`, and the commit of its changes, which are undone until then."""
    draft = Draft(store)

    def drafted() -> tuple[Result, Commit]:
        store.draft = draft
        return run(draft), store.record()

    return with_cleanup(drafted, draft.discard)


def propose(
    store: Store, preprocessor: Preprocessor, request: Request, step: Step, needs_state: bool
) -> Proposal:
    if request.when_each is not None or preprocessor.guard == PER_TENSOR:
        raise BuildError(f"{store.kind} runs its own code, so {NOT_PER_TENSOR}")
    trace = store.begin_step(request.parameters, request.gradients)
    prepared = preprocessor(request, store.scalars_to_read(), trace)
    # These are new handles on the arrays, since MLX's optimizers use `-=` on their arguments.
    pairs = zip(prepared.clipped(), request.gradients)
    gradients = [copy.copy(x.astype(given.dtype)) for x, given in pairs]

    def run(draft: Draft) -> Proposal:
        new = step(gradients, list(map(copy.copy, request.parameters)))
        if prepared.applied is not None:
            draft.undo_unless(prepared.applied)
        proposal = Proposal(_checked(new, request, prepared.applied, store.kind), prepared.applied)
        state = [leaf for _, leaf in flatten(store.tree) if isinstance(leaf, mx.array)]
        if not trace.is_uncaptured:
            store.write(prepared.metrics)
            proposal.also_evaluate = [*state, *prepared.metrics.values()]
        elif needs_state or prepared.metrics or any(map(is_placeholder, state)):
            raise RuntimeError(UNCAPTURED)
        return proposal

    proposal, keep = on_draft(store, run)
    proposal.commits = [] if trace.is_uncaptured else [keep]
    return proposal


def _checked(
    results: list[Any], request: Request, applied: mx.array | None, owner: str
) -> list[mx.array]:
    """The new parameters in their old dtypes, with frozen elements put back."""
    parameters = []
    for new, path, old, tag in zip(results, request.paths, request.parameters, request.tags):
        if not isinstance(new, mx.array) or new.shape != old.shape:
            raise GradientError(
                f"{owner} must return an array of shape {old.shape} for {dotted(path)!r}, "
                f"but gave {getattr(new, 'shape', new)}."
            )
        new = choose(applied, new.astype(old.dtype), old)
        parameters.append(mx.where(tag["mask"], old, new) if tag and "mask" in tag else new)
    return parameters


def with_cleanup(run: Callable[[], Result], tidy: Commit) -> Result:
    """Like `try` and `finally`, but `tidy` runs again if Ctrl-C interrupts it."""
    try:
        result = run()
        tidy()
    except BaseException:
        tidy()
        raise
    return result


def walk(
    optimizer: Any, rule: type[Rule] | None, settings: Settings, store: Store, request: Request
) -> Proposal:
    """`update` as a walk over a subclass's own `update_single`, as in mlx-rs.

    `rule` is the one that the override can reach through `super()`, if there is one.
    """
    keys, reserved = list(map(dotted, request.paths)), {*METRICS, EXTRAS, CAPTURED}
    if rule is None and (taken := reserved.union(store.scalars()).intersection(keys)):
        raise GradientError(f"`state[{min(taken)!r}]` is reserved, so rename that parameter.")

    def step(gradients: list[mx.array], parameters: list[mx.array]) -> list[mx.array]:
        if rule is not None:
            commit(prepare(rule, settings, store, request))
            store.draft.note((), store.tree)
        before, count = dict(flatten(store.tree)), store.scalars_to_read()["step"]
        scheduled = {name: settings.values[name] for at, name in settings.scheduled if at == 0}
        now = {name: read(x, signed(count)) for name, x in scheduled.items() if callable(x)}
        if "lr" in now:
            store.write({"learning_rate": now["lr"]})
        if settings.values.get("lr") is not None:
            now["lr"] = store.scalars_to_read()["learning_rate"]
        new = []
        for path, key, gradient, parameter in zip(request.paths, keys, gradients, parameters):
            vars(optimizer).update({name: copy.copy(x) for name, x in now.items()})  # for `*=`
            dtype, result = parameter.dtype, optimizer.update_single(key, gradient, parameter)
            new.append(_rounded(result, dtype, Dither(count, rounding_seed(path), stream=_STREAM)))
        store.write({"step": count + 1})
        _check_state(store, before, has_rule=rule is not None)
        return new

    return with_cleanup(
        lambda: propose(store, preprocessor_of(settings), request, step, needs_state=True),
        lambda: vars(optimizer).update(settings.values),
    )


def _rounded(result: Any, dtype: mx.Dtype, dither: Dither) -> Any:
    """A float32 `lr` promotes a half-precision weight. Rounding to nearest would lose its step."""
    is_promoted = dtype in HALF and isinstance(result, mx.array) and result.dtype == mx.float32
    return round_stochastically(result, dtype, dither) if is_promoted else result


def _check_state(store: Store, before: dict[Path, Any], has_rule: bool) -> None:
    """Refuse what a checkpoint or a compiled step would lose."""
    is_compiled = store.is_captured()
    for path, leaf in flatten(store.tree):
        if has_rule and path not in before and path[-1] != COUNT:
            raise BuildError(
                f"{store.kind}.update_single put {dotted(path)!r} in the state, which a checkpoint "
                "would lose. Declare it in `slots`, or subclass Optimizer itself."
            )
        if is_compiled and not isinstance(leaf, mx.array) and leaf != before.get(path):
            raise BuildError(
                f"{store.kind}.update_single changes {dotted(path)!r} in the state, which a "
                "compiled step would do only once. Make it an mx.array."
            )


def prepare(rule: type[Rule], settings: Settings, store: Store, request: Request) -> list[Commit]:
    """Make the entries as `update_single` keeps them, each with a count of its own."""
    is_ready = all(COUNT in store.entries.get(path, ()) for path in request.paths)
    if is_ready and store.is_intact(request.paths) and not request.is_init:
        return []
    return find_plan(rule, settings, store, replace(request, is_init=True, is_single=True))[1]
