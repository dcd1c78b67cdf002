"""Where a model keeps its parameters, and which of them are frozen, shared or tagged."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import mlx.core as mx
from mlx.nn.layers import distributed
from mlx.nn.layers.base import Module

from mlx_optim.errors import GradientError
from mlx_optim.quirks.private import frozen_names
from mlx_optim.tree.paths import MAX_DEPTH, Path, Selector, Tree, dotted, selects, too_deep

TAGS = "_optim"
"""A module's key for `{local name: tag}`. MLX captures it as state, but never as a parameter."""

Tag = dict[str, Any]
"""Any of `mask` (true is frozen), `values` (what was frozen) and `optimizer_id`."""

SHARDS = "_optim_shards"
"""A module's attribute for `{local name: Sharding}`, unless its class implies the sharding."""

BY_OUTPUT = (distributed.AllToShardedLinear, distributed.QuantizedAllToShardedLinear)
BY_INPUT = (distributed.ShardedToAllLinear, distributed.QuantizedShardedToAllLinear)
_SHARDED_LAYERS = (*BY_OUTPUT, *BY_INPUT, distributed.FullyShardedModule)

SWAPPED: list[int] = []
"""The ids of the containers that `swapped` has changed for now."""


@dataclass
class ModelIndex:
    """A model's arrays in the model's order. An array that two paths reach is listed once."""

    paths: list[Path] = field(default_factory=list)
    arrays: list[mx.array] = field(default_factory=list)
    places: list[tuple[Any, Any]] = field(default_factory=list)  # (container, key)
    owners: list[tuple[Any, int] | None] = field(default_factory=list)  # (module, its depth)
    frozen: set[int] = field(default_factory=set)
    tags: dict[int, Tag] = field(default_factory=dict)
    aliases: dict[Path, int] = field(default_factory=dict)
    modules: dict[Path, Any] = field(default_factory=dict)
    has_shards: bool = False

    def routes(self) -> dict[Path, int]:
        """Every path, aliases included, with the position of its array."""
        routes = dict(zip(self.paths, range(len(self.paths))))
        if len(routes) < len(self.paths):
            twice = next(path for i, path in enumerate(self.paths) if routes[path] != i)
            raise GradientError(f"Two keys of the model are both spelt {dotted(twice)!r}.")
        return routes | self.aliases if self.aliases else routes

    @cached_property
    def has_ambiguous_names(self) -> bool:
        """Whether two paths have one dotted spelling, as `{"a.b": x, "a": {"b": y}}` has."""
        return len(set(map(dotted, self.paths))) < len(self.paths)

    def owner(self, position: int) -> tuple[Any, str] | None:
        """The nearest module around an array, and the array's name within it."""
        if (owner := self.owners[position]) is None:
            return None
        return owner[0], dotted(self.paths[position][owner[1] :])

    def require_writable(self, positions: list[int]) -> None:
        for position in positions:
            if isinstance(self.places[position][0], tuple):
                name = dotted(self.paths[position])
                raise GradientError(f"{name!r} is in a tuple. Use a list, or `apply_gradients`.")

    def restore_arrays(self) -> None:
        """Undo whatever has replaced the model's arrays since it was indexed."""
        for (container, key), array in zip(self.places, self.arrays):
            if container[key] is not array:
                container[key] = array

    def write(self, positions: list[int], arrays: Sequence[mx.array]) -> None:
        places = self.places
        for position, array in zip(positions, arrays):
            container, key = places[position]
            container[key] = array


def children(node: Any) -> Iterable[tuple[Any, Any]]:
    """What a container holds, by key. As in MLX, a module's private entries are left out."""
    if isinstance(node, Module):
        return [item for item in node.items() if not item[0].startswith("_")]
    return node.items() if isinstance(node, dict) else enumerate(node)


def index_model(model: Tree) -> ModelIndex:
    """Walk a module, a dict or a list."""
    if not isinstance(model, dict | list | tuple):
        raise GradientError(f"A model is an nn.Module, a dict or a list, not {type(model)}.")
    index = ModelIndex()
    paths, arrays, places, owners = index.paths, index.arrays, index.places, index.owners
    seen: dict[int, tuple[Path, int, int]] = {}
    tuples: list[tuple[Any, Path]] = []

    def visit(node: Any, path: Path, owner: Any, frozen: bool) -> None:
        if len(path) > MAX_DEPTH:
            raise too_deep(path)
        if id(node) in seen:
            return _add_aliases(index, path, *seen[id(node)])
        start, is_dict, is_module = len(paths), isinstance(node, dict), isinstance(node, Module)
        if is_module:
            owner = (node, len(path))
            index.modules[path] = node
            index.has_shards |= isinstance(node, _SHARDED_LAYERS) or SHARDS in vars(node)
        no_grad, tags = (frozen_names(owner[0]), owner[0].get(TAGS)) if owner else (None, None)
        for key, child in children(node):
            here = (*path, str(key) if is_dict else key)
            name = key if is_module or not (no_grad or tags) else dotted(here[owner[1] :])
            held = frozen or bool(no_grad and name in no_grad)
            if isinstance(child, mx.array):
                if held:
                    index.frozen.add(len(paths))
                if tags and name in tags:
                    index.tags[len(paths)] = tags[name]
                paths.append(here)
                arrays.append(child)
                places.append((node, key))
                owners.append(owner)
            elif isinstance(child, tuple) and owner:
                if any(isinstance(item, dict | list | tuple) for item in child):
                    tuples.append((child, here))
            elif isinstance(child, dict | list | tuple):
                visit(child, here, owner, held)
        if not isinstance(node, tuple):
            seen[id(node)] = (path, start, len(paths))

    visit(model, (), None, False)
    visit = None  # type: ignore[assignment]  # a cycle through it would keep old arrays alive
    # To MLX a module's tuple holds no parameters, but the modules in it have frozen sets to save.
    for inner, path in tuples:
        modules = index_model(inner).modules
        index.modules |= {path + rest: module for rest, module in modules.items()}
    return index


def spellings(path: Path, model: ModelIndex) -> list[str]:
    """A parameter's dotted name, and any others by which the model reaches it."""
    if not (model.aliases or model.has_shards):
        return [dotted(path)]
    others = (alias for alias, position in model.aliases.items() if model.paths[position] == path)
    return list(dict.fromkeys(map(dotted, [path, *others, unsharded_path(path, model)])))


def unsharded_path(path: Path, model: ModelIndex) -> Path:
    """The path without the steps that MLX's `fully_shard` has put into it."""
    wrappers = (model.modules.get(path[:depth]) for depth in range(len(path)))
    steps = zip(path, wrappers)
    return tuple(x for x, inside in steps if not isinstance(inside, distributed.FullyShardedModule))


def unmatched_selector_message(selectors: Iterable[Selector], model: ModelIndex) -> str | None:
    """A message about the first glob or predicate that matches nothing, if there is one."""
    named = {dotted(path): model.arrays[position] for path, position in model.routes().items()}
    if model.has_shards:
        named |= {dotted(unsharded_path(p, model)): x for p, x in zip(model.paths, model.arrays)}
    for selector in selectors:
        for each in selector if isinstance(selector, tuple) and selector else [selector]:
            if not any(selects(each, name, array) for name, array in named.items()):
                some = ", ".join(list(named)[:8]) + ", ..." * (len(named) > 8)
                return f"The selector {each!r} matches no parameter. The paths are: {some}"
    return None


def warn_of_unmatched(option: str, selectors: Iterable[Selector], model: ModelIndex) -> None:
    if message := unmatched_selector_message(selectors, model):
        warnings.warn(f"{option}: {message}", stacklevel=3)


@contextmanager
def swapped(index: ModelIndex, values: Mapping[int, mx.array]) -> Iterator[None]:
    """Put other values in the model for a while. The model cannot be updated meanwhile."""
    positions = list(values)
    index.require_writable(positions)
    marks = [id(index.places[i][0]) for i in positions]
    index.write(positions, [values[i].astype(index.arrays[i].dtype) for i in positions])
    SWAPPED.extend(marks)
    try:
        yield
    finally:
        index.write(positions, [index.arrays[i] for i in positions])
        for mark in marks:
            SWAPPED.remove(mark)


def require_training_weights(index: ModelIndex) -> None:
    marks = set(SWAPPED)
    if marks and any(id(container) in marks for container, _ in index.places):
        raise GradientError("The model holds its averaged weights. Update it after the `with`.")


def _add_aliases(index: ModelIndex, path: Path, first: Path, start: int, end: int) -> None:
    depth = len(first)
    inside = [(index.paths[position], position) for position in range(start, end)]
    inside += [item for item in index.aliases.items() if item[0][:depth] == first]
    index.aliases.update({path + known[depth:]: position for known, position in inside})
