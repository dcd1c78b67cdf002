"""Calls the user's loss function: for its gradients, as a trial, and to validate."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module

from mlx_optim.core.updatable import Updatable
from mlx_optim.errors import BuildError
from mlx_optim.quirks.capture import Rollback
from mlx_optim.quirks.dot import inputs_of
from mlx_optim.quirks.random import same_random_state
from mlx_optim.quirks.tracing import is_compiling_on
from mlx_optim.run.batches import Batch, as_batch
from mlx_optim.run.exchange import is_sharded, named_weights
from mlx_optim.run.ranks import Ranks
from mlx_optim.state.store import Store
from mlx_optim.training.other_models import FoundOtherModel, OtherModels
from mlx_optim.training.step import (
    _accepts,
    _differentiate,
    _guard_statistics,
    _mode_of,
    _takes_model,
)
from mlx_optim.tree.arrays import arrays_in
from mlx_optim.tree.model import index_model
from mlx_optim.tree.paths import Tree, dotted

Function = Callable[..., Any]


def loss_of(loss_fn: Function, model: Tree, arrays: tuple[Any, ...]) -> mx.array:
    """Call `loss_fn`, which may close over a module instead of taking it, and drop any extras."""
    takes_model = _accepts(loss_fn, (model, *arrays), {}) or _takes_model(loss_fn, arrays, {})
    closes_over_model = isinstance(model, Module) and not takes_model
    result = loss_fn(*arrays) if closes_over_model else loss_fn(model, *arrays)
    loss = result[0] if isinstance(result, tuple | list) else result
    if not isinstance(loss, mx.array) or loss.ndim:
        found = f"shape {loss.shape}" if isinstance(loss, mx.array) else type(loss).__name__
        raise BuildError(f"loss_fn must return the batch's mean loss as a 0-d array, not {found}.")
    return loss


def _dry_run(loss_fn: Function, model: Tree, run: Callable[[], object]) -> None:
    """Undo what `run` changes by calling the loss, in any other model too."""
    others = OtherModels(model, loss_fn)
    known = [model, others.current()]
    undo = Rollback(known)
    try:
        with suppress(FoundOtherModel):
            others.watch(run, known)
    finally:
        undo()


def try_loss(loss_fn: Function, model: Tree, batch: Batch) -> None:
    """Raise whatever the loss would raise for this batch. Nothing is evaluated or changed."""

    def check() -> None:
        weights, loss = named_weights(model), loss_of(loss_fn, model, batch.arrays)
        if batch.size and not inputs_of(loss, weights):
            raise BuildError("The loss uses none of the model's trainable parameters.")
        if added := set(index_model(model).paths) - paths:
            raise BuildError(
                f"The loss stores {min(map(dotted, added))!r} in the model, which makes it a "
                "weight that a new model could not load. Start its name with an underscore."
            )

    paths = set(index_model(model).paths)
    _dry_run(loss_fn, model, check)


def require_gradients(loss_fn: Function, model: Tree, batch: Batch) -> None:
    """Refuse a loss that no gradient flows back from, whatever the weights. Nothing is changed.

    A gradient that only happens to be zero, as a hinge loss's may, still depends on `scale`.
    """

    def check() -> None:
        scale = mx.array(1.0)
        _, gradients = _gradients(loss_fn, model, [], scale, *batch.arrays)
        has_any = mx.stack([x.any() for x in arrays_in(gradients)]).any()
        # Without `scale` it may still not be zero, since a custom vjp can ignore its cotangent.
        if not (inputs_of(has_any, {"scale": scale}) or has_any):
            raise BuildError(
                "The loss's gradient is zero for any weights, so nothing would be trained. No "
                "gradient passes through argmax, rounding, a comparison or mx.stop_gradient."
            )

    if batch.size and not is_sharded(model):  # evaluating would need the other ranks
        _dry_run(loss_fn, model, check)


class CompiledGradients:
    """Compiles only the gradients: the update is fused, and would be retraced for each length.

    As in `compile_step`, other models are captured, and freezing or a mode starts a new trace.
    """

    def __init__(self, loss_fn: Function, model: Tree, optimizer: Updatable) -> None:
        self._loss_fn, self._model = loss_fn, model
        self._stores = [part._store for part in optimizer._walk() if not part._parts()]
        self.others = OtherModels(model, loss_fn)
        self._mode: object = None
        self._captured: list[Tree] = []
        """It is filled only during a call, so that a model which the user replaces drops out."""

    def __call__(self, scale: mx.array | None, *arrays: Any) -> Any:
        with suppress(FoundOtherModel):
            return self._run(scale, *arrays)
        return self._run(scale, *arrays)

    def _run(self, *arguments: Any) -> Any:
        models, captured = [self._model, self.others.current()], self._captured
        if (mode := _mode_of(index_model(models))) != self._mode:
            traced = partial(_watched_gradients, self._loss_fn, self.others, self._stores, captured)
            self._compiled, self._mode = mx.compile(traced, captured, captured), mode
        undo = Rollback(models)
        captured[:] = [*models, [store.scalars() for store in self._stores], mx.random.state]
        try:
            return self._compiled(*arguments)
        except BaseException:
            undo()
            raise
        finally:
            captured.clear()


def _watched_gradients(
    loss_fn: Function, others: OtherModels, stores: list[Store], captured: list[Tree], *given: Any
) -> Any:
    """A loss may read the optimizer's `step` or `learning_rate`, so those are inputs too."""
    model, other_models, scalars, _ = captured
    run = partial(_gradients, loss_fn, model, other_models, *given)
    with ExitStack() as undo:
        for store, traced in zip(stores, scalars):
            undo.callback(store.write, store.scalars())
            store.write(traced)
        return others.watch(run, captured) if is_compiling_on() else run()


def _gradients(
    loss_fn: Function, model: Tree, others: list[Tree], scale: mx.array | None, *arrays: Any
) -> Any:
    def scaled_loss(model: Tree) -> mx.array:
        loss = loss_of(loss_fn, model, arrays)
        return loss if scale is None else scale * loss

    before = index_model([model, others])
    result = _differentiate(before, model, scaled_loss, (), {})
    _guard_statistics(before, applied=mx.array(True))  # keeps a bad batch out of BatchNorm's
    return result


def _modules_of(model: Tree) -> list[Any]:
    return [model] if isinstance(model, Module) else list(index_model(model).modules.values())


def enter_training_mode(model: Tree) -> None:
    """A model that is training keeps its parts' modes, such as a frozen BatchNorm's eval mode."""
    if not any(module.training for module in _modules_of(model)):
        for module in _modules_of(model):
            module.train()


@contextmanager
def evaluating(model: Tree) -> Iterator[None]:
    """Validate in eval mode. The random numbers that training draws do not depend on it."""
    modes = [(part, part.training) for module in _modules_of(model) for part in module.modules()]
    for module in _modules_of(model):
        module.eval()
    try:
        with same_random_state():
            yield
    finally:
        for part, mode in modes:  # each after its parent, whose `train` sets it too
            part.train(mode)


class HeldOut:
    """A validation on a sequence of batches."""

    def __init__(self, batches: Any, loss_fn: Function, model: Tree) -> None:
        if isinstance(batches, Iterator) or not (hasattr(batches, "__len__") and len(batches)):
            raise BuildError("validation must be a list of batches, a function or None.")
        try_loss(loss_fn, model, as_batch(next(iter(batches))))
        self.batches, self._loss_fn = batches, loss_fn

    def __call__(self, model: Tree) -> float:
        """Return the mean over all ranks' batches, each weighted by its size."""
        total, count, ranks = 0.0, 0, Ranks()
        for batch in map(as_batch, self.batches):
            if batch.size:
                total += batch.size * float(loss_of(self._loss_fn, model, batch.arrays))
                count += batch.size
        return float(ranks.total(mx.array(total)) / ranks.total(mx.array(count)))

    def fingerprint(self) -> str:
        checksum = 0
        for batch in map(as_batch, self.batches):
            for array in arrays_in(batch.arrays):
                checksum = zlib.crc32(memoryview(array).tobytes(), checksum)  # type: ignore[arg-type]
        return f"{checksum:08x}"
