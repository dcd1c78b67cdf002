"""Python values that plain JSON would change or refuse. Each becomes an object with one key.

A loader's state is full of them: tuples from `random`, NumPy's arrays, and integer keys.
"""

from importlib import import_module
from typing import Any

_PAIRS, _TUPLE, _NUMPY = "mlx_optim.pairs", "mlx_optim.tuple", "mlx_optim.numpy"


def tagged(value: Any) -> Any:
    """The value as JSON can hold it. What has no tag is left for `json.dumps` to refuse."""
    if isinstance(value, list | tuple):
        items = [tagged(item) for item in value]
        return {_TUPLE: items} if isinstance(value, tuple) else items
    if hasattr(value, "__array_interface__") and hasattr(value, "dtype"):
        if not value.ndim:
            return value.item()
        if value.dtype.kind in "biuf":
            return {_NUMPY: [value.ravel().tolist(), value.dtype.name, list(value.shape)]}
    if not isinstance(value, dict):
        return value
    if all(isinstance(key, str) for key in value):
        return {key: tagged(item) for key, item in value.items()}
    return {_PAIRS: [[tagged(key), tagged(item)] for key, item in value.items()]}


def untagged(record: dict[str, Any]) -> Any:
    """The `object_hook` that reverses `tagged`."""
    if record.keys() == {_PAIRS}:
        return dict(record[_PAIRS])
    if record.keys() == {_TUPLE}:
        return tuple(record[_TUPLE])
    if record.keys() == {_NUMPY}:
        (values, dtype, shape), numpy = record[_NUMPY], import_module("numpy")
        if numpy.dtype(dtype).kind not in "biuf":
            raise ValueError(f"{dtype!r} is not a type of numbers")
        return numpy.array(values, dtype).reshape(shape)
    return record
