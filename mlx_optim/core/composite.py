"""Optimizers that wrap other optimizers, and may keep some state of their own."""

import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import mlx.core as mx

from mlx_optim.core.averaging import Averaging
from mlx_optim.core.updatable import Updatable
from mlx_optim.errors import BuildError, CheckpointError, GradientError, raised_as
from mlx_optim.kernels.rule import Slots
from mlx_optim.options import checks
from mlx_optim.options.scalars import Scalar
from mlx_optim.options.types import canonical
from mlx_optim.state.layout import StateDict, kind_of
from mlx_optim.state.store import Commit, Store
from mlx_optim.storage.snapshot import Snapshot
from mlx_optim.tree.model import index_model
from mlx_optim.tree.paths import Path, Tree, dotted, look_up, nest

Inner = TypeVar("Inner", bound=Updatable)

_OWN = "own"


def check_optimizer(value: Inner) -> Inner:
    if not isinstance(value, Updatable):
        raise BuildError(f"Expected one of this package's optimizers, but got {value!r}.")
    return value


def _outermost_accumulators(part: Updatable) -> list[Updatable]:
    if part._accumulates():
        return [part]
    return [found for inner in part._parts().values() for found in _outermost_accumulators(inner)]


def _places_of(option: str, part: Updatable, prefix: str = "") -> list[str]:
    """The attributes that lead to each optimizer that has this option."""
    places = [prefix] if canonical(option, getattr(type(part), "_options", {})) else []
    for path, inner in part._parts().items():
        attribute = f".optimizers[{path[1]}]" if len(path) > 1 else ".optimizer"
        places += _places_of(option, inner, prefix + attribute)
    return places


def checked_weight(optimizer: Updatable, weight: Any) -> mx.array:
    if not (optimizer._is_sharded() or any(part._accumulates() for part in optimizer._walk())):
        raise GradientError("`weight` is for an Accumulate or a Sharded, and there is none here.")
    if isinstance(weight, mx.array) and weight.size == 1:
        return weight.astype(mx.float32).reshape(())
    with raised_as(GradientError, BuildError):
        return mx.array(checks.non_negative("weight", weight))


class Wrapper(Averaging, Generic[Inner]):
    """Wraps an optimizer, and reports that optimizer's step, learning rate and metrics.

    A wrapper has no assignable options of its own, so assigning one raises `BuildError`.
    """

    optimizer: Inner
    _is_built = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        if cls.update_single is not Updatable.update_single:
            raise TypeError(
                f"{cls.__name__} overrides update_single, which a wrapper's `update` would not "
                "call. Override it on the optimizer inside."
            )
        super().__init_subclass__(**kwargs)

    def _parts(self) -> Mapping[Path, Updatable]:
        return {("optimizer",): self.optimizer}

    def __setattr__(self, name: str, value: Any) -> None:
        is_fixed = self._is_built and type(self).__module__.startswith("mlx_optim.")
        if is_fixed and not name.startswith("_") and not hasattr(type(self), name):
            places = " or ".join(f"`{place}.{name}`" for place in _places_of(name, self))
            raise BuildError(
                f"{name} cannot be assigned on {type(self).__name__}, whose own settings are "
                f"fixed. Assign {places or 'an option on the optimizer that has it'}."
            )
        super().__setattr__(name, value)

    if not TYPE_CHECKING:  # or mypy would accept every misspelt attribute

        def __getattr__(self, name):
            """The options of the optimizer inside can be read here too."""
            inner = vars(self).get("optimizer")
            while inner is not None and "optimizer" in vars(inner):
                inner = inner.optimizer
            if canonical(name, getattr(inner, "_options", {})):
                return getattr(inner, name)
            return super().__getattribute__(name)

    def configure(self, **options: Any) -> None:
        """Assign several options of the optimizer inside. If one is bad, none changes."""
        self.optimizer.configure(**options)  # type: ignore[attr-defined]

    def update(
        self,
        model: Tree,
        gradients: Tree,
        *,
        when: mx.array | None = None,
        weight: float | mx.array | None = None,
    ) -> None:
        """Update the model, as any optimizer's `update` does.

        `weight`, such as a count of tokens, is how much these gradients count in the mean that an
        `Accumulate` or a `Sharded` takes.
        """
        weighted = {} if weight is None else {"weight": checked_weight(self, weight)}
        self._update(model, gradients, when, **weighted)

    def flush(self, model: Tree) -> None:
        """Apply the micro-batches that an `Accumulate` here has gathered, however few they are."""
        index, parts = index_model(model), _outermost_accumulators(self)
        while parts:  # flush from the outside in, since outer batches feed inner ones
            for part in parts:
                part._store.require()
            zeros = [
                (path, mx.zeros_like(parameter))
                for path, parameter in zip(index.paths, index.arrays)
                if any(part._store.entry(path, index) is not None for part in parts)
            ]
            if zeros:
                self._update(model, nest(zeros), None, flush=parts)
            inside = [inner for part in parts for inner in part._parts().values()]
            parts = [part for inner in inside for part in _outermost_accumulators(inner)]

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


class Composite(Wrapper[Inner]):
    """A wrapper whose `state` nests the inner optimizers' states, and its own under "own"."""

    def __init__(self) -> None:
        self._store = Store(self.KIND)
        self._store.write(self._first_scalars({}))
        mx.eval(self._store.tree)
        self._shell = StateDict()
        self._is_built = True

    def _first_scalars(self, existing: Slots) -> Slots:
        return {}

    def _settings(self) -> dict[str, Any]:
        """The wrapper's settings, as JSON values for the checkpoint."""
        return {}

    def _fixed_settings(self, snapshot: Snapshot) -> dict[str, Any]:
        """The settings that must have the same values in this snapshot."""
        return self._settings()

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

    def _prepare(self, snapshot: Snapshot) -> list[Commit]:
        parts = list(self._parts().values())
        if (kind := snapshot.kind) in {part.KIND for part in parts} - {self.KIND}:
            raise CheckpointError(f"The state is {kind}'s, not {self.KIND}'s. Load it into a part.")
        commits = [self._store.prepare(snapshot, self._first_scalars(snapshot.scalars))]
        for name, own in self._fixed_settings(snapshot).items():
            if (saved := snapshot.options.get(name, own)) != own:
                raise CheckpointError(f"The file has {name}={saved!r}, and {self.KIND} {own!r}.")
        if (count := len(snapshot.parts)) != len(parts):
            raise CheckpointError(f"The file has {count} optimizers, not {len(parts)}.")
        for part, saved_part in zip(parts, snapshot.parts):
            commits += part._prepare(saved_part)
        return commits

    def _release(self) -> None:
        for part in self._parts().values():
            part._release()
        self._store.release()
        self._shell = StateDict()
