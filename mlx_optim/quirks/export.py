"""The records that `mx.export_function`, which MLX calls experimental, hands to a callback."""

from collections.abc import Callable
from functools import cache
from typing import Any

import mlx.core as mx


def records_of(function: Callable[..., Any], *examples: mx.array) -> list[Any]:
    """The function's inputs, constants, primitives and outputs."""
    records: list[Any] = []
    mx.export_function(records.append, function, *examples)
    return records


@cache
def arguments_of(operation: Callable[..., mx.array], *dtypes: mx.Dtype) -> list[Any]:
    """What tells this operation from others of its primitive, as `log2` from `log`.

    These are numbers from C++ enumerations, so they are asked of the MLX at hand.
    """
    records = records_of(operation, *(mx.zeros((2, 2), dtype) for dtype in dtypes))
    return [record["arguments"] for record in records if record["type"] == "primitive"][-1]  # type: ignore[no-any-return]
