"""Reads a lazy graph from the text that `mx.export_to_dot` writes, whose form is undocumented."""

import io
import re

import mlx.core as mx

_MOST_KEYWORDS = 1024
"""MLX's bindings refuse a call with more."""


def count_operations(output: mx.array) -> int:
    """The number of primitives that evaluating `output` would run."""
    return _dot(output).count("[label")


def inputs_of(output: mx.array, arrays: dict[str, mx.array]) -> list[str]:
    """Name the arrays that the lazy `output` depends on. They must not depend on each other."""
    if len(arrays) > _MOST_KEYWORDS:
        items = list(arrays.items())
        parts = items[:_MOST_KEYWORDS], items[_MOST_KEYWORDS:]
        return [name for part in parts for name in inputs_of(output, dict(part))]
    labels = {f"input_{index}": name for index, name in enumerate(arrays)}
    text = _dot(output, **{label: arrays[name] for label, name in labels.items()})
    sources = set(re.findall(r'"(\w+)" ->', text))
    return [name for label, name in labels.items() if label in sources]


def _dot(output: mx.array, **named: mx.array) -> str:
    mx.export_to_dot(text := io.StringIO(), output, **named)
    return text.getvalue()
