"""Bounds on what a file may describe. Saving obeys them too, so whatever is saved can be loaded."""

import json
from collections.abc import Collection
from typing import Any, TypeVar

from mlx_optim.errors import CheckpointError
from mlx_optim.storage.tagged import tagged, untagged
from mlx_optim.tree.paths import MAX_DEPTH, Path, dotted

T = TypeVar("T")

MAX_HEADER_BYTES = 100_000_000
MAX_AXES = 32
MAX_LIST_GAPS = 100_000
"""How many list indices the paths may skip. `state` fills each gap with a dict."""


def expect(value: Any, kind: type[T], what: str) -> T:
    if type(value) is not kind:
        raise CheckpointError(f"It is damaged: {what} is {value!r:.60}, not a {kind.__name__}.")
    return value


def parse_json(text: str | bytes, what: str) -> dict[str, Any]:
    try:
        value = json.loads(text if isinstance(text, str) else text.decode(), object_hook=untagged)
    except RecursionError:
        raise too_deep(what) from None
    except (TypeError, ValueError, OverflowError) as error:
        raise CheckpointError(f"It is damaged: {what} is not JSON ({error}).") from None
    check_nesting(value, what)
    return expect(value, dict, what)


def dump_json(value: Any, what: str, *, is_users: bool = False) -> str:
    """A user's value is `tagged`, so that it comes back in its own types."""
    try:
        text = json.dumps(tagged(value) if is_users else value, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise CheckpointError(
            f"JSON cannot hold {what}: {error}. Turn an array into numbers with `.tolist()`."
        ) from None
    check_nesting(value, what)
    return text


def check_nesting(value: Any, what: str, error: type[ValueError] = CheckpointError) -> None:
    level = [value]
    for _ in range(MAX_DEPTH):
        nodes = [node for node in level if isinstance(node, dict | list | tuple)]
        level = [x for node in nodes for x in (node.values() if isinstance(node, dict) else node)]
        if not level:
            return
    raise too_deep(what, error)


def too_deep(what: str, error: type[ValueError] = CheckpointError) -> ValueError:
    return error(f"There are over {MAX_DEPTH} levels of nesting in {what}.")


def check_tree(paths: Collection[Path]) -> None:
    """The paths must lead to the leaves of one tree, which must not be mostly gaps."""
    root: dict[str, Any] = {}
    lengths: dict[int, int] = {}
    indexed = 0
    for path in paths:
        if not 0 < len(path) <= MAX_DEPTH + 1:
            raise CheckpointError(f"A path has {len(path)} parts; the limit is {MAX_DEPTH + 1}.")
        node: Any = root
        for part in path:
            if node is None:
                break
            if isinstance(part, int):
                lengths[id(node)] = max(lengths.get(id(node), 0), part + 1)
                indexed += str(part) not in node
            parent, node = node, node.setdefault(str(part), {})
        if node != {}:
            raise CheckpointError(f"The path {dotted(path)!r} clashes with another one.")
        parent[str(path[-1])] = None
    if sum(lengths.values()) - indexed > MAX_LIST_GAPS:
        raise CheckpointError(f"The paths' list indices pass over {MAX_LIST_GAPS:,} entries.")
