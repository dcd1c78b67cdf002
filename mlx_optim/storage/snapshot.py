"""An optimizer's state as plain data: what `state` is read into, and what a file holds."""

from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from mlx_optim.tree.paths import Path

COUNT, CLOCK = "count", "clock"
"""Kept among a parameter's slots by the engine; see `core.counters`."""


@dataclass
class Snapshot:
    kind: str | None = None
    """The optimizer's `KIND`, or None if the source does not say."""

    options: dict[str, Any] = field(default_factory=dict)
    """JSON values. Code, such as a schedule, appears as `{"code": description}`."""

    scalars: dict[str, mx.array] = field(default_factory=dict)
    """What belongs to no one parameter: `step`, `learning_rate`, `key`, the metrics."""

    slots: dict[Path, dict[str, mx.array]] = field(default_factory=dict)
    """Each parameter's arrays. A path whose dotted spelling is right will find its parameter."""

    parts: list["Snapshot"] = field(default_factory=list)
    """The snapshots of the optimizers inside this one."""

    def walk(self) -> list["Snapshot"]:
        """This snapshot and all those inside it."""
        return [self, *(inner for part in self.parts for inner in part.walk())]
