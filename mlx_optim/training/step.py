"""A whole training step as one compiled function."""

import inspect
from collections.abc import Callable, Hashable
from contextlib import ExitStack, nullcontext, suppress
from functools import cached_property, partial, wraps
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx.nn.utils import value_and_grad

from mlx_optim.core.composite import check_optimizer, checked_weight
from mlx_optim.core.updatable import Updatable
from mlx_optim.errors import BuildError, CheckpointError, GradientError
from mlx_optim.quirks.capture import Rollback
from mlx_optim.quirks.tracing import is_compiling_on
from mlx_optim.state.store import commit
from mlx_optim.training.driver import Driver
from mlx_optim.training.other_models import FoundOtherModel, OtherModels
from mlx_optim.tree.model import ModelIndex, index_model, require_training_weights
from mlx_optim.tree.paths import Path, Tree, flatten

Batch = tuple[Any, ...]
Function = Callable[..., Any]

_KEPT_COMPILATIONS = 8


def compile_step(model: Tree, optimizer: Updatable | Driver, loss_fn: Function) -> Function:
    """`step(*batch)`, which differentiates `loss_fn(model, *batch)`, updates, and returns the loss.

    The model, the optimizer, MLX's random state and any other model that the loss calls are
    captured. The step compiles again after `freeze`, `unfreeze`, `train` or `eval`.

    Args:
        optimizer: An optimizer, an `Updater` or a `ScheduledOptimizer`.
        loss_fn: It may return `(loss, *extras)`, and may leave out its `model` parameter if it
            closes over a module. It gets `step`'s keywords, but for `weight`: unless `loss_fn`
            takes that, it is the micro-batch's weight for an `Accumulate` or a `Sharded`.
    """
    if getattr(optimizer, "network", model) is not model:
        raise BuildError("The Updater trains another network than this model.")
    return _Step(model, optimizer, loss_fn)


def _mode_of(index: ModelIndex) -> Hashable:
    """What a trace depends on that `mx.compile` does not see."""
    tags = frozenset((at, "mask" in tag, tag.get("optimizer_id")) for at, tag in index.tags.items())
    modules = tuple([(id(module), module.training) for module in index.modules.values()])
    return tuple(index.paths), frozenset(index.frozen), tags, modules


class _Step:
    def __init__(self, model: Tree, optimizer: Updatable | Driver, loss_fn: Function) -> None:
        self._model, self._optimizer, self._loss_fn = model, optimizer, loss_fn
        self._loss_takes_weight = _accepts(loss_fn, (), {"weight": None}, partly=True)
        self._compilations: dict[Hashable, tuple[Function, dict[Path, Module]]] = {}
        """Each keeps its modules alive, because its key holds their ids, which Python reuses."""
        self._captured: list[Tree] = []
        """The inputs and outputs of every compilation, filled only during a call."""

    @cached_property
    def _others(self) -> OtherModels:
        return OtherModels(self._model, self._loss_fn)

    def __call__(self, /, *batch: Any, **options: Any) -> Any:
        given, weighted = self._optimizer, {}
        optimizer = check_optimizer(given.optimizer if isinstance(given, Driver) else given)
        if batch and batch[0] is self._model:
            batch = batch[1:]
        if not self._loss_takes_weight and (weight := options.pop("weight", None)) is not None:
            weighted["weight"] = checked_weight(optimizer, weight)
        with given._stepping() if isinstance(given, Driver) else nullcontext():
            with suppress(FoundOtherModel):
                return self._run(optimizer, batch, options, weighted)
            return self._run(optimizer, batch, options, weighted)

    def _run(self, optimizer: Updatable, *arguments: Any) -> Any:
        model, others, compilations = self._model, self._others.current(), self._compilations
        index = index_model(model)
        require_training_weights(index)
        key = (id(optimizer), _mode_of(index), _mode_of(index_model(others)))
        if key not in compilations:
            if len(compilations) == _KEPT_COMPILATIONS:
                del compilations[next(iter(compilations))]
            optimizer.init(model)  # a state that grew in the first call would be traced twice
            compilations[key] = self._compiled(optimizer), index.modules
        function, _ = compilations[key]
        rollback = Rollback([model, optimizer.state, others])
        self._captured[:] = [model, optimizer.state, mx.random.state, others]
        try:
            with ExitStack() as stack:
                for part in optimizer._walk():
                    stack.enter_context(part._compiled_call())
                result = function(*arguments)
        except BaseException:
            rollback()
            compilations.pop(key, None)
            # Reload the state to repair its counters. A state that cannot be saved has none.
            with suppress(CheckpointError):
                commit(optimizer._prepare(optimizer._snapshot()))
            raise
        finally:
            self._captured.clear()
        del rollback, index  # lets MLX reuse the old arrays' memory
        optimizer._launch()
        return result

    def _compiled(self, optimizer: Updatable) -> Function:
        model, others, captured = self._model, self._others, self._captured
        loss_fn = _without_updates(self._loss_fn, optimizer)

        def traced(batch: Batch, options: dict[str, Any], weighted: dict[str, Any]) -> Any:
            before = index_model([model, others.current()])
            run = partial(_differentiate, before, model, loss_fn, batch, options)
            loss, gradients = others.watch(run, captured) if is_compiling_on() else run()
            skipped = optimizer.metrics.get("skipped_steps")
            optimizer.update(model, gradients, **weighted)
            if skipped is not None:
                _guard_statistics(before, optimizer.metrics["skipped_steps"] == skipped)
            return loss

        return mx.compile(traced, inputs=captured, outputs=captured)


def _without_updates(loss_fn: Function, optimizer: Updatable) -> Function:
    def counters() -> list[mx.array]:
        return [x for path, x in flatten(optimizer.state) if path[-1] in ("step", "position")]

    @wraps(loss_fn)
    def checked(*arguments: Any, **options: Any) -> Any:
        before, loss = counters(), loss_fn(*arguments, **options)
        if any(old is not new for old, new in zip(before, counters())):
            raise GradientError(
                "loss_fn updates the optimizer, and so does compile_step. Give it only the loss: "
                "the function that your step passes to value_and_grad."
            )
        return loss

    return checked


def _guard_statistics(before: ModelIndex, applied: mx.array) -> None:
    """Undo skipped or non-finite changes to frozen arrays, such as BatchNorm's statistics."""
    for position in before.frozen:
        (container, key), old = before.places[position], before.arrays[position]
        if (new := container[key]) is not old and new.shape == old.shape:
            container[key] = mx.where(applied & mx.isfinite(new), new, old)


def _differentiate(
    index: ModelIndex, model: Tree, loss_fn: Function, batch: Batch, options: dict[str, Any]
) -> Any:
    if not isinstance(model, Module):
        return mx.value_and_grad(lambda weights: loss_fn(weights, *batch, **options))(model)
    with_model = value_and_grad(model, lambda: loss_fn(model, *batch, **options))
    if _takes_model(loss_fn, batch, options):
        return with_model()
    try:
        return value_and_grad(model, lambda: loss_fn(*batch, **options))()
    except Exception as error:
        # `loss(net, x, mask=None)` also accepts `(x, mask)`, and then takes `x` for the model.
        if not _accepts(loss_fn, (model, *batch), options):
            raise
        index.restore_arrays()
        try:
            return with_model()
        except Exception as other:
            error.add_note(f"With the model as its first argument, loss_fn raised {other!r}.")
            raise error from None


def _accepts(function: Any, args: Batch, options: Any, *, partly: bool = False) -> bool:
    try:
        signature = inspect.signature(function)
        (signature.bind_partial if partly else signature.bind)(*args, **options)
    except (TypeError, ValueError):
        return False
    return True


def _takes_model(loss_fn: Function, batch: Batch, options: dict[str, Any]) -> bool:
    if not _accepts(loss_fn, batch, options):
        return True
    parameters = list(inspect.signature(loss_fn).parameters.values())
    is_open_ended = any(p.kind == p.VAR_POSITIONAL for p in parameters)
    return is_open_ended or any(p.name == "model" for p in parameters[:1])
