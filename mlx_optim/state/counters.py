"""Per-parameter update counts, shared by parameters that have always been updated together.

A parameter that has been in every update has no counter: its count is `step`. Any other has
`count` among its slots. Running scalars and the clock of a periodic rule are kept the same way.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import mlx.core as mx

from mlx_optim.errors import CheckpointError
from mlx_optim.kernels.rule import Slots
from mlx_optim.options.checks import MAX_STEP
from mlx_optim.storage.snapshot import CLOCK, COUNT
from mlx_optim.tree.paths import Path, dotted


@dataclass(frozen=True)
class SharedCounters:
    """Tracks which parameters have equal counters: parameters with the same label do."""

    labels: Mapping[Path, int] = field(default_factory=dict)
    is_fresh: bool = True
    """No update has been made, so a new parameter's count is `step` too."""

    @classmethod
    def by_value(cls, entries: dict[Path, Slots], running: Iterable[str], is_fresh: bool) -> Self:
        """Label the parameters by the values of their counters, which are read on the host."""
        kinds: dict[object, int] = {}
        labels = {}
        for path, slots in entries.items():
            shared = {name: slots[name] for name in (COUNT, *running) if name in slots}
            if any(array.shape for array in shared.values()):
                raise CheckpointError(f"The counters of {dotted(path)!r} are not scalars.")
            clock = slots[CLOCK].shape if CLOCK in slots else None
            key = (clock, *((name, repr(array.item())) for name, array in shared.items()))
            labels[path] = kinds.setdefault(key, len(kinds))
        return cls(labels, is_fresh)

    @cached_property
    def _sizes(self) -> Counter[int]:
        return Counter(self.labels.values())

    def divided(self, groups: Iterable[Sequence[Path]]) -> Self:
        """The labels after each of these groups has been updated on its own."""
        moved: dict[Path, int] = {}
        for label, paths in enumerate(groups, start=max(self._sizes, default=0) + 1):
            if len(paths) != self._sizes[self.labels.get(paths[0], -1)]:
                moved |= dict.fromkeys(paths, label)
        return replace(self, labels={**self.labels, **moved}) if moved else self


def signed(step: mx.array) -> mx.array:
    """The step as int32, capped so that adding 1 cannot overflow.

    MLX's counter is unsigned, so `step - 5` would wrap.
    """
    return mx.minimum(step, MAX_STEP - 1).astype(mx.int32)


# A compiled graph cannot skip work based on a value, but MLX keeps one trace for each set of input
# shapes. So a "clock" is an array whose shape, (period, position + 1), encodes the position in the
# period. The position is 0 before the first update, and then cycles from 1 to the period.


def new_clock(period: int, position: int = 0) -> mx.array:
    return mx.zeros((period, position + 1), mx.uint8)


@contextmanager
def clocks_rewound(entries: Iterable[Slots]) -> Iterator[None]:
    """Give all positions with no periodic work one clock shape, so that they share one trace."""
    clocks = [(slots, slots[CLOCK]) for slots in entries if CLOCK in slots]
    clocks = [(s, x) for s, x in clocks if x.ndim == 2 and 0 < x.shape[1] - 1 < x.shape[0]]
    shown = {clock.shape: new_clock(clock.shape[0], 1) for _, clock in clocks}
    for slots, clock in clocks:
        slots[CLOCK] = shown[clock.shape]
    yield
    for slots, clock in clocks:
        if slots[CLOCK].shape[:1] == clock.shape[:1]:
            ticks = slots[CLOCK].shape[1] - 2
            slots[CLOCK] = new_clock(clock.shape[0], clock.shape[1] - 1 + ticks)


def read_clock(clock: mx.array, period: int, skippable: bool) -> tuple[dict[str, bool], mx.array]:
    """Return flags for the periodic work that this update may need, and the next clock."""
    known = clock.ndim == 2 and clock.shape[0] == period
    position = clock.shape[-1] - 1 if clock.ndim else 0
    flags = {
        "may_be_first": position == 0 or not known,
        "may_be_due": position == period or not known,
    }
    # Only the device knows whether a step was skipped, so the clock then loses its position.
    following = (period, position % period + 2) if known and not skippable else (1,)
    return flags, mx.zeros(following, mx.uint8)
