"""The arrays of a tree, and their size."""

from collections.abc import Iterable
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map


def arrays_in(tree: Any) -> list[mx.array]:
    leaves: Any = tree_flatten(tree)
    return [leaf for _, leaf in leaves if isinstance(leaf, mx.array)]


def from_numpy(tree: Any) -> Any:
    """The tree with an MLX array in place of each of NumPy's."""
    return tree_map(lambda x: mx.array(x) if hasattr(x, "__array_interface__") else x, tree)


def bytes_of(arrays: Iterable[mx.array]) -> int:
    return sum(array.nbytes for array in arrays)


def size_text(size: float) -> str:
    """Bytes in decimal units, as mlx-lm gives them."""
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.2f} {unit}"
    return f"{size:.0f} B"


def tensors_text(count: int) -> str:
    return "1 tensor" if count == 1 else f"{count:,} tensors"
