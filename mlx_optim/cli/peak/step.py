"""The peak of a training step of any model, with any optimizer, ours or MLX's."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
from mlx.nn.utils import value_and_grad
from mlx.utils import tree_flatten, tree_unflatten

from mlx_optim.cli.peak.fusion import fuse
from mlx_optim.cli.peak.graph import Array
from mlx_optim.cli.peak.order import evaluation_order
from mlx_optim.cli.peak.queues import Queue
from mlx_optim.cli.peak.replay import Buffer, most_at_once, replay
from mlx_optim.cli.peak.tracing import trace
from mlx_optim.cli.peak.update import Update
from mlx_optim.cli.tensors import arrays_in, bytes_of
from mlx_optim.quirks.tracing import is_compiling_on


def traced(
    model: Any, loss: Callable[..., Any], batch: Sequence[mx.array], is_training: bool
) -> list[Array]:
    """The results of `loss(model, *batch)`, and in training the gradients, as if compiled.

    The model is left holding placeholders instead of its weights.
    """
    weights: dict[str, mx.array] = dict(tree_flatten(model.parameters()))

    def step(*tracers: mx.array) -> list[mx.array]:
        given = tracers[: len(batch)]
        model.update(tree_unflatten(list(zip(weights, tracers[len(batch) :]))))
        if not is_training:
            return arrays_in(loss(model, *given))
        return arrays_in(value_and_grad(model, lambda: loss(model, *given))())

    outputs = trace(step, [*batch, *weights.values()], is_differentiated=is_training)
    if is_training and is_compiling_on():
        fuse(outputs)
    return outputs


class Step:
    """A compiled loss and its gradients, and then `optimizer.update`. Nothing is allocated."""

    def __init__(
        self, model: Any, optimizer: Any, loss: Callable[..., mx.array], batch: Sequence[mx.array]
    ) -> None:
        """Pass a fresh optimizer: tracing leaves it unusable."""
        result, *gradients = traced(copy.deepcopy(model), loss, batch, is_training=True)
        self._old, new = Update(optimizer, copy.deepcopy(model), calls=2).applied(gradients)
        self._outputs = [*new, result]
        self._order = evaluation_order(self._outputs)
        self._at_rest = bytes_of(arrays_in([model.parameters(), optimizer.state]))

    def peak(self, queue: Queue[Buffer]) -> int:
        held = most_at_once(replay(self._order, self._outputs, self._old, queue))
        return self._at_rest + held - sum(x.nbytes for x in self._old)
