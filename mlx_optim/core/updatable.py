"""What every optimizer offers, whether it runs a rule or holds other optimizers."""

import copy
import os
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, Self, cast

import mlx.core as mx

from mlx_optim.core.part import Part
from mlx_optim.engine.pairing import Pairer, is_trainable, locate, pair
from mlx_optim.engine.request import Proposal, Request
from mlx_optim.errors import CheckpointError, GradientError
from mlx_optim.options.scalars import Scalar
from mlx_optim.quirks.tracing import is_traced, is_transforming
from mlx_optim.state.commit import commit
from mlx_optim.state.view import StateDict
from mlx_optim.storage import files
from mlx_optim.storage.snapshot import CLOCK
from mlx_optim.tree.model import ModelIndex, survey
from mlx_optim.tree.paths import Tree, dotted, flatten, nest, replace_leaves, undotted

__all__ = ["Updatable"]


class Updatable(Part):
    """An update is first proposed and then committed, so one that fails has changed nothing."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.KIND = cls.__dict__.get("KIND", cls.__name__)

    # Training

    def update(self, model: Tree, gradients: Tree, *, when: mx.array | None = None) -> None:
        """Lazily update a module, dict or list in place.

        `gradients` are nested like the model or flat with dotted keys, and may be a subset. If the
        boolean array `when` is false, the step is left out on the device.
        """
        self._update(model, gradients, when)

    def _update(self, model: Tree, gradients: Tree, when: mx.array | None, **more: Any) -> None:
        request, write = self._pairer(model, gradients)
        request = replace(request, **more) if more else request
        if when is not None:
            when = mx.array(when).astype(mx.bool_).reshape(())
            request.when = self._on_all_ranks(when, request.parameters)
        proposal = self._finish(request)
        commit([*proposal.commits, lambda: write(proposal.parameters)])

    def apply_gradients(self, gradients: Tree, parameters: Tree) -> Tree:
        """The new parameters, in a tree like `gradients`. `parameters` is not changed."""
        index, leaves = survey(parameters), flatten(gradients)
        located = locate(index, leaves)
        request, positions = pair(index, leaves, located)
        proposal = self._finish(request)
        new = dict(enumerate(index.arrays)) | dict(zip(positions, proposal.parameters))
        commit(proposal.commits)
        return replace_leaves(gradients, (None if at is None else new[at] for at in located))

    def update_single(self, key: str, gradient: mx.array, parameter: mx.array) -> mx.array:
        """The new value of the parameter at the dotted path `key`.

        Schedules are read at that parameter's own update count, and `transforms` are not applied.
        """
        path = undotted(str(key))
        if not isinstance(parameter, mx.array):
            raise GradientError(f"The parameter {key!r} is {parameter!r}, not an mx.array.")
        if gradient is None or not is_trainable(path, gradient, parameter):
            return parameter
        proposal = self._finish(
            Request(
                [path],
                [gradient],
                [parameter],
                [None],
                ModelIndex([path], [parameter]),
                is_single=True,
            )
        )
        commit(proposal.commits)
        return proposal.parameters[0]

    def minimize(self, model: Tree, closure: Callable[[], tuple[Any, Tree]]) -> Any:
        """Update with the gradients from `closure() -> (loss, gradients)`, and return the loss."""
        loss, gradients = closure()
        self.update(model, gradients)
        return loss

    def init(self, parameters: Tree) -> None:
        """Create the state for these parameters now, rather than in their first update."""
        self._init_lazily(parameters)
        if not is_transforming():
            mx.eval(self.state)  # so that any thread can go on from here

    def memory(self, parameters: Tree) -> int:
        """The bytes that `state` will take for these parameters. Nothing is allocated."""
        twin = self.clone()
        twin.state = {}
        twin._init_lazily(parameters)
        # A clock's few bytes vary from step to step.
        return sum(array.nbytes for path, array in twin._sorted_state() if path[-1] != CLOCK)

    def _init_lazily(self, parameters: Tree) -> None:
        index = survey(parameters)
        leaves = list(zip(index.paths, index.arrays))
        request, _ = pair(index, leaves, range(len(leaves)))
        commit(self._initialize(replace(request, is_init=True)))

    @cached_property
    def _pairer(self) -> Pairer:
        return Pairer()

    def _finish(self, request: Request) -> Proposal:
        proposal = self._propose(request)
        if not self._is_sharded() and self._store.may_be_mapped():
            return proposal
        if proposal.parameters and proposal.also_evaluate:
            # Many loops evaluate only the parameters, and would pile up a graph behind the rest.
            first = proposal.parameters[0]
            if proposal.ends_on_cpu:  # Metal gives up on a command buffer that waits for seconds
                first = mx.transpose(first, list(range(first.ndim)), stream=mx.cpu)
            proposal.parameters[0] = mx.depends(first, proposal.also_evaluate)
        return proposal

    # State

    @property
    def state(self) -> StateDict:
        """Every array that changes between steps. Capture it in `mx.compile`.

        Assigning a saved state restores it in place, `{}` starts again, and `[]` frees the memory
        until a state is assigned back. As in mlx-rs, it has dotted keys, `flatten`,
        `save_safetensors` and `load_safetensors`.
        """
        if isinstance(tree := self._tree(), StateDict):  # but for a draft, in the midst of a step
            tree.holder = weakref.ref(self)
        return cast(StateDict, tree)

    @state.setter
    def state(self, state: Tree) -> None:
        if isinstance(state, list) and not state:
            self._release()
        elif any(is_traced(array) for _, array in _arrays(state)[:1]):
            _overwrite(self._tree(), state)
        else:
            commit(self._prepare(self._read(_unflattened(state))))

    def updatable_states(self) -> list[mx.array]:
        """Every array of `state`, ordered by path."""
        return [array for _, array in self._sorted_state()]

    def updatable_states_len(self) -> int:
        """How many arrays `updatable_states` returns."""
        return len(_arrays(self.state))

    def set_updatable_states(self, arrays: Iterable[mx.array]) -> None:
        """Replace the arrays that `updatable_states` returns."""
        current, given = self._sorted_state(), list(arrays)
        if len(given) != len(current):
            raise CheckpointError(f"The state has {len(current)} arrays, not {len(given)}.")
        for (path, old), new in zip(current, given):
            if not isinstance(new, mx.array) or (new.shape != old.shape and path[-1] != CLOCK):
                raise CheckpointError(f"{dotted(path)!r} must be an array of shape {old.shape}.")
        replaced = {path: new for (path, _), new in zip(current, given)}
        leaves = flatten(self.state)
        self.state = replace_leaves(self.state, (replaced.get(*leaf) for leaf in leaves))

    def _sorted_state(self) -> list[Any]:
        return sorted(_arrays(self.state), key=lambda leaf: tuple(map(str, leaf[0])))

    def clone(self) -> Self:
        """An independent copy, with the same options and state."""
        return copy.deepcopy(self)

    def __copy__(self) -> Self:
        return self.clone()

    def save(
        self,
        path: str | os.PathLike[str],
        format: Literal["mlx_optim", "mlx", "mlx-rs"] = "mlx_optim",
        *,
        background: bool = False,
    ) -> Future[None] | None:
        """Write the options and state to one safetensors file, atomically.

        With `background`, the state of this moment is written on another thread.
        """
        snapshot = self._snapshot()
        with self._saving(snapshot) as writes:
            return files.save_optimizer(path, snapshot, format, background) if writes else None

    def load(self, path: str | os.PathLike[str]) -> None:
        """Continue from a file that `save`, mlx-rs or MLX's own recipe wrote."""
        with self._loading():
            snapshot = files.load_optimizer(path, self._snapshot_header(), self._read)
        commit(self._prepare(snapshot.as_file().meant_for(self._snapshot_header())))

    @property
    def step(self) -> mx.array:
        """The number of updates made, skipped ones left out."""
        return self._store.scalars_to_read()["step"]

    @property
    @abstractmethod
    def learning_rate(self) -> mx.array:
        """The rate of the latest update. Assigning a number or a schedule replaces `lr`."""

    @learning_rate.setter
    @abstractmethod
    def learning_rate(self, value: Scalar | mx.array) -> None: ...

    @property
    def metrics(self) -> dict[str, mx.array]:
        """`grad_norm` (before any transform) and `skipped_steps`, if they are computed."""
        return self._store.metrics()


def _arrays(state: Tree) -> list[Any]:
    """Its arrays with their paths. Code that was written for MLX keeps Python values there too."""
    return [(path, leaf) for path, leaf in flatten(state) if isinstance(leaf, mx.array)]


def _unflattened(state: Tree) -> Tree:
    """`dict(tree_flatten(state))` would otherwise pass for a state with no slots."""
    is_flat = isinstance(state, dict) and all(isinstance(x, mx.array) for x in state.values())
    if is_flat and any("." in str(key) for key in state):
        return nest((undotted(str(key)), array) for key, array in state.items())
    return state


def _overwrite(target: Any, source: Any) -> None:
    """Thread a compiled function's arguments into the state. Their values cannot be read yet."""
    for key, value in dict.items(source) if isinstance(source, dict) else enumerate(source):
        if not isinstance(value, dict | list):
            target[key] = value
        elif value:
            _overwrite(target[key], value)
