"""The order in which `mx.eval` runs a graph, after `eval_impl` in mlx/transforms.cpp."""

from collections import Counter, deque

from mlx_optim.cli.peak.graph import Array, Node, nodes_behind

_WIDEST = 20  # MLX_BFS_MAX_WIDTH


def evaluation_order(outputs: list[Array]) -> list[Node]:
    """MLX searches breadth first from the outputs, up to a width, and runs that in reverse."""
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
