"""A copy of a lazy graph that has its shapes and no data."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False, slots=True)
class Array:
    shape: tuple[int, ...]
    itemsize: int
    node: "Node | None" = None
    """The node that computes this array, or None if the array already exists."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize


@dataclass(eq=False, slots=True)
class Node:
    """One of MLX's primitives, under its name in MLX."""

    name: str
    inputs: list[Array]
    outputs: list[Array]
    arguments: list[Any] = field(default_factory=list)

    def __post_init__(self) -> None:
        for output in self.outputs:
            output.node = self


def nodes_behind(arrays: Iterable[Array]) -> list[Node]:
    """Return the nodes that the arrays depend on, depth first, each after its inputs."""
    nodes, seen = [], set()
    stack = [(Node("", [], []), iter(arrays))]
    while stack:
        for array in stack[-1][1]:
            if array.node is not None and array.node not in seen:
                seen.add(array.node)
                stack.append((array.node, iter(array.node.inputs)))
                break
        else:
            nodes.append(stack.pop()[0])
    return nodes[:-1]
