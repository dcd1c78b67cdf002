"""What the commands share: measuring arrays, and writing them as plain weights."""

from collections.abc import Iterable, Mapping
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from mlx_optim.storage.atomic import Location, destination, replacing
from mlx_optim.storage.container import Writer


def size_text(size: float) -> str:
    """Bytes in decimal units, as mlx-lm gives them."""
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.2f} {unit}"
    return f"{size:.0f} B"


def tensors_text(count: int) -> str:
    return f"{count:,} tensor{'s' * (count != 1)}"


def arrays_in(tree: Any) -> list[mx.array]:
    leaves: Any = tree_flatten(tree)
    return [leaf for _, leaf in leaves if isinstance(leaf, mx.array)]


def bytes_of(arrays: Iterable[mx.array]) -> int:
    return sum(array.nbytes for array in arrays)


def save_weights(location: Location, weights: Mapping[str, mx.array]) -> None:
    """Write the weights atomically. Each lazy array is evaluated just before it is written."""
    writer = Writer(weights, {"format": "mlx"})
    with replacing(destination(location)) as file:
        writer.write(file)
