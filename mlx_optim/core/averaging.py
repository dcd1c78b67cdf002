"""Evaluation with averaged weights. Otherwise the model holds the training weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx

from mlx_optim.core.optimizer import Optimizer
from mlx_optim.core.updatable import Updatable
from mlx_optim.engine.update import merge_options, options_at
from mlx_optim.errors import GradientError
from mlx_optim.kernels.rule import Slots
from mlx_optim.options.values import Values
from mlx_optim.precision.residual import RESIDUAL, exact_weight
from mlx_optim.precision.slots import decode, slot_of
from mlx_optim.quirks.tracing import is_placeholder
from mlx_optim.state.counters import signed
from mlx_optim.storage.snapshot import COUNT
from mlx_optim.tree import model as models
from mlx_optim.tree.model import ModelIndex, index_model, spellings, swapped
from mlx_optim.tree.paths import Tree, nest
from mlx_optim.tree.shards import with_whole_arrays


class Averaging(Updatable):
    """Gives access to averaged weights. A weight that has no average is used as it is."""

    def averaged_parameters(self, model: Tree) -> Tree:
        """The model's parameters with the averages in place. Nothing is changed."""
        index = index_model(model)
        arrays = dict(enumerate(index.arrays)) | self._rounded_averages(index)
        return nest((path, arrays[position]) for path, position in index.routes().items())

    @contextmanager
    def averaged(self, model: Tree) -> Iterator[None]:
        """`with optimizer.averaged(model):` evaluates or saves the averages.

        The model cannot be updated meanwhile, and gets its exact training weights back after.
        """
        index, step = index_model(model), self.step
        with swapped(index, self._rounded_averages(index)):
            yield
        # A step that is already compiled runs no Python, so only the step count reveals it.
        if not is_placeholder(step) and self.step != step:
            raise GradientError("A compiled step ran on the averaged weights, and is lost.")

    def _rounded_averages(self, index: ModelIndex) -> dict[int, mx.array]:
        models.require_training_weights(index)
        return rounded(self._averages(index), index)


def rounded(averages: dict[int, mx.array], model: ModelIndex) -> dict[int, mx.array]:
    """The averages in their weights' dtypes. An infinite weight, as in a mask, stays."""
    return {
        at: mx.where(mx.isinf(held := model.arrays[at]), held, exact.astype(held.dtype))
        for at, exact in averages.items()
    }


class AveragingOptimizer(Optimizer, Averaging):
    """An optimizer whose result is an average of the weights, computed from its slots."""

    @classmethod
    def average(cls, p: mx.array, s: Slots, o: Values) -> mx.array:
        """Return the average for `p`. Here `s` also holds `count` and the running scalars."""
        raise NotImplementedError

    def _averages(self, model: ModelIndex) -> dict[int, mx.array]:
        store, settings, averages = self._store, self._settings, {}
        store.require()
        options = options_at(step := signed(store.tree["step"]), settings, store)
        whole = with_whole_arrays(model).arrays
        for at, (path, parameter) in enumerate(zip(model.paths, model.arrays)):
            if (stored := store.entry(path, model)) is None:
                continue
            variant = settings.variant(ids := settings.match(spellings(path, model), whole[at]))
            o = Values(variant, merge_options(options, ids, variant))
            shapes = {name: slot.shape for name, slot in self.slots(parameter.shape, o).items()}
            shapes |= dict.fromkeys(self.RUNNING, ())
            held = set(map(slot_of, stored))
            slots = {name: decode(stored, name, x) for name, x in shapes.items() if name in held}
            weight = exact_weight(parameter, stored.get(RESIDUAL))
            averages[at] = self.average(weight, slots | {COUNT: stored.get(COUNT, step)}, o)
            if "mask" in model.tags.get(at, {}):  # a mask freezes the weight, not its slots
                averages[at] = mx.where(model.tags[at]["mask"], weight, averages[at])
        return averages
