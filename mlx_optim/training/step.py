"""A whole training step as one compiled function."""

import inspect
from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx.nn.utils import value_and_grad

from mlx_optim.core.updatable import Updatable
from mlx_optim.tree.model import ModelIndex, require_training_weights, survey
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
    compilations: dict[object, _Compilation] = {}

    def step(*batch: Any, **options: Any) -> Any:
        index = survey(model)
        require_training_weights(index)
        key = _mode(index)
        if key not in compilations:
            if len(compilations) == _KEPT_COMPILATIONS:
                del compilations[next(iter(compilations))]
            optimizer.init(model)  # a state that grew in the first call would be traced twice
            compilations[key] = _Compilation(model, optimizer, loss_fn, index)
        compilation = compilations[key]
        result = compilation.run(*batch[bool(batch) and batch[0] is model :], **options)
        if compilation.errors:
            raise compilations.pop(key).errors[0]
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


class _Compilation:
    def __init__(
        self, model: Tree, optimizer: Updatable, loss_fn: Callable[..., Any], index: ModelIndex
    ):
        self._modules = index.modules  # held, so that no other module can take one's id
        errors: list[BaseException] = []

        def traced(*batch: Any, **options: Any) -> Any:
            before = survey(model)
            try:
                loss, gradients = _differentiate(model, loss_fn, batch, options)
                skipped = optimizer.metrics.get("skipped_steps")
                optimizer.update(model, gradients)
                if skipped is not None:
                    _guard_statistics(before, optimizer.metrics["skipped_steps"] == skipped)
            except BaseException as error:
                # Raised through `mx.compile`, it would leave placeholders where the weights were.
                before.put_back()
                errors.append(error)
                return mx.array(0)
            return loss

        captured = [model, optimizer.state, mx.random.state]
        self.errors = errors
        self.run = mx.compile(traced, inputs=captured, outputs=captured)


def _guard_statistics(before: ModelIndex, applied: mx.array) -> None:
    """The forward pass has already put a bad batch into frozen arrays such as BatchNorm's."""
    for position in before.frozen:
        (container, key), old = before.places[position], before.arrays[position]
        if (new := container[key]) is not old and new.shape == old.shape:
            container[key] = mx.where(applied & mx.isfinite(new), new, old)


def _differentiate(
    model: Tree, loss_fn: Callable[..., Any], batch: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    if not isinstance(model, Module):
        return mx.value_and_grad(lambda weights: loss_fn(weights, *batch, **options))(model)
    arguments = (model, *batch) if _takes_model(loss_fn, batch, options) else batch
    return value_and_grad(model, lambda: loss_fn(*arguments, **options))()


def _takes_model(
    loss_fn: Callable[..., Any], batch: tuple[Any, ...], options: dict[str, Any]
) -> bool:
    try:
        signature = inspect.signature(loss_fn)
        signature.bind(*batch, **options)
    except (TypeError, ValueError):
        return True
    parameters = list(signature.parameters.values())
    is_open_ended = any(p.kind == p.VAR_POSITIONAL for p in parameters)
    return is_open_ended or any(p.name == "model" for p in parameters[:1])
