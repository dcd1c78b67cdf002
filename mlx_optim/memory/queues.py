"""How long a device's queue keeps an operation's inputs alive.

MLX allocates an operation's outputs when it is queued, and frees its inputs only after it has run.
Both models suppose a device that is slower than the host, so that its queue is always full.
In each, `submit` queues an operation and returns the buffers that finished ones have released.
"""

import os
from collections import deque
from collections.abc import Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_optim.memory.convolutions import cpu_workspace, metal_workspace
from mlx_optim.memory.graph import Node

CPU_KERNEL = "GeneratedKernel"
MEGABYTES = "MLX_MAX_MB_PER_BUFFER"
SMALL_BUFFERS = 4
"""A value of `MLX_MAX_MB_PER_BUFFER` at which old weights and slots are freed almost at once."""

_MOST_TASKS = 10  # MAX_ACTIVE_TASKS, in mlx/transforms.cpp
_DISPATCHES_IN_A_TASK = 10  # DISPATCHES_PER_TASK, in mlx/backend/cpu/encoder.h
_FILLING_FIRST = ("AddMM", "Convolution", "Pad", "Scatter", "ScatterAxis")
"""On the CPU these fill an array in a dispatch of its own, before their arithmetic."""


class Operation(NamedTuple):
    node: Node
    launches: int
    """The number of kernel launches, which is 0 for a view."""
    elements: Mapping[Hashable, int]
    """The size of each buffer that it reads or writes."""
    allocated: int
    """The bytes of its outputs that are in new buffers."""


class CpuQueue:
    workspace = staticmethod(cpu_workspace)

    def __init__(self) -> None:
        self._dispatches = 0
        self._waiting: deque[tuple[int, set[Any]]] = deque()

    def submit(self, operation: Operation, retained: set[Any]) -> list[Any]:
        ahead = (_MOST_TASKS + 1) * _DISPATCHES_IN_A_TASK
        self._dispatches += 1 + operation.launches
        if operation.node.name in _FILLING_FIRST:
            self._dispatches += 1
        # an allocating kernel waits: `hold_back`, in primitives.h
        if operation.node.name == CPU_KERNEL:
            self._dispatches += min(ahead, _DISPATCHES_IN_A_TASK * (operation.allocated >> 17))
        self._waiting.append((self._dispatches, retained))
        released: list[Any] = []
        while self._waiting[0][0] <= self._dispatches - ahead:
            released += self._waiting.popleft()[1]
        return released


class MetalQueue:
    """Operations join a command buffer, which retains their inputs until all of them have run.

    In MLX's source: `gpu::eval` in backend/metal/eval.cpp retains the inputs and counts a task for
    each full buffer. `needs_commit` in backend/metal/device.cpp says when one is full, from sizes
    that `set_input_array` adds once for each array: they are elements, though called MB.
    `eval_impl` in transforms.cpp waits for one task whenever more than ten are active.
    """

    workspace = staticmethod(metal_workspace)

    def __init__(self, megabytes: int = 40, operations: int = 40) -> None:
        """The defaults are those of a base or Pro chip. A Max or an Ultra has 50 of each."""
        self.committed = 0
        self._megabytes, self._operations = megabytes, operations
        self._in_flight: deque[list[Any]] = deque()
        self._open()

    def _open(self) -> None:
        self._launches, self._elements = 0, dict[Hashable, int]()
        self._retained: list[Any] = []

    def submit(self, operation: Operation, retained: set[Any]) -> list[Any]:
        self._retained += retained
        if not operation.launches:
            return []
        self._launches += operation.launches
        self._elements |= operation.elements
        megabytes = sum(self._elements.values()) >> 20
        if self._launches > self._operations or megabytes > self._megabytes:
            self._in_flight.append(self._retained)
            self.committed += 1
            self._open()
        return self._in_flight.popleft() if len(self._in_flight) > _MOST_TASKS else []


def is_for_metal() -> bool:
    """Whether plans are for Metal. CUDA is not modelled, and gets Metal's."""
    return mx.default_device() != mx.cpu


def queue_of_device(has_small_buffers: bool = False) -> CpuQueue | MetalQueue:
    if not is_for_metal():
        return CpuQueue()
    usual = 50 if str(mx.device_info().get("architecture")).endswith(("s", "d")) else 40
    megabytes = SMALL_BUFFERS if has_small_buffers and not mx.cuda.is_available() else usual
    # `mx.config.get` would keep our default as the setting of the whole process.
    operations = os.environ.get("MLX_MAX_OPS_PER_BUFFER") or usual
    return MetalQueue(int(os.environ.get(MEGABYTES) or megabytes), int(operations))


def small_buffers() -> AbstractContextManager[Any]:
    """Return a context that uses small command buffers on this thread.

    It does nothing without Metal, or if the environment sets a size.
    """
    if not mx.metal.is_available() or os.environ.get(MEGABYTES):
        return nullcontext()
    return mx.config.scoped_update(**{MEGABYTES: SMALL_BUFFERS})
