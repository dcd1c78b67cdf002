"""Optimizers that hold other optimizers, and may keep some state of their own."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import mlx.core as mx

from mlx_optim.core.options import Scalar
from mlx_optim.core.request import Commit, Request
from mlx_optim.core.rule import Slots
from mlx_optim.core.store import UNCAPTURED, Store
from mlx_optim.core.updatable import Updatable
from mlx_optim.errors import BuildError, CheckpointError
from mlx_optim.snapshot import Snapshot
from mlx_optim.trees import Path, Tree, dotted, look_up, nest

__all__: list[str] = []

_OWN = "own"


def check_optimizer(value: Any) -> Updatable:
    if not isinstance(value, Updatable):
        raise BuildError(f"Expected one of this package's optimizers, but got {value!r}.")
    return value


class Composite(Updatable):
    """Its `state` is a shell around the parts' own state dicts, and its own under "own"."""

    def __init__(self) -> None:
        self._store = Store(self.KIND)
        self._store.write(self._first_scalars())
        mx.eval(self._store.tree)
        self._shell: dict[str, Any] = {}

    @abstractmethod
    def _parts(self) -> Mapping[Path, Updatable]:
        """The optimizers inside, by their place in `state`."""

    def _first_scalars(self) -> Slots:
        return {}

    def _settings(self) -> dict[str, Any]:
        """JSON values that a file must agree with."""
        return {}

    def _tree(self) -> dict[str, Any]:
        trees = {place: part.state for place, part in self._parts().items()}
        trees[(_OWN,)] = self._store.tree
        if any(look_up(self._shell, place) is not tree for place, tree in trees.items()):
            self._shell = nest(trees.items())
        return self._shell

    def _read(self, state: Tree) -> Snapshot:
        if not isinstance(state, dict):
            raise CheckpointError(f"An optimizer's state is a dict, not {type(state).__name__}.")
        parts = []
        for place, part in self._parts().items():
            tree = look_up(state, place) if state else {}
            if tree is None:
                raise CheckpointError(f"The state lacks {self.KIND}'s {dotted(place)!r}.")
            parts.append(part._read(tree))
        if len(state.get("states", ())) > len(parts):
            raise CheckpointError(f"The state is for more than {len(parts)} optimizers.")
        return replace(self._store.read(state.get(_OWN, {})), parts=parts)

    def _snapshot_header(self) -> Snapshot:
        parts = [part._snapshot_header() for part in self._parts().values()]
        return Snapshot(self.KIND, self._settings(), parts=parts)

    def _snapshot(self) -> Snapshot:
        parts = [part._snapshot() for part in self._parts().values()]
        return replace(self._store.snapshot(), options=self._settings(), parts=parts)

    def _prepare(self, snapshot: Snapshot) -> list[Commit]:
        commits = [self._store.prepare(snapshot, self._first_scalars())]
        for name, own in self._settings().items():
            if (saved := snapshot.options.get(name, own)) != own:
                raise CheckpointError(f"The file has {name}={saved!r}, but {self.KIND} {own!r}.")
        parts = list(self._parts().values())
        if len(snapshot.parts) != len(parts):
            raise CheckpointError(
                f"The file has {len(snapshot.parts)} optimizers, not {len(parts)}."
            )
        for part, saved_part in zip(parts, snapshot.parts):
            commits += part._prepare(saved_part)
        return commits

    def _release(self) -> None:
        for part in self._parts().values():
            part._release()
        self._store.release()
        self._shell = {}


class Wrapper(Composite):
    """Adds to what one optimizer does, and may keep a float32 array for each parameter."""

    def __init__(self, optimizer: Updatable) -> None:
        self.optimizer = check_optimizer(optimizer)
        super().__init__()

    def _parts(self) -> Mapping[Path, Updatable]:
        return {("optimizer",): self.optimizer}

    @property
    def step(self) -> mx.array:
        return self.optimizer.step

    @property
    def learning_rate(self) -> mx.array:
        return self.optimizer.learning_rate

    @learning_rate.setter
    def learning_rate(self, value: Scalar | mx.array) -> None:
        self.optimizer.learning_rate = value

    @property
    def metrics(self) -> dict[str, mx.array]:
        return self.optimizer.metrics

    def __repr__(self) -> str:
        settings = "".join(f", {name}={value!r}" for name, value in self._settings().items())
        return f"{type(self).__name__}({self.optimizer!r}{settings})"

    def _kept(self, request: Request, name: str) -> list[mx.array | None]:
        """The array kept under `name` for each of the request's parameters, if there is one."""
        store = self._store
        if store.begin_step(request.parameters):
            raise RuntimeError(UNCAPTURED)
        homes = [store.find(path, request.model) for path in request.paths]
        store.check_renamed([p for p, home in zip(request.paths, homes) if not home], request.model)
        kept = [store.entries[home].get(name) if home else None for home in homes]
        for path, array, parameter in zip(request.paths, kept, request.parameters):
            if array is not None and array.shape != parameter.shape:
                raise store.misfit(path, f"{name} has shape {array.shape}, not {parameter.shape}")
        return kept

    def _keep(self, request: Request, name: str, arrays: list[mx.array], scalars: Slots) -> Commit:
        store = self._store

        def commit() -> None:
            store.write(scalars)
            for path, array in zip(request.paths, arrays):
                if path in store.entries:
                    store.entries[path][name] = array
                else:
                    store.put(path, {name: array}, replacing=store.find(path, request.model))
                    store.invalidate()

        return commit
