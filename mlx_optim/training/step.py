"""A whole training step as one compiled function."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx.nn.utils import value_and_grad

from mlx_optim.core.updatable import Updatable
from mlx_optim.errors import CheckpointError
from mlx_optim.quirks.capture import Rollback
from mlx_optim.state.store import commit
from mlx_optim.tree.model import ModelIndex, index_model, require_training_weights
from mlx_optim.tree.paths import Tree

__all__ = ["compile_step"]

_KEPT_COMPILATIONS = 8


def compile_step(
    model: Tree, optimizer: Updatable, loss_fn: Callable[..., Any]
) -> Callable[..., Any]:
    """`step(*batch)`, which differentiates `loss_fn(model, *batch)`, updates, and returns the loss.

    The model, the optimizer and MLX's random state are captured. The step compiles again after
    `freeze`, `unfreeze`, `train` or `eval`. `loss_fn` may return `(loss, *extras)`, and may leave
    out its `model` parameter if it closes over a module.
    """
    compilations: dict[object, tuple[Callable[..., Any], object]] = {}

    def step(*batch: Any, **options: Any) -> Any:
        index = index_model(model)
        require_training_weights(index)
        if (key := _mode(index)) not in compilations:
            if len(compilations) == _KEPT_COMPILATIONS:
                del compilations[next(iter(compilations))]
            optimizer.init(model)  # a state that grew in the first call would be traced twice
            # Keep the modules alive, because the key holds their ids, which Python could reuse.
            compilations[key] = (_compiled(model, optimizer, loss_fn), index.modules)
        rollback = Rollback([model, optimizer.state])
        try:
            with ExitStack() as stack:
                for part in optimizer._walk():
                    stack.enter_context(part._compiled_call())
                result = compilations[key][0](
                    *batch[bool(batch) and batch[0] is model :], **options
                )
        except BaseException:
            rollback()
            compilations.pop(key, None)
            # Reload the state to repair its counters. A state that cannot be saved has none.
            with suppress(CheckpointError):
                commit(optimizer._prepare(optimizer._snapshot()))
            raise
        del rollback, index  # lets MLX reuse the old arrays' memory
        optimizer._launch()
        return result

    return step


def _mode(index: ModelIndex) -> object:
    """What a trace depends on that `mx.compile` does not see."""
    return (
        tuple(index.paths),
        frozenset(index.frozen),
        tuple([(id(module), module.training) for module in index.modules.values()]),
        tuple([(at, "mask" in tag, tag.get("optimizer_id")) for at, tag in index.tags.items()]),
    )


def _compiled(model: Tree, optimizer: Updatable, loss_fn: Callable[..., Any]) -> Callable[..., Any]:
    def traced(*batch: Any, **options: Any) -> Any:
        before = index_model(model)
        loss, gradients = _differentiate(before, model, loss_fn, batch, options)
        skipped = optimizer.metrics.get("skipped_steps")
        optimizer.update(model, gradients)
        if skipped is not None:
            _guard_statistics(before, optimizer.metrics["skipped_steps"] == skipped)
        return loss

    captured = [model, optimizer.state, mx.random.state]
    return mx.compile(traced, inputs=captured, outputs=captured)


def _guard_statistics(before: ModelIndex, applied: mx.array) -> None:
    """Undo skipped or non-finite changes to frozen arrays, such as BatchNorm's statistics."""
    for position in before.frozen:
        (container, key), old = before.places[position], before.arrays[position]
        if (new := container[key]) is not old and new.shape == old.shape:
            container[key] = mx.where(applied & mx.isfinite(new), new, old)


def _differentiate(
    index: ModelIndex,
    model: Tree,
    loss_fn: Callable[..., Any],
    batch: tuple[Any, ...],
    options: dict[str, Any],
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


def _accepts(function: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> bool:
    try:
        inspect.signature(function).bind(*args, **options)
    except (TypeError, ValueError):
        return False
    return True


def _takes_model(
    loss_fn: Callable[..., Any], batch: tuple[Any, ...], options: dict[str, Any]
) -> bool:
    if not _accepts(loss_fn, batch, options):
        return True
    parameters = list(inspect.signature(loss_fn).parameters.values())
    is_open_ended = any(p.kind == p.VAR_POSITIONAL for p in parameters)
    return is_open_ended or any(p.name == "model" for p in parameters[:1])
