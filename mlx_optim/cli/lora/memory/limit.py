"""How much memory a run may use, and MLX's own limits within that."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import mlx.core as mx

from mlx_optim.cli.lora.settings import Settings
from mlx_optim.cli.peak.queues import small_buffers
from mlx_optim.cli.tensors import size_text

_RECOMMENDED = "max_recommended_working_set_size"


class Limit(NamedTuple):
    size: int
    capacity: int
    """All the memory that the device has."""
    is_given: bool

    def __str__(self) -> str:
        if self.is_given:
            return f"the memory limit of {size_text(self.size)}"
        verb = "has" if self.size == self.capacity else "recommends"
        return f"the {size_text(self.size)} that this machine {verb}"


def limit_of(given: int | None, is_only_planned: bool) -> Limit:
    """Return the lowest limit of any rank, since all ranks must use the same settings.

    With `--plan` the limit may exceed this machine's memory, to plan for a larger machine.
    """
    device = mx.device_info()
    in_machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    capacity = int(device.get("memory_size") or device.get("total_memory") or in_machine)
    sizes = [given or int(device.get(_RECOMMENDED) or capacity), capacity]
    tightest = mx.distributed.all_min(mx.array(sizes, mx.int64), stream=mx.cpu)
    size, capacity = int(tightest[0]), int(tightest[1])
    if size > capacity and not is_only_planned:
        return Limit(capacity, capacity, is_given=False)
    return Limit(size, capacity, given is not None)


def needs_small_buffers(settings: Settings) -> bool:
    """Whether to use small command buffers, so that Metal frees old weights and slots sooner.

    Small buffers cost time, so only a run that trains large tensors gets them.
    """
    return bool(settings.train and (settings.fine_tune_type == "full" or settings.train_embeddings))


@contextmanager
def kept_within(limit: Limit, peak: int, has_small_buffers: bool = False) -> Iterator[None]:
    """Cap MLX's wired memory at the limit, and its cache at the limit minus the peak."""
    with ExitStack() as undo:
        if recommended := mx.device_info().get(_RECOMMENDED):
            undo.callback(mx.set_wired_limit, mx.set_wired_limit(min(limit.size, int(recommended))))
        if has_small_buffers:
            undo.enter_context(small_buffers())
        room = max(limit.size - peak, 0)
        undo.callback(mx.set_cache_limit, usual := mx.set_cache_limit(room))
        mx.set_cache_limit(min(usual, room))
        yield
