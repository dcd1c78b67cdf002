"""Turns a sequence or a loader into an endless stream of batches."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from mlx_optim.errors import BuildError
from mlx_optim.storage.limits import dump_json
from mlx_optim.tree.arrays import arrays_in, from_numpy


@dataclass(frozen=True)
class Batch:
    """This rank's batch, where a plain tuple of arrays does not say enough."""

    arrays: tuple[Any, ...]
    """The loss function's arguments after the model."""
    size: int
    """How many examples or tokens the loss is the mean of."""
    rows: Sequence[int] = ()
    """The index of each example, by which a skipped update is explained."""
    is_weighted: bool = False
    """Whether accumulated batches and ranks count by their `size`, or else equally."""
    micro_batches: Sequence["Batch"] = ()
    """Parts of the batch to run in turn, for the same gradients in less memory."""


def as_batch(given: Any) -> Batch:
    if isinstance(given, Batch):
        return given
    if not isinstance(given, tuple | list):
        raise BuildError(
            f"A batch is a tuple of loss_fn's arguments, not {type(given).__name__}. Both the "
            "batches and the validation are lists of those, as in [(x, y)]."
        )
    arrays = from_numpy(given)
    return Batch(tuple(arrays), next((len(x) for x in arrays_in(arrays) if x.ndim), 1))


def json_of_state(state: Any) -> str:
    return dump_json(state, "the loader's state", is_users=True)


def repeated(loader: Any) -> Iterator[Batch]:
    empty_passes = 0
    while empty_passes < 2:  # a loader that was saved at its end resumes with an empty pass
        empty_passes += 1
        for batch in loader:
            empty_passes = 0
            yield as_batch(batch)
    raise BuildError("The loader has no batches. It must start again when it is iterated again.")


class InOrder:
    """A loader over a sequence."""

    def __init__(self, batches: Sequence[Any]) -> None:
        # Indexing would bypass an `__iter__` that shuffles.
        is_indexed = hasattr(batches, "__getitem__") and not isinstance(batches, Iterable)
        if not (isinstance(batches, Sequence) or is_indexed):
            raise BuildError(
                f"A run cannot find its place again in a {type(batches).__name__}. Give a list of "
                "batches, or a loader with state_dict() and load_state_dict(state)."
            )
        if not len(batches):
            raise BuildError("There are no batches to train on.")
        self._batches, self._taken = batches, 0

    def __iter__(self) -> Iterator[Any]:
        while self._taken < len(self._batches):
            self._taken += 1
            yield self._batches[self._taken - 1]
        self._taken = 0

    def state_dict(self) -> dict[str, int]:
        return {"taken": self._taken}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._taken = state["taken"]
