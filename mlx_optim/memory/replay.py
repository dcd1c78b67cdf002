"""Replays an evaluation over shapes, allocating and freeing as MLX does."""

import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass
from itertools import accumulate

from mlx_optim.memory import metal
from mlx_optim.memory import strides as layouts
from mlx_optim.memory.fusion import ELEMENTWISE
from mlx_optim.memory.graph import Array, Node
from mlx_optim.memory.queues import CPU_KERNEL, CpuQueue, MetalQueue, Operation
from mlx_optim.memory.strides import Strides

_DONATING = ELEMENTWISE | {"Compiled", "Softmax", "SliceUpdate", "Scatter", "ScatterAxis"}
_DONATING |= {"CrossEntropyVJP", "RMSNorm", "RoPE"}
_NEEDING_ROWS = ("QuantizedMatmul", "LogSumExp", "RMSNorm", "RMSNormVJP", metal.ATTENTION_VJP)
_PRODUCTS = ("Matmul", "AddMM", "GatherMM", "GatherQMM")


@dataclass(eq=False, slots=True)
class Buffer:
    nbytes: int
    arrays: list[Array]
    """The arrays that have used this buffer."""
    node: Node | None
    """The node that allocated it, or None if it existed before."""
    allocated: int
    freed: int | None = None
    references: int = 0


def replay(
    order: list[Node], outputs: list[Array], replaced: Iterable[Array], queue: CpuQueue | MetalQueue
) -> list[Buffer]:
    """Every buffer that these nodes use, when they are run for these outputs.

    Existing arrays count only if they are in `replaced`, which the caller no longer references.
    """
    uses = Counter(outputs) + Counter(x for node in order for x in node.inputs)
    memory = _Memory(uses, queue)
    for array in replaced:
        memory.allocate(array)
        if not uses[array]:
            memory.buffers[-1].freed = 1
    for node in order:
        memory.run(node)
    return memory.buffers


def most_at_once(buffers: Collection[Buffer]) -> int:
    changes = [(x.allocated, x.nbytes) for x in buffers]
    changes += [(x.freed, -x.nbytes) for x in buffers if x.freed is not None]
    return max(accumulate(nbytes for _, nbytes in sorted(changes)), default=0)


def _donors(node: Node, output: int) -> list[Array]:
    """The inputs whose buffer the output at this position may take."""
    if node.name == CPU_KERNEL:
        return [] if node.arguments[output] is None else [node.inputs[node.arguments[output]]]
    return node.inputs if node.name in _DONATING and len(node.outputs) == 1 else []


class _Memory:
    def __init__(self, uses: Counter[Array], queue: CpuQueue | MetalQueue) -> None:
        self.buffers: list[Buffer] = []
        self._running: Node | None = None
        self._uses, self._queue, self._time = uses, queue, 0
        self._buffer_of: dict[Array, Buffer] = {}
        self._strides_of: dict[Array, Strides] = {}

    def run(self, node: Node) -> None:
        self._time, self._running, earlier = self._time + 1, node, len(self.buffers)
        is_view = self._share(node)
        temporaries = [] if is_view else self._compute(node)
        touched = [*node.inputs, *node.outputs[1:], *temporaries]
        retained = {self._buffer_of[x] for x in touched if x in self._buffer_of}
        retained.discard(self._buffer_of.get(node.outputs[0]))
        for buffer in retained:
            buffer.references += 1
        elements = {} if is_view else dict(map(self._stored, [*touched, node.outputs[0]]))
        allocated = sum(buffer.nbytes for buffer in self.buffers[earlier:])
        kernels = len(node.inputs) if node.name == "Concatenate" else 1
        launches = 0 if is_view else kernels + len(temporaries)
        operation = Operation(node, launches, elements, allocated)
        for buffer in self._queue.submit(operation, retained):
            self._release(buffer)
        for array in node.inputs:
            self._uses[array] -= 1
        for array in dict.fromkeys([*touched, node.outputs[0]]):
            if not self._uses[array] and array in self._buffer_of:
                self._release(self._buffer_of.pop(array))

    def allocate(self, array: Array, nbytes: int | None = None) -> None:
        buffer = Buffer(array.nbytes if nbytes is None else nbytes, [], self._running, self._time)
        self.buffers.append(buffer)
        self._place(array, buffer)

    def _share(self, node: Node) -> bool:
        """Whether the node's outputs are views, which it then puts in their inputs' buffers."""
        if node.name in ("Depends", "CustomTransforms"):
            skipped = len(node.inputs) - len(node.outputs) if node.name != "Depends" else 0
            for output, source in zip(node.outputs, node.inputs[skipped:]):
                self._place(output, self._buffer_of.get(source), self._strides(source))
            return True
        strides = layouts.of_view(node, self._strides(node.inputs[0])) if node.inputs else None
        for output in node.outputs if strides is not None else ():
            self._place(output, self._buffer_of.get(node.inputs[0]), strides)
        return strides is not None

    def _compute(self, node: Node) -> list[Array]:
        """Gives the outputs their buffers, and returns the temporary arrays of the kernel."""
        if node.name in ELEMENTWISE and not any(any(self._strides(x)) for x in node.inputs):
            (output,) = node.outputs
            self.allocate(output, output.itemsize)  # all its elements are one scalar
            self._strides_of[output] = (0,) * len(output.shape)
            return []
        for position, output in enumerate(node.outputs):
            donors = (x for x in _donors(node, position) if self._can_donate(x, output))
            if donor := next(donors, None):
                self._place(output, self._buffer_of[donor], self._strides(donor))
            else:
                self.allocate(output)
        if node.name == "Convolution":
            are_row_major = [layouts.is_row_major(x, self._strides(x)) for x in node.inputs]
            temporaries = self._queue.workspace(node, are_row_major)
        else:
            copied = (x for x in node.inputs if self._is_copied(x, node))
            temporaries = [Array(x.shape, x.itemsize) for x in copied]
        if node.name == metal.ATTENTION_VJP:
            temporaries += metal.attention_workspace(node)
        for array in temporaries:
            self.allocate(array)
        return temporaries

    def _can_donate(self, array: Array, output: Array) -> bool:
        buffer = self._buffer_of.get(array)
        is_alike = (array.shape, array.itemsize) == (output.shape, output.itemsize)
        is_last_use = self._uses[array] == 1 and buffer is not None and buffer.references == 1
        return is_alike and is_last_use and layouts.is_row_major(array, self._strides(array))

    def _is_copied(self, array: Array, node: Node) -> bool:
        if node.name == "QRF":  # LAPACK works on a copy in column-major order
            return True
        if node.name in _PRODUCTS and len(array.shape) > 1:
            return not layouts.is_matrix(array, self._strides(array))
        return node.name in _NEEDING_ROWS and not layouts.is_row_major(array, self._strides(array))

    def _stored(self, array: Array) -> tuple[Hashable, int]:
        """Return the array's buffer, and the number of elements stored there."""
        if buffer := self._buffer_of.get(array):
            return buffer, buffer.nbytes // max(buffer.arrays[0].itemsize, 1)
        return array, math.prod(n for n, step in zip(array.shape, self._strides(array)) if step)

    def _strides(self, array: Array) -> Strides:
        return self._strides_of.get(array) or layouts.row_major(array.shape)

    def _place(self, array: Array, buffer: Buffer | None, strides: Strides | None = None) -> None:
        if strides is not None:
            self._strides_of[array] = strides
        if buffer is not None:
            self._buffer_of[array] = buffer
            buffer.arrays.append(array)
            buffer.references += 1

    def _release(self, buffer: Buffer) -> None:
        buffer.references -= 1
        if not buffer.references:
            buffer.freed = self._time + 1
