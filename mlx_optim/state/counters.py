"""Each parameter's own update count, kept once for all that have always been updated together.

A parameter that has been in every update has no counter: its count is `step`. Any other has
`count` among its slots. Running scalars and the clock of a periodic rule are kept the same way.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import mlx.core as mx

from mlx_optim.errors import CheckpointError
from mlx_optim.kernels.rule import Slots
from mlx_optim.storage.snapshot import CLOCK, COUNT
from mlx_optim.tree.paths import Path, dotted


class SharedCounters:
    """Which parameters are known to have equal counters."""

    def __init__(self) -> None:
        self.of: dict[Path, int] = {}
        self.in_step: set[Path] = set()
        self.fresh = True
        """No update has been made, so a new parameter's count is `step` too."""
        self._sizes: Counter[int] = Counter()

    @classmethod
    def by_value(cls, entries: Mapping[Path, Slots], running: Iterable[str]) -> "SharedCounters":
        """Group restored entries. This reads their counters on the host."""
        groups: dict[object, list[Path]] = {}
        for path, slots in entries.items():
            shared = {name: slots[name] for name in (COUNT, *running) if name in slots}
            if any(array.shape for array in shared.values()):
                raise CheckpointError(f"The counters of {dotted(path)!r} are not scalars.")
            clock = slots[CLOCK].shape if CLOCK in slots else None
            key = (clock, *((name, repr(array.item())) for name, array in shared.items()))
            groups.setdefault(key, []).append(path)
        cohorts = cls()
        for paths in groups.values():
            cohorts.found(paths)
        cohorts.in_step = {path for path, slots in entries.items() if COUNT not in slots}
        return cohorts

    def is_whole(self, cohort: int | None, members: int) -> bool:
        return cohort is not None and self._sizes[cohort] == members

    def found(self, paths: Sequence[Path]) -> None:
        """Move these parameters to a cohort of their own."""
        cohort = len(self._sizes)
        self._sizes[cohort] = len(paths)
        for path in paths:
            self.leave(path)
            self.of[path] = cohort

    def leave(self, path: Path) -> None:
        if path in self.of:
            self._sizes[self.of.pop(path)] -= 1


# A compiled graph cannot skip work on the strength of a value, but MLX keeps one trace for each
# set of input shapes. So a clock tells the time by its shape, (period, position + 1), where the
# position is 0 before the first update and then cycles from 1 to the period.


def new_clock(period: int) -> mx.array:
    return mx.zeros((period, 1), mx.uint8)


def read_clock(clock: mx.array, period: int, skippable: bool) -> tuple[dict[str, bool], mx.array]:
    """What this update may have to do, and the next clock."""
    known = clock.ndim == 2 and clock.shape[0] == period
    position = clock.shape[-1] - 1 if clock.ndim else 0
    flags = {
        "may_be_first": position == 0 or not known,
        "may_be_due": position == period or not known,
    }
    # Whether a step was skipped is known only on the device, so from then on the time is too.
    following = (period, position % period + 2) if known and not skippable else (1,)
    return flags, mx.zeros(following, mx.uint8)
