"""Saves the non-MLX values of a dict or list model: NumPy arrays, numbers and strings."""

import copy
import warnings
from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module

from mlx_optim.errors import CheckpointError
from mlx_optim.tree.model import children
from mlx_optim.tree.paths import Path, Tree, dotted

Place = tuple[Any, Any]
"""A container and a key."""


def capture(model: Tree) -> dict[Path, Any]:
    """Return the model's JSON values, and its NumPy arrays converted to MLX arrays."""
    values, lost = {}, []
    for path, (container, key) in _places(model, ()):
        if (array := _from_numpy(leaf := container[key])) is not None:
            values[path] = array
        elif _is_json(leaf):
            values[path] = copy.deepcopy(leaf)
        elif not callable(leaf):
            lost.append(f"{dotted(path)!r} ({type(leaf).__name__})")
    if lost:
        warnings.warn(f"A checkpoint cannot hold the model's {', '.join(lost)}.", stacklevel=3)
    return values


class Restoration:
    """The constructor validates the values, so that the call that restores them cannot fail.

    Such values may come and go, so a value that only the file or the model has is not an error.
    """

    def __init__(self, model: Tree, saved: Mapping[Path, Any]) -> None:
        places = dict(_places(model, ()))
        self._writes = []
        for path in filter(places.__contains__, saved):
            container, key = places[path]
            value = _like(container[key], saved[path], dotted(path))
            if not isinstance(container, tuple):
                self._writes.append((container, key, value))
            elif not _is_equal(container[key], value):
                raise CheckpointError(f"{dotted(path)!r} is in a tuple, which cannot be changed.")
        leaves = {path: container[key] for path, (container, key) in places.items()}
        for owner, other, paths in (
            ("file", "model", [p for p, x in saved.items() if p not in places and x is not None]),
            ("model", "file", [p for p, x in leaves.items() if p not in saved and _is_data(x)]),
        ):
            if names := ", ".join(repr(dotted(path)) for path in paths[:8]):
                warnings.warn(
                    f"Not restored: the {owner}'s {names}, which the {other} lacks.", stacklevel=3
                )

    def __call__(self) -> None:
        for container, key, value in self._writes:
            container[key] = value


def _places(node: Any, path: Path) -> Iterator[tuple[Path, Place]]:
    """Yield the path and place of each value that is not an MLX array.

    A list of plain values counts as one value, so that its length may change. Modules are skipped:
    as in MLX, their non-array attributes are configuration.
    """
    if isinstance(node, Module):
        return
    for key, child in children(node):
        here = (*path, str(key) if isinstance(node, dict) else key)
        if isinstance(child, dict) or (isinstance(child, list | tuple) and not _is_json(child)):
            yield from _places(child, here)
        elif not isinstance(child, mx.array):
            yield here, (node, key)


def _is_json(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_json, value))
    return value is None or type(value) in (bool, int, float, str)


def _is_data(value: Any) -> bool:
    return _is_numpy(value) or (_is_json(value) and value not in (None, [], ()))


def _is_equal(own: Any, saved: Any) -> bool:
    return bool((own == saved).all() if _is_numpy(own) or _is_numpy(saved) else own == saved)


def _is_numpy(value: Any) -> bool:
    return hasattr(value, "__array_interface__") and hasattr(value, "dtype")


def _from_numpy(value: Any) -> mx.array | None:
    """Copy a NumPy value to MLX. Return None for other values, and for dtypes that MLX lacks."""
    if not _is_numpy(value):
        return None
    dtype = getattr(mx, value.dtype.name.replace("bool", "bool_"), None)
    if not isinstance(dtype, mx.Dtype) or dtype.size != value.dtype.itemsize:
        return None
    with mx.stream(mx.cpu):
        return mx.array(import_module("numpy").array(value, value.dtype.name), dtype)


def _like(own: Any, saved: Any, name: str) -> Any:
    """Convert the saved value to the type that the model uses: tuple, list or NumPy."""
    if not isinstance(saved, mx.array):
        if isinstance(saved, list):
            items = own if type(own) in (list, tuple) and len(own) == len(saved) else None
            values = [_like(items[i] if items else None, x, name) for i, x in enumerate(saved)]
            return tuple(values) if type(own) is tuple else values
        return saved
    if _is_numpy(own) and own.shape != saved.shape:
        raise CheckpointError(
            f"{name!r} has shape {saved.shape} in the file, but {own.shape} in the model."
        )
    numpy = import_module("numpy")
    array = numpy.array(saved)
    array = array.view(array.dtype.name)  # `int64`, where the buffer says `long long`
    return array if isinstance(own, numpy.ndarray) else array[()]
