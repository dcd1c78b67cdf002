"""How `mx.compile` treats the containers that it captures.

It holds the containers themselves, matches their arrays by position, and traces again when one of
those changes shape. It reads a dict's entries directly, where `tree_flatten` asks for `items()`.
"""

from typing import Any

import mlx.core as mx


class Captured(dict[str, Any]):
    """Arrays that `mx.compile` captures, but that `tree_flatten` and `tree_map` pass over.

    They restate Python values, so they are not worth saving, and without them a flattened state
    is exactly what `mlx.optimizers` writes and reads.
    """

    def items(self) -> Any:
        return ()

    def __reduce__(self) -> tuple[Any, ...]:
        return Captured, (list(dict.items(self)),)


def next_revision(revision: mx.array | None = None) -> mx.array:
    """An array of a new shape. Captured in place of the last, it makes a step trace again."""
    return mx.array([0] * (1 if revision is None else revision.size + 1), mx.uint8)
