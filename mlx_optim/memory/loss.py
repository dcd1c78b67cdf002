"""The graph of a loss, and of its gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx

from mlx_optim.memory.fusion import fuse
from mlx_optim.memory.graph import nodes_behind
from mlx_optim.memory.tracing import trace, undoing_changes_to, with_arrays, writable
from mlx_optim.quirks.tracing import is_compiling_on
from mlx_optim.training.other_models import FoundOtherModel, OtherModels
from mlx_optim.training.step import _differentiate
from mlx_optim.tree.arrays import arrays_in
from mlx_optim.tree.model import index_model
from mlx_optim.tree.paths import Tree


class LossGraph:
    """The shapes that `loss_fn(model, *batch)` computes. Nothing is evaluated or changed.

    Args:
        moment: When the run computes this loss, such as "in validating on 4 images".
        is_training: Whether the gradients are computed too, in one compiled function.
        classes: The plan lists arrays whose last axis has this length as logits.
    """

    def __init__(
        self,
        model: Tree,
        loss_fn: Callable[..., Any],
        *batch: Any,
        moment: str = "in training",
        is_training: bool = True,
        classes: int | None = None,
    ) -> None:
        self.moment, self.is_training, self.classes = moment, is_training, classes
        others = OtherModels(model, loss_fn)
        try:
            self._trace(model, others, loss_fn, batch)
        except FoundOtherModel:
            self._trace(model, others, loss_fn, batch)

    def _trace(
        self, model: Tree, others: OtherModels, loss_fn: Callable[..., Any], batch: tuple[Any, ...]
    ) -> None:
        models, groups = [model, others.current()], []
        index = index_model(models)
        places = writable(index)

        def step(*tracers: mx.array) -> list[mx.array]:
            index.write(places, tracers)
            before, given = index_model(models), with_arrays(batch, tracers[len(places) :])
            weights = index_model(model).arrays
            if self.is_training:
                run = partial(_differentiate, before, model, loss_fn, given, {})
                loss, gradients = others.watch(run, models)
            else:
                loss, gradients = others.watch(partial(loss_fn, model, *given), models), []
            now = index_model(models).arrays
            statistics = [now[at] for at in before.frozen if now[at] is not before.arrays[at]]
            groups.extend([weights, arrays_in([loss, statistics]), arrays_in(gradients)])
            return arrays_in(groups)

        inputs = [*(index.arrays[at] for at in places), *arrays_in(batch)]
        with undoing_changes_to(models):
            traced = trace(step, inputs, self.is_training)
        weights, self._results, self._gradients = with_arrays(groups, traced)
        outputs = [*self._results, *self._gradients]
        if self.is_training and is_compiling_on():
            fuse(outputs)
        existing = {x for node in nodes_behind(outputs) for x in node.inputs if x.node is None}
        self._input_bytes = sum(x.nbytes for x in existing.difference(weights))
        """The batch, and any other arrays that the loss reads, such as a second model."""
