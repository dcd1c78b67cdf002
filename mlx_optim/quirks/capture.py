"""How `mx.compile` treats the containers that it captures.

`mx.compile` holds the containers themselves, matches their arrays by position, and traces again
when an array changes shape. It reads a dict's entries directly, whereas `tree_flatten` calls
`items()`.
"""

from typing import Any

import mlx.core as mx

from mlx_optim.quirks.random import current_key, seed_for


class Captured(dict[str, Any]):
    """Arrays that `mx.compile` captures, but that `tree_flatten` and `tree_map` pass over.

    The arrays only mirror Python values, so they need not be saved. Without them, a flattened state
    is exactly what `mlx.optimizers` writes and reads.
    """

    def items(self) -> Any:
        return ()

    def __reduce__(self) -> tuple[Any, ...]:
        return Captured, (list(dict.items(self)),)


def next_revision(revision: mx.array | None = None) -> mx.array:
    """Return an array of a new shape. Replacing the captured revision with it forces a retrace."""
    return mx.array([0] * (1 if revision is None else revision.size + 1), mx.uint8)


def containers(tree: Any) -> dict[int, Any]:
    """Every dict, list and tuple that `mx.compile` reaches in a captured tree, by its id."""
    found, pending = {}, [tree]
    for node in pending:
        # `mx.compile(module)` passes for a dict with `isinstance`.
        if issubclass(type(node), dict | list | tuple) and id(node) not in found:
            found[id(node)] = node
            pending += dict.values(node) if isinstance(node, dict) else node
    return found


def put_back(contents: list[tuple[Any, list[Any]]]) -> None:
    """Give each container these items in this order, in place."""
    for node, items in contents:
        if isinstance(node, dict):
            dict.clear(node)
            dict.update(node, items)
        elif isinstance(node, list):
            node[:] = items


class Rollback:
    """Records the contents of a tree's containers and the random state. A call restores them.

    An exception that passes through `mx.compile` leaves placeholders in all that it has captured.
    """

    def __init__(self, tree: list[Any]) -> None:
        self._key = current_key()
        self._contents = [
            (node, list(dict.items(node) if isinstance(node, dict) else node))
            for node in containers(tree).values()
        ]

    def __call__(self) -> None:
        put_back(self._contents)
        mx.random.seed(seed_for(self._key))
