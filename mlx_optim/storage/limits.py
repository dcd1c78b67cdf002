"""Bounds on what a file may describe. Saving obeys them too, so whatever is saved can be loaded."""

import json
from collections.abc import Collection
from typing import Any, TypeVar

from mlx_optim.errors import CheckpointError
from mlx_optim.tree.paths import MAX_DEPTH, Path, dotted

T = TypeVar("T")

MAX_HEADER_BYTES = 100_000_000
MAX_AXES = 32
MAX_LIST_GAPS = 100_000
"""How many list indices the paths may skip. `state` fills each gap with a dict."""
_PAIRS = "mlx_optim.pairs"


def expect(value: Any, kind: type[T], what: str) -> T:
    if type(value) is not kind:
        raise CheckpointError(f"It is damaged: {what} is {value!r:.60}, not a {kind.__name__}.")
    return value


def parse_json(text: str | bytes, what: str) -> dict[str, Any]:
    try:
        value = json.loads(
            text if isinstance(text, str) else text.decode(), object_hook=_from_pairs
        )
    except RecursionError:
        raise too_deep(what) from None
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"It is damaged: {what} is not JSON ({error}).") from None
    check_nesting(value, what)
    return expect(value, dict, what)


def dump_json(value: Any, what: str) -> str:
    try:
        text = json.dumps(_with_pairs(value), separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise CheckpointError(
            f"JSON cannot hold {what}: {error}. Turn an array into numbers with `.tolist()`."
        ) from None
    check_nesting(value, what)
    return text


def _with_pairs(value: Any) -> Any:
    """JSON would turn a key such as 3 into "3", so a dict that has one is written as pairs."""
    if isinstance(value, list | tuple):
        return [_with_pairs(item) for item in value]
    if not isinstance(value, dict):
        return value
    items = {key: _with_pairs(item) for key, item in value.items()}
    if all(isinstance(key, str) for key in items):
        return items
    json.dumps(dict.fromkeys(items))  # a key such as a tuple could not be read back
    return {_PAIRS: list(items.items())}


def _from_pairs(record: dict[str, Any]) -> dict[Any, Any]:
    return dict(record[_PAIRS]) if record.keys() == {_PAIRS} else record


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
