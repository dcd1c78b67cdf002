"""Recognises a tree that has been seen before, without a Python loop over its nodes."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import attrgetter, eq, getitem, itemgetter
from typing import Any, TypeVar

import mlx.core as mx
from mlx.nn.layers.base import Module

from mlx_optim.quirks.private import frozen_names
from mlx_optim.tree.model import children
from mlx_optim.tree.paths import Tree

Item = TypeVar("Item")

_form = attrgetter("shape", "dtype")


def pick(items: Sequence[Item], indices: Iterable[int]) -> list[Item]:
    return list(map(items.__getitem__, indices))


def picker(indices: Sequence[int]) -> Callable[[Sequence[Item]], list[Item]]:
    """`pick`, for indices that are used in every step."""
    if len(indices) < 2:
        return partial(pick, indices=indices)
    getter = itemgetter(*indices)
    return lambda items: list(getter(items))


class Outline:
    """A tree's keys, types, shapes, dtypes, sharing and freezing. It holds none of the tree.

    Nodes are numbered depth first. `arrays` has the numbers of the arrays, which for a model are
    in the order of `survey`, and for gradients in the order of `flatten`.
    """

    def __init__(self, tree: Tree, *, is_model: bool) -> None:
        self._is_model = is_model
        self._parents: list[int] = []
        self._keys: list[Any] = []
        self._containers: list[int] = []
        self._modules: list[int] = []
        self.arrays: list[int] = []
        nodes: list[Any] = []
        self._number(tree, nodes, in_module=False)
        holders = sorted({self.place(node)[0] for node in self.arrays}) if is_model else []
        self._pick_holders, self._pick_modules = picker(holders), picker(self._modules)
        self._pick_containers, self.pick_arrays = picker(self._containers), picker(self.arrays)
        self._types = list(map(type, nodes))
        self._frozen = list(map(set, map(frozen_names, self._pick_modules(nodes))))
        self._forms = list(map(_form, self.pick_arrays(nodes)))
        self._sizes = self._measure(nodes)

    def _number(self, node: Any, nodes: list[Any], in_module: bool) -> None:
        number = len(nodes)
        nodes.append(node)
        if isinstance(node, mx.array):
            self.arrays.append(number)
        elif isinstance(node, dict | list) or (isinstance(node, tuple) and not in_module):
            self._containers.append(number)
            if is_module := self._is_model and isinstance(node, Module):
                self._modules.append(number)
            for key, child in children(node):
                self._parents.append(number)
                self._keys.append(key)
                self._number(child, nodes, in_module or is_module)

    def place(self, node: int) -> tuple[int, Any]:
        """The number of a node's container, and its key there."""
        return self._parents[node - 1], self._keys[node - 1]

    def _measure(self, nodes: list[Any]) -> object:
        lengths = list(map(len, self._pick_containers(nodes)))
        return lengths, len(set(map(id, self._pick_holders(nodes))))

    def follow(self, tree: Tree) -> list[Any] | None:
        """The nodes of `tree` by number, or None if it has another outline."""
        nodes = [tree]
        try:
            # A parent comes before its children, so it is in the list when they look for it.
            nodes.extend(map(getitem, map(nodes.__getitem__, self._parents), self._keys))
        except (LookupError, TypeError, ValueError):
            return None
        is_alike = (
            list(map(type, nodes)) == self._types
            and self._measure(nodes) == self._sizes
            and all(map(eq, map(_form, self.pick_arrays(nodes)), self._forms))
            and list(map(frozen_names, self._pick_modules(nodes))) == self._frozen
        )
        return nodes if is_alike else None
