"""A whole run in one file: weights, optimizer, random state, freezing, helpers and your extras."""

import copy
import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, Protocol, runtime_checkable

import mlx.core as mx

from mlx_optim.core.averaging import Averaging, AveragingOptimizer
from mlx_optim.core.updatable import Updatable
from mlx_optim.errors import CheckpointError, GradientError, raised_as, suggest
from mlx_optim.quirks.random import current_key, seed_for
from mlx_optim.registry.torch_state.transfer import from_torch, to_torch
from mlx_optim.state.store import Commit, commit
from mlx_optim.storage import files, model_state
from mlx_optim.storage.limits import dump_json
from mlx_optim.storage.native import Checkpoint
from mlx_optim.storage.shards import Gatherer, ShardCutter
from mlx_optim.storage.snapshot import Snapshot
from mlx_optim.tree.model import ModelIndex, index_model, require_training_weights
from mlx_optim.tree.paths import Tree, dotted
from mlx_optim.tree.shards import Shardings, shardings_of

__all__ = ["from_torch", "load", "save", "to_torch"]


@runtime_checkable
class Helper(Protocol):
    """A scheduler, a loss scaler, a data loader: anything whose state JSON can hold."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


_States = list[tuple[str, Helper, Any]]  # each with its name and its saved state


def save(
    path: str | os.PathLike[str],
    model: Tree = None,
    optimizer: Updatable | Helper | None = None,
    extra: Any = None,
    *,
    helpers: Mapping[str, Helper] | None = None,
    trainable_only: bool = False,
    background: bool = False,
) -> Future[None] | None:
    """Write the run and this thread's random state to one safetensors file, atomically.

    This evaluates what it saves, so call it outside `mx.compile`.

    Args:
        model: A module, dict or list. Its frozen sets, masks and optimizer ids are saved too,
            and outside modules its NumPy arrays, numbers and strings.
        optimizer: An optimizer, or an `Updater` or `ScheduledOptimizer` around one.
        extra: Any JSON value, such as the epoch. `load` returns it.
        helpers: Objects with `state_dict()` and `load_state_dict(state)`, by name.
        trainable_only: Leave out frozen weights, such as the base model under LoRA. Those that
            the optimizer has state for, and BatchNorm's statistics, are still saved.
        background: Capture the state now, write it on another thread, and return a future.
    """
    inner, drivers = _unwrap(optimizer)
    run = Checkpoint(extra=extra)
    if inner is not None:
        run.optimizer = inner._snapshot()
        run.averaging = [part.KIND for part in inner._walk() if _may_average(part)]
    run.drivers = [_state_of(type(driver).__name__, driver) for driver in drivers]
    run.helpers = {name: _state_of(name, helper) for name, helper in _checked(helpers).items()}
    dump_json(extra, "`extra`", is_users=True)
    index, shardings = _indexed(model, inner)
    if inner is not None:  # averaged weights would not match the optimizer's state
        with raised_as(CheckpointError, GradientError):
            require_training_weights(index)
    _, of_all_ranks = _ranks(inner, shardings)
    keys = of_all_ranks(key := current_key())
    run.random = key if mx.all(keys == key) else keys
    snapshot = run.optimizer or Snapshot()
    with nullcontext(True) if inner is None else inner._saving(snapshot) as writes:
        if model is not None:
            trained = {dotted(path) for part in snapshot.walk() for path in part.slots}
            left_out = model_state.omittable_frozen(index, trained) if trainable_only else set()
            run.model = model_state.capture(model, index, left_out)
        if not shardings:
            return files.save_run(path, run, background) if writes else None
    gatherer = Gatherer(shardings)
    run.optimizer = run.optimizer and gatherer.snapshot(run.optimizer)
    run.model = run.model and model_state.gathered(run.model, index, gatherer)
    with gatherer.saving(path) as writes:
        return files.save_run(path, run, background) if writes else None


def load(
    path: str | os.PathLike[str],
    model: Tree = None,
    optimizer: Updatable | Helper | None = None,
    *,
    helpers: Mapping[str, Helper] | None = None,
    random_state: bool = True,
) -> Any:
    """Restore what is passed, in place, and return the `extra` that was saved.

    If anything does not fit, this raises `CheckpointError` and changes nothing.

    Args:
        model: Receives the saved weights, in their saved dtypes, and the saved frozen sets.
        optimizer: As for `save`.
        helpers: Restored after the optimizer, since a scheduler sets the optimizer's options.
        random_state: Also restore MLX's random state on this thread.
    """
    inner, drivers = _unwrap(optimizer)
    with nullcontext() if inner is None else inner._loading():
        index, shardings = _indexed(model, inner)
        run = files.load_run(path, shardings, model=model is not None, optimizer=inner is not None)
    pending = _pair_states(run, drivers, _checked(helpers))
    last: list[Commit] = []
    if model is not None:
        if (saved := run.model) is None:
            raise CheckpointError("The file was saved without a model.")
        with raised_as(CheckpointError, GradientError):
            require_training_weights(index)
            if shardings:
                saved = model_state.with_own_marks(saved, index, ShardCutter(shardings))
            last += model_state.restoring(model, index, saved)
    if inner is not None and shardings:
        last.append(partial(inner._set_shardings, shardings))
    if random_state and run.random is not None:
        keys, (rank, _) = run.random.reshape(-1, 2), _ranks(inner, shardings)
        last.append(partial(mx.random.seed, seed_for(keys[rank % len(keys)])))
    first: list[Commit] = []
    if inner is not None:
        if run.optimizer is None:
            raise CheckpointError("The file was saved without an optimizer.")
        first = inner._prepare(run.optimizer.adapted_to(inner._snapshot_header()))
    if pending:
        _restore_or_undo(inner, first, pending)
    commit(last if pending else first + last)
    return run.extra


def _indexed(model: Tree, optimizer: Updatable | None) -> tuple[ModelIndex, Shardings]:
    """The model's index and shardings. A dict of weights records none, so ask its optimizer."""
    with raised_as(CheckpointError, GradientError):
        index = index_model({} if model is None else model)
        index.routes()
        if index.modules or optimizer is None:
            return index, shardings_of(index)
    return index, optimizer._shardings


def _ranks(optimizer: Any, shardings: Shardings) -> tuple[int, Callable[[mx.array], mx.array]]:
    """This process's rank among those that save together, and a gather over them."""
    # Go from the inside out, since the wrappers of a `Sharded` say that they are sharded too.
    for part in [] if optimizer is None else reversed(optimizer._walk()):
        if part._is_sharded():
            return part.group.rank(), part._of_all_ranks
    if sharding := next(iter(shardings.values()), None):
        return sharding.rank, sharding.of_all_ranks
    return 0, lambda array: array[None]


def _unwrap(optimizer: Any) -> tuple[Updatable | None, list[Helper]]:
    """Return the optimizer and the drivers around it, such as an `Updater`, innermost first."""
    if optimizer is None or isinstance(optimizer, Updatable):
        return optimizer, []
    if not isinstance(optimizer, Helper) or getattr(optimizer, "optimizer", None) is None:
        raise CheckpointError(
            f"Expected one of this package's optimizers or a driver of one, but got {optimizer!r}. "
            "The classes of mlx.optimizers have counterparts in mlx_optim.compat."
        )
    inner, drivers = _unwrap(optimizer.optimizer)  # type: ignore[attr-defined]
    return inner, [*drivers, optimizer]


def _checked(helpers: Mapping[str, Helper] | None) -> Mapping[str, Helper]:
    if not isinstance(helpers, Mapping | None):
        raise CheckpointError(f"helpers must map names to objects, but is {helpers!r}.")
    for name, helper in (helpers or {}).items():
        if not (isinstance(name, str) and isinstance(helper, Helper)):
            raise CheckpointError(
                "A helper has a string for a name, `state_dict()` and `load_state_dict(state)`, "
                f"but {name!r} is {helper!r}."
            )
    return helpers or {}


def _state_of(name: str, helper: Helper) -> Any:
    dump_json(state := helper.state_dict(), f"the state of {name!r}", is_users=True)
    return state


def _pair_states(run: Checkpoint, drivers: list[Helper], helpers: Mapping[str, Helper]) -> _States:
    if drivers and len(drivers) != len(run.drivers):
        raise CheckpointError(
            f"The file was not saved with this {type(drivers[-1]).__name__}. "
            "Pass its `.optimizer` to load the optimizer alone."
        )
    for name in helpers:
        if name not in run.helpers:
            raise CheckpointError(f"The file has no helper {name!r}. {suggest(name, run.helpers)}")
    pairs = [(type(driver).__name__, driver, state) for driver, state in zip(drivers, run.drivers)]
    return pairs + [(name, helper, run.helpers[name]) for name, helper in helpers.items()]


def _restore_or_undo(optimizer: Updatable | None, commits: list[Commit], helpers: _States) -> None:
    """Restore the optimizer and the helpers, and roll all of them back if any fails.

    A helper cannot validate a state without loading it, so each step registers an undo.
    """
    with ExitStack() as undo:
        if optimizer is not None:
            undo.callback(commit, _rollback_commits(optimizer))
        for _, helper, _ in helpers:
            undo.callback(helper.load_state_dict, copy.deepcopy(helper.state_dict()))
        commit(commits)
        for name, helper, state in helpers:
            try:
                helper.load_state_dict(state)
            except Exception as error:
                raise CheckpointError(f"The saved state does not fit {name!r}: {error}") from error
        undo.pop_all()


def _rollback_commits(optimizer: Updatable) -> list[Commit]:
    try:
        snapshot = optimizer._snapshot()
    except CheckpointError:  # its state was released
        return [*optimizer._prepare(optimizer._snapshot_header()), optimizer._release]
    return optimizer._prepare(snapshot)


def _may_average(part: Updatable) -> bool:
    """`export` knows which of our wrappers keep an average. A user's own may keep one."""
    is_ours = type(part).__module__.startswith("mlx_optim.")
    return isinstance(part, AveragingOptimizer if is_ours else Averaging)
