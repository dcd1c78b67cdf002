"""Paths into nested dicts and lists, and selectors over those paths."""

from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import mlx.core as mx

from mlx_optim.errors import BuildError, GradientError

Tree = Any
"""Arrays in nested dicts, lists and tuples. An `nn.Module` is such a dict."""

Path = tuple[str | int, ...]
"""The keys that lead to a leaf: a string is a dict key, and an integer is a list index."""

Selector = str | Sequence[str] | Callable[[str, mx.array], bool]
"""A glob over dotted paths, a list of globs, or a predicate `(path, array) -> bool`."""

Item = TypeVar("Item")
MAX_DEPTH = 128


def pick(items: Sequence[Item], indices: Iterable[int]) -> list[Item]:
    return list(map(items.__getitem__, indices))


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def undotted(name: str) -> Path:
    """The likeliest path for a dotted name: as in MLX, a number is a list index."""
    return tuple(int(part) if _is_index(part) else part for part in name.split("."))


def _is_index(part: str) -> bool:
    return part.isdecimal() and len(part) < 5 and str(int(part)) == part


def flatten(tree: Tree) -> list[tuple[Path, Any]]:
    """Every leaf with its path."""
    leaves: list[tuple[Path, Any]] = []
    _collect(tree, (), leaves)
    return leaves


def _collect(node: Any, path: Path, leaves: list[tuple[Path, Any]]) -> None:
    if len(path) > MAX_DEPTH:
        raise too_deep(path)
    if isinstance(node, dict):
        for key, child in node.items():
            if type(child) is mx.array:
                leaves.append(((*path, str(key)), child))
            else:
                _collect(child, (*path, str(key)), leaves)
    elif isinstance(node, list | tuple):
        for index, child in enumerate(node):
            _collect(child, (*path, index), leaves)
    else:
        leaves.append((path, node))


def too_deep(path: Path) -> GradientError:
    return GradientError(f"{dotted(path[:8])!r} contains itself, or over {MAX_DEPTH} levels.")


def replace_leaves(tree: Tree, values: Iterable[Any]) -> Tree:
    """A tree like `tree` that holds `values`, given in the order of `flatten`."""
    remaining = iter(values)
    if isinstance(tree, dict):
        return {key: replace_leaves(child, remaining) for key, child in tree.items()}
    if isinstance(tree, list | tuple):
        children = [replace_leaves(child, remaining) for child in tree]
        return type(tree)(*children) if hasattr(tree, "_fields") else type(tree)(children)
    return next(remaining)


def nest(leaves: Iterable[tuple[Path, Any]]) -> Tree:
    """The inverse of `flatten`. As in MLX, `{}` fills the gaps in a list."""
    root: dict[str, Any] = {"": {}}
    for path, value in leaves:
        insert(root, ("", *path), value)
    return root[""]


def insert(tree: Tree, path: Path, value: Any) -> None:
    """Put `value` at `path`, making the containers on the way."""
    node, key = tree, _make_room(tree, path[0])
    for following in path[1:]:
        child = node[key]
        if isinstance(following, int) and not child:
            node[key] = []
        elif isinstance(following, str) and isinstance(child, list):
            node[key] = {str(index): item for index, item in enumerate(child)}
        node = node[key]
        key = _make_room(node, following)
    node[key] = value


def _make_room(node: Any, key: str | int) -> str | int:
    if isinstance(node, dict):
        dict.setdefault(node, str(key), {})  # in a state, a key with dots would find another
        return str(key)
    node.extend({} for _ in range(len(node), int(key) + 1))
    return key


def remove(tree: Tree, path: Path) -> None:
    """Undo `insert`, with the containers that are left empty."""
    parent = look_up(tree, path[:-1])
    if isinstance(parent, list):
        parent[int(path[-1])] = {}
    elif parent is not None:
        parent.pop(str(path[-1]), None)
    if len(path) > 1 and not any(parent or ()):
        remove(tree, path[:-1])


def look_up(tree: Tree, path: Path) -> Any:
    """What `insert` put at `path`, or None."""
    try:
        for key in path:
            tree = tree[int(key)] if type(tree) is list else tree[str(key)]
    except (LookupError, TypeError, ValueError):
        return None
    return tree


def check_selector(selector: Any) -> Selector:
    """The selector in a hashable form."""
    if isinstance(selector, str) or callable(selector):
        return selector  # type: ignore[no-any-return]
    if isinstance(selector, list | tuple) and all(isinstance(glob, str) for glob in selector):
        return tuple(selector)
    raise BuildError(f"A selector is a glob, a list of them or f(path, array), not {selector!r}.")


def selects(selector: Selector, name: str, array: mx.array) -> bool:
    if callable(selector):
        return bool(selector(name, array))
    globs = [selector] if isinstance(selector, str) else selector
    return any(name == glob or fnmatchcase(name, glob) for glob in globs)
