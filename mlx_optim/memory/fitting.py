"""How much memory a run may use, and the choice of settings with which it fits."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlx_optim.errors import BuildError
from mlx_optim.memory.queues import small_buffers
from mlx_optim.tree.arrays import size_text

_RECOMMENDED = "max_recommended_working_set_size"
_WORTHWHILE = 0.98
"""A remedy that is not needed to fit is used only if it lowers the peak to this fraction."""


@dataclass(frozen=True)
class Limit:
    """The bytes that a run may use."""

    size: int
    capacity: int
    """All the memory that the device has."""
    is_given: bool

    def __str__(self) -> str:
        if self.is_given:
            return f"the memory limit of {size_text(self.size)}"
        verb = "has" if self.size == self.capacity else "recommends"
        return f"the {size_text(self.size)} that this machine {verb}"

    @classmethod
    def of_device(cls, given: int | None = None, *, may_exceed_device: bool = False) -> "Limit":
        """The given limit, or the device's recommended working set.

        Every rank must call this, and gets the lowest limit, since all use the same settings.

        Args:
            may_exceed_device: Whether the limit is for planning a run on a larger machine.
        """
        device = mx.device_info()
        in_machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        capacity = int(device.get("memory_size") or device.get("total_memory") or in_machine)
        sizes = [given or int(device.get(_RECOMMENDED) or capacity), capacity]
        tightest = mx.distributed.all_min(mx.array(sizes, mx.int64), stream=mx.cpu)
        size, capacity = int(tightest[0]), int(tightest[1])
        if size > capacity and not may_exceed_device:
            return cls(capacity, capacity, is_given=False)
        return cls(size, capacity, given is not None)

    @contextmanager
    def enforced(self, has_small_buffers: bool = False) -> Iterator[None]:
        """Keep MLX within the limit: past it, MLX waits for its queue, and a GPU's cache shrinks.

        Args:
            has_small_buffers: Whether to use small command buffers. They cost time, but Metal
                frees arrays sooner.
        """
        with ExitStack() as undo:
            lower = min(self.size, mx.get_memory_limit())
            undo.callback(mx.set_memory_limit, mx.set_memory_limit(lower))
            if recommended := mx.device_info().get(_RECOMMENDED):
                wired = min(self.size, int(recommended))
                undo.callback(mx.set_wired_limit, mx.set_wired_limit(wired))
            if has_small_buffers:
                undo.enter_context(small_buffers())
            yield


def fit(
    peak_with: Callable[..., int],
    remedies: Sequence[tuple[str, Any]],
    limit: Limit,
    preferred: str | None = None,
) -> dict[str, Any]:
    """Return the settings with which a run fits: remedies in order, but for the needless ones.

    If the run cannot fit, they give the lowest peak, unless the device has the memory and the limit
    is only its recommendation.

    Args:
        peak_with: Takes settings as keywords, and raises `BuildError` for unsupported ones. It
            gets the same settings repeatedly, so cache it.
        remedies: Each is a setting and a value, which replaces any earlier value.
        preferred: A setting to keep wherever it lowers the peak, once the run needs any remedy.
    """

    def without_needless(chosen: dict[str, Any], target: int) -> dict[str, Any]:
        for name in reversed(chosen):
            peak = peak_with(**_without(chosen, name))
            is_kept = name == preferred and peak_with(**chosen) < _WORTHWHILE * peak
            if peak <= target and not is_kept:
                chosen = _without(chosen, name)
        return chosen

    tried: list[tuple[dict[str, Any], int]] = [({}, peak_with())]
    for name, value in remedies:
        chosen, peak = tried[-1]
        if peak > limit.size:
            chosen = _without(chosen, name) | {name: value}
            with suppress(BuildError):
                tried.append((chosen, peak_with(**chosen)))

    lowest = min(peak for _, peak in tried)
    if lowest <= limit.size:
        target = limit.size
    elif lowest <= limit.capacity and not limit.is_given:
        # The run exceeds the default limit anyway, so change its results only to fit the device.
        target = limit.capacity
        tried.sort(key=lambda each: preferred not in each[0])
    else:
        target = round(lowest / _WORTHWHILE)
    return without_needless(next(chosen for chosen, peak in tried if peak <= target), target)


def _without(settings: dict[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key != name}
