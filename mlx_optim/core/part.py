"""The protocol between an optimizer and whatever holds, saves or drives it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, ClassVar

import mlx.core as mx

from mlx_optim.engine.request import Proposal, Request
from mlx_optim.state.commit import Commit
from mlx_optim.state.store import Store
from mlx_optim.storage.snapshot import Snapshot
from mlx_optim.tree.model import ModelIndex
from mlx_optim.tree.paths import Path, Tree


class Part(ABC):
    """Every optimizer is a `Part`, so that wrappers, `MultiOptimizer` and `Sharded` nest freely.

    The underscores keep these methods out of users' way; within the package anyone may call them.
    Those that return commits have changed nothing yet.
    """

    KIND: ClassVar[str]
    """The name under which state is saved. It is the class's name unless the class sets it."""

    _store: Store
    """The state of its own, on which the defaults here work."""

    def _parts(self) -> Mapping[Path, "Part"]:
        """The optimizers that it holds, by their place in `state`."""
        return {}

    def _walk(self) -> list["Part"]:
        """Itself and all that it holds, from the outside in."""
        return [self, *(inner for part in self._parts().values() for inner in part._walk())]

    # Updating

    @abstractmethod
    def _propose(self, request: Request) -> Proposal: ...

    @abstractmethod
    def _initialize(self, request: Request) -> list[Commit]:
        """Make the state for the request's parameters."""

    def _is_guarded(self) -> bool:
        return any(part._is_guarded() for part in self._parts().values())

    def _averages(self, model: ModelIndex) -> dict[int, mx.array]:
        """Each average of a weight that it keeps, in float32, by its position in the model."""
        return {at: x for part in self._parts().values() for at, x in part._averages(model).items()}

    def _accumulates(self) -> bool:
        """Whether it gathers micro-batches, and so takes `Request.weight` and `Request.flush`."""
        return False

    @contextmanager
    def _compiled_call(self) -> Iterator[None]:
        """Surrounds each call of a `compile_step`, in which no other Python of ours may run."""
        yield

    # Saving and restoring

    def _tree(self) -> dict[str, Any]:
        """The `state` dict."""
        return self._store.tree

    def _read(self, state: Tree) -> Snapshot:
        """Understand a tree like `state`."""
        return self._store.read(state)

    def _snapshot_header(self) -> Snapshot:
        """The kind and the options alone, which a released optimizer still has."""
        return Snapshot(self.KIND)

    def _snapshot(self) -> Snapshot:
        return replace(self._store.snapshot(), options=self._snapshot_header().options)

    @abstractmethod
    def _prepare(self, snapshot: Snapshot) -> list[Commit]:
        """Check a snapshot, and return the commits that restore it."""

    def _release(self) -> None:
        """Let go of the state's arrays."""
        self._store.release()

    # Several processes

    def _is_shardable(self) -> bool:
        """Whether it honours `Request.share`."""
        return False

    def _is_sharded(self) -> bool:
        return any(part._is_sharded() for part in self._parts().values())

    def _on_all_ranks(self, flag: mx.array, after: Sequence[mx.array] = ()) -> mx.array:
        """Whether a boolean holds in every process. An uncaptured trace asks only `after` those."""
        for part in self._parts().values():
            flag = part._on_all_ranks(flag, after)
        return flag

    def _launch(self) -> None:
        """Begin the exchanges of a compiled step, which other processes are waiting for."""
        for part in self._parts().values():
            part._launch()

    def _mean_over_ranks(self, arrays: list[mx.array], weight: mx.array) -> list[mx.array]:
        """What each process holds of these, as one weighted mean."""
        for part in self._parts().values():
            arrays = part._mean_over_ranks(arrays, weight)
        return arrays

    @contextmanager
    def _saving(self, snapshot: Snapshot) -> Iterator[bool]:
        """Surrounds the writing of its snapshot, to which it adds what other processes hold.

        It says whether this process is the one to write.
        """
        with ExitStack() as stack:
            parts = zip(self._parts().values(), snapshot.parts)
            yield all([stack.enter_context(part._saving(own)) for part, own in parts])  # noqa: C419

    @contextmanager
    def _loading(self) -> Iterator[None]:
        """Surrounds the reading of a file."""
        with ExitStack() as stack:
            for part in self._parts().values():
                stack.enter_context(part._loading())
            yield
