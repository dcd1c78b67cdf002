"""Evaluating an average of the weights, while the model goes on holding the training weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx

from mlx_optim.core.optimizer import Optimizer
from mlx_optim.core.updatable import Updatable
from mlx_optim.errors import GradientError
from mlx_optim.kernels.rule import Slots
from mlx_optim.options.values import Values
from mlx_optim.quirks.tracing import is_placeholder
from mlx_optim.tree.model import ModelIndex, require_training_weights, survey, swapped
from mlx_optim.tree.paths import Tree, nest


class Averaging(Updatable):
    """A weight of which no optimizer here keeps an average is its own."""

    def averaged_parameters(self, model: Tree) -> Tree:
        """The model's parameters with the averages in place. Nothing is changed."""
        index = survey(model)
        arrays = dict(enumerate(index.arrays)) | self._rounded_averages(index)
        return nest((path, arrays[position]) for path, position in index.routes().items())

    @contextmanager
    def averaged(self, model: Tree) -> Iterator[None]:
        """`with optimizer.averaged(model):` evaluates or saves the averages.

        The model cannot be updated meanwhile, and gets its exact training weights back after.
        """
        index, step = survey(model), self.step
        with swapped(index, self._rounded_averages(index)):
            yield
        # A step that was compiled earlier runs no Python, so it is noticed only now.
        if not is_placeholder(step) and self.step != step:
            raise GradientError(
                "A compiled step ran on the averaged weights, and its result is lost."
            )

    def _rounded_averages(self, index: ModelIndex) -> dict[int, mx.array]:
        require_training_weights(index)
        return {
            at: mx.where(mx.isinf(held := index.arrays[at]), held, exact.astype(held.dtype))
            for at, exact in self._averages(index).items()
        }


class AveragingOptimizer(Optimizer, Averaging):
    """An optimizer whose result is an average that follows from its slots."""

    @classmethod
    def average(cls, p: mx.array, s: Slots, o: Values) -> mx.array:
        """Here `s` also holds `count` and the running scalars."""
        raise NotImplementedError

    def _averages(self, model: ModelIndex) -> dict[int, mx.array]:
        # The slots go on under a mask, though the weight does not.
        return {
            at: mx.where(model.tags[at]["mask"], p, self.average(p, s, o))
            if "mask" in model.tags.get(at, {})
            else self.average(p, s, o)
            for at, p, s, o in self._engine.inspect(model)
        }
