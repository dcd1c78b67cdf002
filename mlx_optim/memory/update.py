"""The optimizer's part of a step, which also decides when each gradient is computed and freed."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module

from mlx_optim.core.updatable import Updatable
from mlx_optim.errors import BuildError
from mlx_optim.memory.fusion import fuse
from mlx_optim.memory.graph import Array, Node, copied
from mlx_optim.memory.kernels import recording_calls
from mlx_optim.memory.tracing import exported, undoing_changes_to, with_arrays, writable
from mlx_optim.quirks.tracing import is_compiling_on, placeholders
from mlx_optim.storage.snapshot import CLOCK
from mlx_optim.training import Accumulate
from mlx_optim.training.driver import Driver
from mlx_optim.tree.arrays import arrays_in, bytes_of
from mlx_optim.tree.model import index_model
from mlx_optim.tree.paths import Tree


@dataclass(frozen=True)
class Update:
    gradients: list[Array]
    old: list[Array]
    """The trained weights and the state."""
    new: list[Array]

    def of(self, gradients: list[Array]) -> "Update":
        """A copy of this update that reads these gradients."""
        return Update(gradients, self.old, copied(self.new, dict(zip(self.gradients, gradients))))


class UpdateGraph:
    """The shapes that `optimizer.update(model, gradients)` computes. Nothing is changed.

    The optimizer may be one of MLX's, whose update is taken to be compiled.

    Args:
        with_averages: Whether the run computes the optimizer's averaged weights too.
    """

    def __init__(self, model: Tree, optimizer: Any, *, with_averages: bool = False) -> None:
        index = index_model(model)
        self._frozen_bytes = bytes_of(index.arrays[at] for at in index.frozen)
        self._trained_bytes = bytes_of(index.arrays) - self._frozen_bytes
        self._caveats: list[str] = []
        self._averages: list[Array] = []
        optimizer, rounds = _fresh_copy(optimizer)
        is_ours = isinstance(optimizer, Updatable)
        if is_ours:
            self._state_bytes = optimizer.memory(model)
        with undoing_changes_to(model):
            try:
                self._update = _last_update(model, optimizer, rounds)
            except (BuildError, OverflowError):
                raise
            except Exception as error:  # it needs real values, as L-BFGS does
                gradients = [Array(x.shape, x.itemsize) for x in arrays_in(_trained(model))]
                outputs = Node("Kernel", list(gradients), [Array((), 0)]).outputs
                self._update = Update(gradients, [], outputs)
                self._caveats.append(f"The update's temporary arrays cannot be predicted: {error}")
            if not is_ours:
                self._state_bytes = bytes_of(arrays_in(optimizer.state))
            if with_averages:
                _cut_history(model, optimizer)
                averaged = exported(arrays_in(optimizer.averaged_parameters(model)))
                self._averages = [array for array in averaged if array.node]


def _fresh_copy(optimizer: Any) -> tuple[Any, int]:
    """Return an optimizer with no state, and the number of calls in which it updates once."""
    if isinstance(optimizer, Driver):
        twin = optimizer.optimizer.clone()
        optimizer._add_options(twin)
    elif isinstance(optimizer, Updatable):
        twin = optimizer.clone()
    elif hasattr(type(optimizer), "init") and hasattr(type(optimizer), "update"):
        return copy.deepcopy(optimizer), 1
    else:
        raise BuildError(f"Expected an optimizer, but got {optimizer!r}.")
    twin.state = {}
    accumulators = [part for part in twin._walk() if isinstance(part, Accumulate)]
    for part in accumulators:  # the last micro-batch peaks the same for any number of them
        vars(part)["steps"] = min(part.steps, 2)
    return twin, math.prod(part.steps for part in accumulators)


def _last_update(model: Tree, optimizer: Any, rounds: int) -> Update:
    """Trace the second update, since the first one only creates the state."""
    with recording_calls() as calls:
        for _ in range(2 * rounds):
            calls.clear()
            _cut_history(model, optimizer)
            trained = _trained(model)
            given, before = placeholders(arrays_in(trained)), _replaced(model, optimizer)
            optimizer.update(model, with_arrays(trained, given))
        gradients, old, new, calls = exported([given, before, _replaced(model, optimizer), calls])
    for array in old:
        array.node = None
    for call in calls:
        call.restore()
    if is_compiling_on() and not isinstance(optimizer, Updatable):
        fuse(new)
    return Update(gradients, list(dict.fromkeys(old)), new)


def _cut_history(model: Tree, optimizer: Any) -> None:
    """Replace the weights and slots with placeholders, so that no earlier update is exported."""
    index = index_model([model, optimizer.state])
    tensors = [at for at in writable(index) if index.arrays[at].ndim]
    index.write(tensors, placeholders([index.arrays[at] for at in tensors]))
    for container, key in index.places:
        if key == CLOCK and container[key].ndim == 2:  # make periodic work due: see `read_clock`
            period = container[key].shape[0]
            container[key] = mx.zeros((period, period + 1), mx.uint8)


def _trained(model: Tree) -> Tree:
    return model.trainable_parameters() if isinstance(model, Module) else model  # type: ignore[no-untyped-call]


def _replaced(model: Tree, optimizer: Any) -> list[mx.array]:
    return [copy.copy(x) for x in arrays_in([_trained(model), optimizer.state])]
