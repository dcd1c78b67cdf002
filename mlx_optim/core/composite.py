"""Optimizers that hold other optimizers, and may keep some state of their own."""

import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Generic, TypeVar

import mlx.core as mx

from mlx_optim.core.part import Part
from mlx_optim.core.updatable import Updatable
from mlx_optim.errors import BuildError, CheckpointError
from mlx_optim.kernels.rule import Slots
from mlx_optim.options.scalars import Scalar
from mlx_optim.state.commit import Commit
from mlx_optim.state.layout import StateDict, kind_of
from mlx_optim.state.store import Store
from mlx_optim.storage.snapshot import Snapshot
from mlx_optim.tree.paths import Path, Tree, dotted, look_up, nest

Inner = TypeVar("Inner", bound=Updatable)

_OWN = "own"


def check_optimizer(value: Inner) -> Inner:
    if not isinstance(value, Updatable):
        raise BuildError(f"Expected one of this package's optimizers, but got {value!r}.")
    return value


class Holder(Updatable, Generic[Inner]):
    """Holds an optimizer, whose step, rate and metrics it reports.

    It has no options of its own, and says so rather than ignore an assignment.
    """

    optimizer: Inner
    _is_built = False

    def _parts(self) -> Mapping[Path, Part]:
        return {("optimizer",): self.optimizer}

    def __setattr__(self, name: str, value: Any) -> None:
        is_fixed = self._is_built and type(self).__module__.startswith("mlx_optim.")
        if is_fixed and not name.startswith("_") and not hasattr(type(self), name):
            raise BuildError(
                f"{name} cannot be assigned on {type(self).__name__}, whose own settings are "
                "fixed. Assign an optimizer's option on that optimizer."
            )
        super().__setattr__(name, value)

    @property
    def lr(self) -> mx.array:
        """The same as `learning_rate`."""
        return self.learning_rate

    @lr.setter
    def lr(self, value: Scalar | mx.array) -> None:
        self.learning_rate = value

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


class Composite(Holder[Inner]):
    """Its `state` is a shell around the parts' own state dicts, and its own under "own"."""

    def __init__(self) -> None:
        self._store = Store(self.KIND)
        self._store.write(self._first_scalars({}))
        mx.eval(self._store.tree)
        self._shell = StateDict()
        self._is_built = True

    def _first_scalars(self, at_hand: Slots) -> Slots:
        """The scalars of its own, as they start."""
        return {}

    def _settings(self) -> dict[str, Any]:
        """JSON values that a file must agree with."""
        return {}

    def _tree(self) -> dict[str, Any]:
        trees = {place: part._tree() for place, part in self._parts().items()}
        trees[(_OWN,)] = self._store.tree
        if any(look_up(self._shell, place) is not tree for place, tree in trees.items()):
            self._shell = StateDict(nest(trees.items()))
        self._shell.owner = weakref.ref(self)
        return self._shell

    def _read(self, state: Tree) -> Snapshot:
        kind_of(state)
        parts = []
        for place, part in self._parts().items():
            tree = look_up(state, place) if state else {}
            if tree is None:
                raise CheckpointError(f"The state lacks {self.KIND}'s {dotted(place)!r}.")
            parts.append(part._read(tree))
        if len(state.get("states", ())) > len(parts):
            raise CheckpointError(f"The state is for more than {len(parts)} optimizers.")
        own = state.get(_OWN, {})
        if isinstance(own, list):  # `tree_unflatten` makes one of keys that are all digits
            own = {str(index): item for index, item in enumerate(own)}
        return replace(self._store.read(own), parts=parts)

    def _snapshot_header(self) -> Snapshot:
        parts = [part._snapshot_header() for part in self._parts().values()]
        return Snapshot(self.KIND, self._settings(), parts=parts)

    def _snapshot(self) -> Snapshot:
        parts = [part._snapshot() for part in self._parts().values()]
        return replace(self._store.snapshot(), options=self._settings(), parts=parts)

    def _prepare(self, snapshot: Snapshot) -> list[Commit]:
        if snapshot.kind in [
            part.KIND for part in self._parts().values() if part.KIND != self.KIND
        ]:
            raise CheckpointError(
                f"The state is {snapshot.kind}'s, not {self.KIND}'s. Load it into the part."
            )
        commits = [self._store.prepare(snapshot, self._first_scalars(snapshot.scalars))]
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
        self._shell = StateDict()
