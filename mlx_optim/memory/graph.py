"""A copy of a lazy graph that has its shapes and no data."""

import gc
import math
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

_WIDEST = 20  # MLX_BFS_MAX_WIDTH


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


def nodes_behind(arrays: Iterable[Array], up_to: Iterable[Array] = ()) -> list[Node]:
    """Return the nodes that the arrays depend on, depth first, each after its inputs."""
    nodes, seen = [], {array.node for array in up_to}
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


def evaluation_order(outputs: list[Array]) -> list[Node]:
    """As MLX's `eval_impl`: search breadth first from the outputs, up to a width, and reverse."""
    root = Node("Synchronizer", outputs, [])
    uses = Counter(x.node for node in [root, *nodes_behind(outputs)] for x in node.inputs)
    tape: list[Node] = []
    waiting, postponed = deque([root]), list[tuple[Node, int]]()
    while waiting or postponed:
        node, first = (waiting.popleft(), 0) if waiting else postponed.pop()
        for index in range(first, len(node.inputs)):
            if (source := node.inputs[index].node) is None:
                continue
            if len(waiting) >= _WIDEST:
                postponed.append((node, index))
                break
            uses[source] -= 1
            if not uses[source]:
                tape.append(source)
                waiting.append(source)
    return tape[::-1]


def copied(outputs: list[Array], inputs: dict[Array, Array]) -> list[Array]:
    """Copy the graph of `outputs`, with other arrays in the place of some of its inputs."""
    copies = dict(inputs)
    for node in nodes_behind(outputs):
        new = [Array(x.shape, x.itemsize) for x in node.outputs]
        Node(node.name, [copies.get(x, x) for x in node.inputs], new, node.arguments)
        copies |= zip(node.outputs, new)
    return [copies.get(x, x) for x in outputs]


@contextmanager
def without_collection() -> Iterator[None]:
    """Pause the garbage collector, which would scan the many new nodes repeatedly."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
