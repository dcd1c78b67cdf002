"""Pairs gradients with parameters, and caches the pairing, which rarely changes between steps."""

from collections.abc import Callable, Container, Sequence
from functools import cache, partial
from operator import attrgetter, eq, getitem
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module

from mlx_optim.engine.request import Request
from mlx_optim.errors import GradientError, suggest
from mlx_optim.quirks.private import frozen_names
from mlx_optim.tree import model as models
from mlx_optim.tree.model import ModelIndex, children, index_model
from mlx_optim.tree.paths import Path, Tree, dotted, flatten, pick
from mlx_optim.tree.shards import shardings_of

Write = Callable[[Sequence[mx.array]], None]
"""Puts new values for a request's parameters into the model."""

_FLOATING = frozenset((mx.float32, mx.bfloat16, mx.float16, mx.float64))
_form = attrgetter("shape", "dtype")


def locate(index: ModelIndex, leaves: Sequence[tuple[Path, Any]]) -> list[int | None]:
    """Each gradient's position in the model. Only a None gradient may have none."""
    routes = index.routes()
    positions = [routes.get(path) for path, _ in leaves]
    if None in positions:
        by_name: dict[str, set[int]] = {}
        for path, position in routes.items():
            by_name.setdefault(dotted(path), set()).add(position)
        for at, (path, gradient) in enumerate(leaves):
            if positions[at] is None:
                positions[at] = _by_name(dotted(path), by_name, gradient is not None)
    return positions


def _by_name(name: str, by_name: dict[str, set[int]], required: bool) -> int | None:
    found = by_name.get(name, set())
    if len(found) == 1:
        return next(iter(found))
    if not required:
        return None
    if found:
        raise GradientError(f"Several parameters are spelt {name!r}: nest the gradients instead.")
    raise GradientError(f"The model has no parameter {name!r}. {suggest(name, by_name)}")


def pair(
    index: ModelIndex, leaves: Sequence[tuple[Path, Any]], positions: Sequence[int | None]
) -> tuple[Request, list[int]]:
    """Check the gradients. Returns the request, and the positions of its parameters."""
    models.require_training_weights(index)
    arrays, frozen = index.arrays, index.frozen
    summed: dict[int, mx.array] = {}
    for (path, gradient), position in zip(leaves, positions):
        if gradient is None or position is None or position in frozen:
            continue
        if not is_trainable(path, gradient, arrays[position]):
            continue
        if position in summed:
            if position not in index.aliases.values():
                raise GradientError(f"There are two gradients for {dotted(path)!r}.")
            gradient = summed[position].astype(mx.float32) + gradient
        summed[position] = gradient
    order = sorted(summed)
    paths, parameters = pick(index.paths, order), pick(arrays, order)
    tags = list(map(index.tags.get, order))
    shardings = shardings_of(index) if index.has_shards else {}
    if shardings and len(frozen) == len(arrays):
        raise GradientError(
            "This sharded model has nothing to train. mlx-lm adds no adapters to the layers that "
            "shard() has replaced: add them to the whole model, and use distributed.shard_weights."
        )
    form = (
        tuple(paths),
        tuple(map(_form, parameters)),
        tuple(("mask" in tag, tag.get("optimizer_id")) if tag else None for tag in tags),
        tuple(index.aliases.items()),
        tuple(shardings.items()),
    )
    key = frozenset([form])  # a frozenset caches its hash
    gradients = [summed[at] for at in order]
    request = Request(paths, gradients, parameters, tags, lambda: index, key, shardings=shardings)
    return request, order


def is_trainable(path: Path, gradient: Any, parameter: mx.array) -> bool:
    """Check one gradient. Integer and empty parameters are valid, and are left alone."""
    if not isinstance(gradient, mx.array):
        raise GradientError(
            f"The gradient for {dotted(path)!r} is a {type(gradient).__name__}, not an mx.array."
        )
    shape = parameter.shape
    if gradient.shape != shape:
        raise GradientError(
            f"The gradient for {dotted(path)!r} has shape {gradient.shape}, "
            f"but the parameter has shape {shape}."
        )
    floating = parameter.dtype in _FLOATING
    if gradient.dtype == mx.complex64 or (not floating and parameter.dtype == mx.complex64):
        raise GradientError(
            f"{dotted(path)!r} or its gradient is complex. "
            "Keep its real and imaginary parts as two real parameters."
        )
    return floating and 0 not in shape


class Pairer:
    """Pairs a model with its gradients, reusing the last pairing while their structure holds."""

    def __init__(self) -> None:
        self._again: Callable[[Tree, Tree], tuple[Request, Write] | None] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Pairer, ()

    def __call__(self, model: Tree, gradients: Tree) -> tuple[Request, Write]:
        if self._again and not models.SWAPPED and (paired := self._again(model, gradients)):
            return paired
        if isinstance(gradients, Module) and not isinstance(model, Module):
            raise GradientError("The gradients are a model. The order is update(model, gradients).")
        if isinstance(gradients, tuple) and isinstance(model, Module):
            raise GradientError(
                "The gradients are a tuple. Unpack it, as in `gradients, norm = ...`."
            )
        index, leaves = index_model(model), flatten(gradients)
        located = locate(index, leaves)
        request, positions = pair(index, leaves, located)
        index.require_writable(positions)
        given = {at: leaf for at, leaf in zip(located, leaves) if leaf[1] is not None}
        is_plain = all(isinstance(g, mx.array) and g.itemsize < 8 for _, g in given.values())
        has_tags = (models.TAGS in module for module in index.modules.values())
        if is_plain and not index.aliases and not any(has_tags):
            sources = {index.paths[at]: path for at, (path, _) in given.items() if at is not None}
            self._again = _shortcut(model, gradients, sources, request)
        return request, partial(index.write, positions)


def _shortcut(
    model: Tree, gradients: Tree, sources: dict[Path, Path], first: Request
) -> Callable[[Tree, Tree], tuple[Request, Write] | None]:
    """Return a function that repeats this pairing. `sources` maps parameter to gradient paths."""
    paths, key, shardings = first.paths, first.key, first.shardings
    on_the_way = {path[:end] for path in sources for end in range(1, len(path) + 1)}
    in_model = _TreeLayout(model, _form, on_the_way)
    # A gradient may have any dtype but complex64. Its item size reveals that, and is faster to read
    # than its dtype.
    in_gradients = _TreeLayout(gradients, attrgetter("shape", "itemsize"))
    parameters = [in_model.numbers[path] for path in paths]
    paired = [in_gradients.numbers[sources[path]] for path in paths]
    containers, names = pick(in_model.parents, parameters), pick(in_model.keys, parameters)
    tags: list[Any] = [None] * len(paths)

    def again(model: Tree, gradients: Tree) -> tuple[Request, Write] | None:
        nodes, given = in_model.nodes_of(model), in_gradients.nodes_of(gradients)
        if nodes is None or given is None:
            return None
        index = cache(partial(index_model, model))
        request = Request(paths, pick(given, paired), pick(nodes, parameters), tags, index, key)
        request.shardings = shardings
        return request, partial(_write, pick(nodes, containers), names)

    return again


def _write(containers: list[Any], keys: list[Any], arrays: Sequence[mx.array]) -> None:
    for container, key, array in zip(containers, keys, arrays):
        container[key] = array


class _TreeLayout:
    """The parent and key of each node of a tree, for lookups several times faster than a walk.

    It records the nodes' types, sizes, sharing and freezing, but keeps no reference to them.
    """

    def __init__(
        self, tree: Tree, form: Callable[[Any], Any], only: Container[Path] | None = None
    ) -> None:
        nodes, self.parents = [tree], [0]
        paths: list[Path] = [()]
        self.keys: list[Any] = [None]
        for number, node in enumerate(nodes):
            for key, child in children(node) if isinstance(node, dict | list | tuple) else ():
                path = (*paths[number], str(key) if isinstance(node, dict) else key)
                if only is None or path in only:
                    nodes.append(child)
                    paths.append(path)
                    self.parents.append(number)
                    self.keys.append(key)
        self.numbers = dict(zip(paths, range(len(paths))))
        self._arrays, self._containers, self._modules = (
            [number for number, node in enumerate(nodes) if isinstance(node, kind)]
            for kind in (mx.array, dict | list | tuple, Module)
        )
        self._types, self._sizes = list(map(type, nodes)), self._measure(nodes)
        self._form, self._forms = form, list(map(form, pick(nodes, self._arrays)))
        self._frozen = list(map(set, map(frozen_names, pick(nodes, self._modules))))

    def _measure(self, nodes: list[Any]) -> object:
        containers = pick(nodes, self._containers)
        return list(map(len, containers)), len(set(map(id, containers)))

    def nodes_of(self, tree: Tree) -> list[Any] | None:
        """Return the nodes of `tree` by number, or None if it differs from the recorded layout."""
        nodes = [tree]
        at = nodes.__getitem__
        try:  # a parent comes before its children, so it is in the list when they look for it
            nodes.extend(map(getitem, map(at, self.parents[1:]), self.keys[1:]))
        except (LookupError, TypeError, ValueError):
            return None
        is_alike = (
            list(map(type, nodes)) == self._types
            and self._measure(nodes) == self._sizes
            and all(map(eq, map(self._form, map(at, self._arrays)), self._forms))
            and list(map(frozen_names, map(at, self._modules))) == self._frozen
        )
        return nodes if is_alike else None
