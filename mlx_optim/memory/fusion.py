"""Models `mx.compile`: elementwise operations fuse into one kernel, with no temporaries."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from mlx_optim.memory.graph import Array, Node, nodes_behind

ELEMENTWISE = frozenset(
    """Abs Add ArcCos ArcCosh ArcSin ArcSinh ArcTan ArcTan2 ArcTanh AsType BitwiseBinary
    BitwiseInvert Ceil Cos Cosh Divide Equal Erf ErfInv Exp Expm1 Floor Greater GreaterEqual Less
    LessEqual Log Log1p LogAddExp LogicalAnd LogicalNot LogicalOr Maximum Minimum Multiply Negative
    NotEqual Power Remainder Round Select Sigmoid Sign Sin Sinh Sqrt Square Subtract Tan
    Tanh""".split()  # noqa: SIM905
)
_FUSABLE = ELEMENTWISE | {"Broadcast"}
_DEEPEST = 11  # max_compile_depth, in mlx/compile.cpp


def fuse(outputs: list[Array], inputs: Iterable[Array] = ()) -> None:
    """Fuse the graph of one compiled function, in place."""
    nodes, results = nodes_behind(outputs, inputs), set(outputs)
    users: dict[Array, set[Node]] = defaultdict(set)
    for node in nodes:
        for array in node.inputs:
            users[array].add(node)
    unfused = {node for node in nodes if node.name in _FUSABLE}
    for node in reversed(nodes):
        if node.name not in ELEMENTWISE or node not in unfused:
            continue
        kernel = _kernel_ending_in(node, unfused, users, results)
        if len(kernel) > 1:
            unfused.difference_update(kernel)
            edges = [(array, member) for member in kernel for array in member.inputs]
            node.name = "Compiled"
            node.inputs = list(dict.fromkeys(_inputs_of(node, kernel)))
            node.outputs += [x.outputs[0] for x in list(kernel)[1:] if x.outputs[0] in results]
            for output in node.outputs:
                output.node = node
            for array, member in edges:
                users[array].discard(member)
                users[array].add(node)


def _kernel_ending_in(
    last: Node, unfused: set[Node], users: dict[Array, set[Node]], results: set[Array]
) -> dict[Node, None]:
    """Collect the nodes that fuse into `last`: those whose outputs only this kernel uses.

    A result of the function joins if it has the kernel's shape. A broadcast that has other users
    is duplicated.
    """
    kernel, shape = {last: None}, last.outputs[0].shape

    def grow(node: Node, depth: int) -> None:
        for array in node.inputs:
            source = array.node
            if source is None or source in kernel or source not in unfused or depth >= _DEEPEST:
                continue
            if array in results and array.shape != shape:
                continue
            if source.name == "Broadcast" and not users[array] <= kernel.keys():
                source = _repeated(source, users[array] & kernel.keys(), users)
                array = source.outputs[0]
            if users[array] <= kernel.keys():
                kernel[source] = None
                grow(source, depth + 1)

    grow(last, 1)
    return kernel


def _inputs_of(node: Node, kernel: dict[Node, None]) -> Iterator[Array]:
    """The kernel's inputs in MLX's order, which affects the order of evaluation."""
    for array in node.inputs:
        yield from _inputs_of(array.node, kernel) if array.node in kernel else [array]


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
