"""Models `mx.compile`: elementwise operations fuse into one kernel, with no temporaries."""

from collections import defaultdict

from mlx_optim.cli.peak.graph import Array, Node, nodes_behind

ELEMENTWISE = frozenset(
    """Abs Add ArcCos ArcCosh ArcSin ArcSinh ArcTan ArcTan2 ArcTanh AsType BitwiseBinary
    BitwiseInvert Ceil Cos Cosh Divide Equal Erf ErfInv Exp Expm1 Floor Greater GreaterEqual Less
    LessEqual Log Log1p LogAddExp LogicalAnd LogicalNot LogicalOr Maximum Minimum Multiply Negative
    NotEqual Power Remainder Round Select Sigmoid Sign Sin Sinh Sqrt Square Subtract Tan
    Tanh""".split()  # noqa: SIM905
)
_FUSABLE = ELEMENTWISE | {"Broadcast"}
_DEEPEST = 11  # max_compile_depth, in mlx/compile.cpp


def fuse(outputs: list[Array]) -> None:
    """Fuse the graph that computes `outputs`, in place."""
    nodes = nodes_behind(outputs)
    users: dict[Array, set[Node]] = defaultdict(set)
    for node in [*nodes, Node("Outputs", outputs, [])]:
        for array in node.inputs:
            users[array].add(node)
    absorbed: set[Node] = set()
    for node in reversed(nodes):
        if node.name not in ELEMENTWISE or node in absorbed:
            continue
        kernel = _kernel_ending_in(node, users)
        if len(kernel) > 1:
            absorbed.update(kernel)
            edges = [(array, member) for member in reversed(kernel) for array in member.inputs]
            node.name = "Compiled"
            node.inputs = list(dict.fromkeys(x for x, _ in edges if x.node not in kernel))
            for array, member in edges:
                users[array].discard(member)
                users[array].add(node)


def _kernel_ending_in(last: Node, users: dict[Array, set[Node]]) -> dict[Node, None]:
    """Collect the nodes that fuse into `last`: those whose results only this kernel uses.

    A broadcast that has other users is duplicated.
    """
    kernel = {last: None}

    def grow(node: Node, depth: int) -> None:
        for array in node.inputs:
            source = array.node
            if source is None or source in kernel or depth >= _DEEPEST:
                continue
            if source.name == "Broadcast" and not users[array] <= kernel.keys():
                source = _repeated(source, users[array] & kernel.keys(), users)
                array = source.outputs[0]
            if source.name in _FUSABLE and users[array] <= kernel.keys():
                kernel[source] = None
                grow(source, depth + 1)

    grow(last, 1)
    return kernel


def _repeated(broadcast: Node, takers: set[Node], users: dict[Array, set[Node]]) -> Node:
    """Duplicate the broadcast, and make `takers` read the copy."""
    (old,), (source,) = broadcast.outputs, broadcast.inputs
    new = Array(old.shape, old.itemsize)
    copy = Node(broadcast.name, [source], [new])
    for taker in takers:
        taker.inputs[:] = [new if array is old else array for array in taker.inputs]
    users[old] -= takers
    users[new] = takers
    users[source].add(copy)
    return copy
