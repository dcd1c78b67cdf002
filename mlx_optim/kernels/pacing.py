"""Limits a step's peak memory: the gradients, and the float32 copies of the fallback.

MLX evaluates twenty tensors' graphs side by side, so all their temporaries would coexist. Here
tensors are updated one after another, and a very large tensor is updated in pieces.
"""

import math
from collections.abc import Callable, Container, Iterable, Sequence
from typing import TypeVar

import mlx.core as mx

from mlx_optim.kernels.backend import KernelFailure
from mlx_optim.kernels.program import Unsupported
from mlx_optim.kernels.step import FACTOR, GRADIENT, SEED, Columns, Step, is_stored
from mlx_optim.kernels.trace import shape_of, slot_shapes, trace
from mlx_optim.options.values import Numbers
from mlx_optim.precision.blocks import BLOCK
from mlx_optim.precision.slots import Layout, Shape, is_packed, is_scale
from mlx_optim.quirks.tracing import after

Kind = TypeVar("Kind")
Update = Callable[[Columns], Columns]

# The dozens of operations that are in flight each hold four bytes for each element of a piece.
_SMALLEST_PIECE = 1 << 17
_PIECES_IN_A_MODEL = 256
_GATED = 4  # only this many tensors of a group wait; larger groups have small tensors
_LARGE_IN_A_BATCH = 12
LARGE = 1 << 16
"""From this size on a tensor has a launch of its own."""


def batches(kinds: Iterable[Kind], tensors: Iterable[mx.array]) -> list[tuple[Kind, list[int]]]:
    """Sort tensors into batches of one kind, last layers first, as in the backward pass.

    A batch stays within a few layers. A batch of every layer's small tensors would need the whole
    backward pass first, and would keep the activations alive for the large tensors' gradients.
    """
    found: dict[tuple[Kind, int], list[int]] = {}
    large = 0
    for position, (kind, tensor) in enumerate(zip(kinds, tensors)):
        found.setdefault((kind, large // _LARGE_IN_A_BATCH), []).append(position)
        large += tensor.size >= LARGE
    return [(kind, positions) for (kind, _), positions in reversed(found.items())]


class Queue:
    """Orders the updates of one step, which has `size` elements in all."""

    def __init__(self, size: int, may_be_mapped: bool, slow: Container[str]) -> None:
        """No update waits for the `slow` slots, which the CPU factorizes."""
        self.piece = max(_SMALLEST_PIECE, size // _PIECES_IN_A_MODEL) // BLOCK * BLOCK
        """The elements to work on at a time, in whole blocks."""
        self._may_be_mapped, self._slow = may_be_mapped, slow
        self._ahead: list[mx.array] = []

    def if_large(self, update: Update, columns: Columns) -> Columns:
        """For a single kernel: a large tensor's gradient is computed only when its turn comes."""
        if columns[GRADIENT][0].size < LARGE:
            return update(columns)
        return self.in_groups(update, columns, 1, waiting=[GRADIENT])

    def in_groups(
        self, update: Update, columns: Columns, count: int, waiting: Sequence[str] = ()
    ) -> Columns:
        starts = reversed(range(0, len(columns[GRADIENT]), count))
        groups = ({name: xs[at : at + count] for name, xs in columns.items()} for at in starts)
        results = [self._next(update, group, waiting) for group in groups][::-1]
        return {name: [x for group in results for x in group[name]] for name in results[0]}

    def in_pieces(self, update: Update, columns: Columns) -> Columns:
        """Update each tensor in pieces, with bit-identical results. `can_cut` must be true."""
        shape = columns[GRADIENT][0].shape
        results: list[dict[str, mx.array]] = []
        for row in reversed(list(zip(*columns.values()))):
            pieces = [
                self._next(update, {n: [_cut(n, x, at, piece)] for n, x in zip(columns, row)})
                for at, piece in _pieces(shape, self.piece)
            ]
            joined = {n: mx.concatenate([new[n][0] for new in pieces], None) for n in pieces[0]}
            results.insert(0, {n: x.reshape(shape_of(n, shape)) for n, x in joined.items()})
            self._ahead = list(results[0].values())
        return {name: [new[name] for new in results] for name in results[0]}

    def _next(self, update: Update, columns: Columns, waiting: Sequence[str] = ()) -> Columns:
        # On the fallback all arrays wait for the previous update, or MLX might decode the slots far
        # too early. State waits separately, or `mx.grad` would see it depend on the gradient.
        given = [name for name in columns if name != SEED and not is_stored(name)]
        for names in [waiting] if waiting else [given, list(filter(is_stored, columns))]:
            if self._ahead and names and not self._may_be_mapped:
                gated = iter(after([x for n in names for x in columns[n][:_GATED]], self._ahead))
                columns = columns | {
                    name: [next(gated) if at < _GATED else x for at, x in enumerate(columns[name])]
                    for name in names
                }
        new = update(columns)
        self._ahead = [x for name, column in new.items() if name not in self._slow for x in column]
        return new


def can_cut(step: Step, forms: Layout, numbers: Numbers, piece: int) -> bool:
    """Whether the step is elementwise, and does the same to a piece as to the whole."""
    shapes = {step.shape, *(shape for _, shape in _pieces(step.shape, piece))}
    try:
        whole = trace(step.stages, step.shape, forms, numbers)
        if whole.has_axes or {*slot_shapes(forms).values()} - {step.shape}:
            return False
        cut = ({n: (shape_of(n, shape), x[1]) for n, x in forms.items()} for shape in shapes)
        return all(trace(step.stages, s, own, numbers) == whole for s, own in zip(shapes, cut))
    except (Unsupported, KernelFailure):
        return False


def _pieces(shape: Shape, length: int) -> list[tuple[int, Shape]]:
    """Each piece's first element and its shape, which has the tensor's number of axes."""
    size, leading = math.prod(shape), (1,) * (len(shape) - 1)
    return [(at, (*leading, min(length, size - at))) for at in range(0, size, length)]


def _cut(name: str, array: mx.array, start: int, shape: Shape) -> mx.array:
    if name == SEED:  # noise is a hash of the seed plus the index
        return array + mx.array(start % 2**32, mx.uint32)
    if name == FACTOR:
        return array
    if is_scale(name) or is_packed(name):
        return array[start // BLOCK : start // BLOCK + shape_of(name, shape)[0]]
    return array.flatten()[start : start + shape[-1]].reshape(shape)
