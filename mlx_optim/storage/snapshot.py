"""An optimizer's state as plain data: what `state` is read into, and what a file holds."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import mlx.core as mx

from mlx_optim.errors import CheckpointError
from mlx_optim.tree.paths import Path

COUNT, CLOCK = "count", "clock"
"""Kept among a parameter's slots by the engine; see `state.counters`."""


@dataclass(frozen=True)
class Remote:
    """A placeholder for another rank's array, which is fetched when the file is written."""

    shape: tuple[int, ...]
    dtype: mx.Dtype
    pieces: Callable[[], Iterator[mx.array]]

    def whole(self) -> mx.array:
        return mx.concatenate(list(self.pieces())).reshape(self.shape)


@dataclass
class Snapshot:
    kind: str | None = None
    """The optimizer's `KIND`, or None if the source does not say."""
    options: dict[str, Any] = field(default_factory=dict)
    """JSON values. Code, such as a schedule, appears as `{"code": description}`."""
    scalars: dict[str, mx.array] = field(default_factory=dict)
    """What belongs to no one parameter: `step`, `learning_rate`, `key`, the metrics."""
    slots: dict[Path, dict[str, mx.array]] = field(default_factory=dict)
    """Each parameter's arrays. Paths are matched to parameters by their dotted names."""
    parts: list["Snapshot"] = field(default_factory=list)
    """The snapshots of the optimizers inside this one."""
    is_share: bool = False
    """Whether this holds only one rank's share of the state. A file holds all of it."""

    def as_file(self) -> "Snapshot":
        return replace(self, is_share=False, parts=[part.as_file() for part in self.parts])

    def adapted_to(self, header: "Snapshot") -> "Snapshot":
        """Adapt this snapshot to the optimizer that `header` describes.

        A saved `Accumulate` that the optimizer lacks is dropped, since it holds nothing between
        batches.
        """
        if self.kind == "Accumulate" != header.kind and len(self.parts) == 1:
            if mx.any(self.scalars.get("position", mx.array(0))):
                raise CheckpointError(
                    f"The state is Accumulate's, not {header.kind}'s, and was saved within a batch."
                )
            return self.parts[0].adapted_to(header)
        if len(self.parts) != len(header.parts):
            return self
        return replace(self, parts=[a.adapted_to(b) for a, b in zip(self.parts, header.parts)])

    def walk(self) -> list["Snapshot"]:
        """This snapshot and all those inside it."""
        return [self, *(inner for part in self.parts for inner in part.walk())]
