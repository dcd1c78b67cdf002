"""Which of MLX's primitives only give another view of their input, and with which strides."""

import math
from collections.abc import Sequence
from functools import lru_cache

from mlx_optim.memory.graph import Array, Node

Strides = tuple[int, ...]

_RESHAPES = ("Reshape", "Flatten", "Unflatten", "ExpandDims", "Squeeze")


@lru_cache(maxsize=1024)
def row_major(shape: tuple[int, ...]) -> Strides:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def is_row_major(array: Array, strides: Strides) -> bool:
    return all(n == 1 or a == b for n, a, b in zip(array.shape, strides, row_major(array.shape)))


def is_matrix(array: Array, strides: Strides) -> bool:
    """Whether BLAS can read the last two axes without a copy, plain or transposed."""
    rows, columns = array.shape[-2:]
    return 1 in (rows, columns) or strides[-2:] in ((columns, 1), (1, rows))


def of_view(node: Node, strides: Strides) -> Strides | None:
    """The outputs' strides, given those of the first input. None if they need a new buffer."""
    old, new = node.inputs[0].shape, node.outputs[0].shape
    if node.name in _RESHAPES:
        return _reshaped(old, strides, new)
    if node.name == "Transpose":
        return tuple(strides[axis] for axis in node.arguments[0])
    if node.name == "Broadcast":
        kept = tuple(stride * (length > 1) for length, stride in zip(old, strides))
        return (0,) * (len(new) - len(old)) + kept
    if node.name == "Slice":
        return tuple(stride * step for stride, step in zip(strides, node.arguments[2]))
    if node.name == "AsStrided":
        return tuple(node.arguments[1])
    if node.name == "View":
        return row_major(new)
    return strides if node.name == "Split" else None


def _reshaped(old: Sequence[int], strides: Strides, new: Sequence[int]) -> Strides | None:
    """A view exists if each new axis lies within one evenly spaced run of the old ones."""
    runs: list[list[int]] = []
    for length, stride in zip(old, strides):
        if runs and runs[-1][1] == length * stride:
            runs[-1] = [runs[-1][0] * length, stride]
        elif length > 1:
            runs.append([length, stride])
    result = []
    for length in new:
        if length <= 1 or not runs:
            result.append(0)
            continue
        if runs[0][0] % length:
            return None
        runs[0][0] //= length
        result.append(runs[0][0] * runs[0][1])
        if runs[0][0] == 1:
            del runs[0]
    return tuple(result)
