"""What every optimizer offers, whether it runs a rule or wraps other optimizers."""

import copy
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, ClassVar, Literal, Self, cast

import mlx.core as mx
from mlx.nn.layers.base import Module

from mlx_optim.core import diagnosis
from mlx_optim.engine.copies import CopyWatcher
from mlx_optim.engine.pairing import Pairer, is_trainable, locate, pair
from mlx_optim.engine.request import Proposal, Request
from mlx_optim.errors import CheckpointError, GradientError
from mlx_optim.options.checks import Guard
from mlx_optim.options.scalars import Scalar
from mlx_optim.quirks.tracing import is_traced, is_transforming
from mlx_optim.state.layout import StateDict
from mlx_optim.state.store import Commit, Store, commit
from mlx_optim.storage import files
from mlx_optim.storage.shards import Gatherer, ShardCutter
from mlx_optim.storage.snapshot import CLOCK, COUNT, Snapshot
from mlx_optim.tree.model import ModelIndex, index_model
from mlx_optim.tree.paths import Path, Tree, dotted, flatten, nest, replace_leaves, undotted
from mlx_optim.tree.shards import Shardings

Closure = Callable[[], tuple[Any, Tree]]


class Updatable(ABC):
    """The base class of optimizers and wrappers.

    An update is first proposed and then committed, so a failed update changes nothing.
    """

    KIND: ClassVar[str]
    """The name under which state is saved. It is the class's name unless the class sets it."""

    _store: Store
    """This object's own state, which the default methods below use."""

    _shardings: Shardings = {}  # noqa: RUF012 (it is replaced, never changed)
    """The sharding of each tensor that is divided between ranks."""

    _is_guard_assigned = False
    """The user has assigned `skip_nonfinite`, so a driver such as `Updater` must not reset it."""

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
        request = self._with_shardings(replace(request, **more) if more else request)
        if when is not None:
            when = mx.array(when).astype(mx.bool_).reshape(())
            request.when = self._on_all_ranks(when, request.parameters)
        proposal = self._finish(request)
        if not isinstance(model, Module):
            self._watch_for_copy(request, proposal)
        commit([*proposal.commits, partial(write, proposal.parameters)])
        if launch := proposal.launch:
            del request, proposal  # free the old weights before the exchange starts
            launch()

    def apply_gradients(self, gradients: Tree, parameters: Tree) -> Tree:
        """The new parameters, in a tree like `gradients`. `parameters` is not changed."""
        index, leaves = index_model(parameters), flatten(gradients)
        located = locate(index, leaves)
        request, positions = pair(index, leaves, located)
        proposal = self._finish(self._with_shardings(request))
        new = dict(enumerate(index.arrays)) | dict(zip(positions, proposal.parameters))
        commit([*proposal.commits, *filter(None, [proposal.launch])])
        return replace_leaves(gradients, (None if at is None else new[at] for at in located))

    def update_single(self, key: str, gradient: mx.array, parameter: mx.array) -> mx.array:
        """The new value of the parameter at the dotted path `key`.

        Schedules are read at that parameter's own update count. If a subclass overrides this
        method, `update` calls it for each parameter, after the transforms and the guard.
        """
        path = undotted(str(key))
        if not isinstance(parameter, mx.array):
            raise GradientError(f"The parameter {key!r} is {parameter!r}, not an mx.array.")
        if gradient is None or not is_trainable(path, gradient, parameter):
            return parameter
        index, form = ModelIndex([path], [parameter]), (path, parameter.shape, parameter.dtype)
        request = Request([path], [gradient], [parameter], [None], lambda: index, form, True)
        proposal = self._finish(self._with_shardings(request))
        commit(proposal.commits)
        return proposal.parameters[0]

    def minimize(self, model: Tree, closure: Closure) -> Any:
        """Update with the gradients from `closure() -> (loss, gradients)`, and return the loss."""
        loss, gradients = closure()
        self.update(model, gradients)
        return loss

    def diagnose(self, model: Tree, gradients: Tree) -> dict[str, diagnosis.Diagnosis]:
        """By name: each parameter's `weight_rms`, `gradient_rms`, `update_rms` and `nonfinite`.

        The update is the one that these gradients would give as a whole batch. Nothing changes.
        """
        return diagnosis.diagnose(self, model, gradients)

    def averaged(self, model: Tree) -> AbstractContextManager[None]:
        """A context in which the model holds its averaged weights. Here there are none."""
        return nullcontext()

    def init(self, parameters: Tree) -> None:
        """Create the state for these parameters now, rather than in their first update."""
        self._init_lazily(parameters)
        if not is_transforming():
            mx.eval(self.state)  # so that any thread can use the state

    def memory(self, parameters: Tree) -> int:
        """The bytes that `state` will take for these parameters. Nothing is allocated."""
        twin = self.clone()
        twin.state = {}
        twin._init_lazily(parameters)
        # A clock's few bytes vary from step to step.
        return sum(array.nbytes for path, array in twin._sorted_state() if path[-1] != CLOCK)

    def _init_lazily(self, parameters: Tree) -> None:
        index = index_model(parameters)
        leaves = list(zip(index.paths, index.arrays))
        request, _ = pair(index, leaves, range(len(leaves)))
        commit(self._initialize(self._with_shardings(replace(request, is_init=True))))

    @cached_property
    def _pairer(self) -> Pairer:
        return Pairer()

    @cached_property
    def _watch_for_copy(self) -> CopyWatcher:
        return CopyWatcher()

    def _finish(self, request: Request) -> Proposal:
        proposal = self._propose(request)
        if is_transforming() and not self._is_sharded() and self._store.may_be_mapped():
            return proposal
        if proposal.parameters and proposal.also_evaluate:
            # Many loops evaluate only the parameters, so the state's lazy graph would keep growing.
            first = proposal.parameters[0]
            if proposal.ends_on_cpu:  # Metal times out a command buffer that waits for seconds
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
        tree = cast(StateDict, self._tree())
        tree.outermost = weakref.ref(self)
        return tree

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
        saving = self._saving(snapshot)
        if self._shardings:
            gatherer = Gatherer(self._shardings)
            snapshot, saving = gatherer.snapshot(snapshot), gatherer.saving(path)
        with saving as writes:
            return files.save_optimizer(path, snapshot, format, background) if writes else None

    def load(self, path: str | os.PathLike[str], *, step: int | None = None) -> None:
        """Continue from a file that `save`, mlx-rs or MLX's own recipe wrote.

        mlx-rs saves no step, so a schedule or bias correction needs `step`, the updates made.
        """
        header = self._snapshot_header()
        with self._loading():
            snapshot = files.load_optimizer(path, header, self._read, self._shardings, step)
        commit(self._prepare(snapshot.as_file().adapted_to(header)))

    @property
    def step(self) -> mx.array:
        """The number of updates made, skipped ones left out."""
        return self._store.scalars_to_read()["step"]

    @property
    @abstractmethod
    def learning_rate(self) -> mx.array:
        """The latest update's learning rate. Assigning a number or a schedule replaces `lr`."""

    @learning_rate.setter
    @abstractmethod
    def learning_rate(self, value: Scalar | mx.array) -> None: ...

    @property
    def metrics(self) -> dict[str, mx.array]:
        """`grad_norm` (before transforms), `skipped_steps` and `skipped_tensors`, where tracked."""
        return self._store.metrics()

    # The interface for wrappers and drivers (such as `Updater`), which lets them nest freely.
    # Commits that these methods return have not run yet.

    def _parts(self) -> Mapping[Path, "Updatable"]:
        """The optimizers directly inside this one, by their path in `state`."""
        return {}

    def _walk(self) -> list["Updatable"]:
        """This optimizer and all those nested in it, outermost first."""
        return [self, *(inner for part in self._parts().values() for inner in part._walk())]

    @abstractmethod
    def _propose(self, request: Request) -> Proposal: ...

    @abstractmethod
    def _initialize(self, request: Request) -> list[Commit]:
        """Make the state for the request's parameters."""

    def _guard(self) -> Guard:
        """The strictest `skip_nonfinite` inside."""
        guards = [part._guard() for part in self._parts().values()]
        return True in guards or next(filter(None, guards), False)

    def _update_counts(self) -> dict[str, int]:
        """The count of each parameter that has its own, by name. This waits for the device."""
        leaves = (part._store.entries for part in self._walk() if not part._parts())
        return {dotted(p): int(s[COUNT]) for each in leaves for p, s in each.items() if COUNT in s}

    def _averages(self, model: ModelIndex) -> dict[int, mx.array]:
        """The averaged weights in float32, by their position in the model."""
        return {at: x for part in self._parts().values() for at, x in part._averages(model).items()}

    def _accumulates(self) -> bool:
        """Whether it gathers micro-batches, and so takes `Request.weight` and `Request.flush`."""
        return False

    def _compiled_call(self) -> AbstractContextManager[None]:
        """A context around each `compile_step` call, which may run no other optimizer code."""
        return nullcontext()

    def _tree(self) -> dict[str, Any]:
        return self._store.tree

    def _read(self, state: Tree) -> Snapshot:
        return self._store.read(state)

    def _snapshot_header(self) -> Snapshot:
        """The kind and the options alone, which a released optimizer still has."""
        return Snapshot(self.KIND)

    def _snapshot(self) -> Snapshot:
        parts, own = [part._snapshot() for part in self._parts().values()], self._store.snapshot()
        return replace(own, options=own.options | self._snapshot_header().options, parts=parts)

    @abstractmethod
    def _prepare(self, snapshot: Snapshot) -> list[Commit]:
        """Check a snapshot, and return the commits that restore it."""

    def _release(self) -> None:
        self._store.release()

    # Several processes

    def _with_shardings(self, request: Request) -> Request:
        """Remember which tensors are shards, since a dict of them does not show it."""
        if not request.shardings:
            known = self._shardings
            pairs = zip(request.paths, request.parameters) if known else ()
            if any(path in known and known[path].shape == x.shape for path, x in pairs):
                return replace(request, shardings=known, key=(request.key, "shards"))
        elif request.shardings != self._shardings:
            cutter, snapshot = ShardCutter(request.shardings), self._snapshot()
            if cutter.is_needed_for(snapshot):  # it was loaded without a model
                if is_transforming():
                    raise GradientError("Call optimizer.init(model) between a load and this step.")
                commit(self._prepare(cutter.snapshot(snapshot)))
            self._set_shardings(request.shardings)
        return request

    def _set_shardings(self, shardings: Shardings) -> None:
        for part in self._walk():
            part._shardings = shardings

    def _is_shardable(self) -> bool:
        """Whether this optimizer supports `Request.share`."""
        return False

    def _is_sharded(self) -> bool:
        return any(part._is_sharded() for part in self._parts().values())

    def _on_all_ranks(self, flag: mx.array, after: Sequence[mx.array] = ()) -> mx.array:
        """Whether `flag` is true in every process.

        In a trace that does not capture the state, the exchange waits for the arrays in `after`.
        """
        if self._shardings:
            return next(iter(self._shardings.values())).of_all_ranks(flag).all()
        for part in self._parts().values():
            flag = part._on_all_ranks(flag, after)
        return flag

    def _launch(self) -> None:
        """Begin the exchanges of a compiled step, which other processes are waiting for."""
        for part in self._parts().values():
            part._launch()

    def _mean_over_ranks(self, arrays: list[mx.array], weight: mx.array) -> list[mx.array]:
        """The weighted mean of these arrays over all processes."""
        for part in self._parts().values():
            arrays = part._mean_over_ranks(arrays, weight)
        return arrays

    @contextmanager
    def _saving(self, snapshot: Snapshot) -> Iterator[bool]:
        """A context around a save, which adds other processes' state to the snapshot.

        It yields whether this process writes the file.
        """
        with ExitStack() as stack:
            parts = zip(self._parts().values(), snapshot.parts)
            yield all([stack.enter_context(part._saving(own)) for part, own in parts])  # noqa: C419

    @contextmanager
    def _loading(self) -> Iterator[None]:
        """A context around the reading of a file."""
        with ExitStack() as stack:
            for part in self._parts().values():
                stack.enter_context(part._loading())
            yield


def _arrays(state: Tree) -> list[Any]:
    """The state's arrays with their paths. Code written for MLX also stores Python values there."""
    return [(path, leaf) for path, leaf in flatten(state) if isinstance(leaf, mx.array)]


def _unflattened(state: Tree) -> Tree:
    """Nest a flat state. `dict(tree_flatten(state))` would otherwise seem to have no slots."""
    is_flat = isinstance(state, dict) and all(isinstance(x, mx.array) for x in state.values())
    if is_flat and any("." in str(key) for key in state):
        return nest((undotted(str(key)), array) for key, array in state.items())
    return state


def _overwrite(target: Any, source: Any) -> None:
    """Put a compiled function's arguments into the state, unchecked: they have no values yet."""
    for key, value in dict.items(source) if isinstance(source, dict) else enumerate(source):
        if not isinstance(value, dict | list):
            target[key] = value
        elif value:
            _overwrite(target[key], value)
