"""Reads the graph of a function through `mx.export_function`, which evaluates nothing.

MLX cannot export a custom function (so no `mx.checkpoint` either), `mx.contiguous`, or the gradient
of sorted experts. While a function is traced, these have stand-ins with the same shapes.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.utils import tree_map

from mlx_optim.cli.peak.graph import Array, Node, nodes_behind
from mlx_optim.cli.tensors import arrays_in
from mlx_optim.errors import GradientError
from mlx_optim.quirks.tracing import records_of


class _Call(NamedTuple):
    """One call of a custom function: MLX's arrays while it is traced, and ours afterwards.

    Its backward pass is traced at once, from placeholders. Each result is a product with a marker,
    and so is each argument, which shows where MLX's own backward pass enters and leaves the call.
    """

    arguments: list[Any]
    outputs: list[Any]
    results: list[Any]
    result_markers: list[Any]
    result_placeholders: list[Any]
    cotangent_placeholders: list[Any]
    gradient_markers: list[Any]


def trace(
    function: Callable[..., Sequence[mx.array]], inputs: Sequence[mx.array], is_differentiated: bool
) -> list[Array]:
    """The outputs of `function(*inputs)`, as the CPU would compute them."""
    calls: list[_Call] = []

    def with_calls(*tracers: mx.array) -> list[mx.array]:
        outputs = function(*tracers)
        return [*outputs, *(x for call in calls for arrays in call for x in arrays)]

    stand_ins = {
        "custom_function": partial(_CustomFunction, calls, is_differentiated),
        "checkpoint": _checkpoint,
        "contiguous": lambda array, *_, **__: array.flatten().reshape(array.shape),
        "gather_mm": partial(_gather_mm, mx.gather_mm),
    }
    with (
        replaced(mx, stand_ins),
        mx.stream(mx.cpu),
    ):  # some of a GPU's primitives cannot be exported
        exported = _outputs_in(records_of(with_calls, *inputs))
    count = len(exported) - sum(len(arrays) for call in calls for arrays in call)
    rest = iter(exported[count:])
    calls = [_Call(*([next(rest) for _ in arrays] for arrays in call)) for call in calls]
    outputs = _reconnected(exported[:count], calls, nodes_behind(exported))
    _drop_unused_gradients(outputs)
    return outputs


@contextmanager
def replaced(module: Any, functions: dict[str, Any]) -> Iterator[None]:
    originals = {name: getattr(module, name) for name in functions}
    vars(module).update(functions)
    try:
        yield
    finally:
        vars(module).update(originals)


def _outputs_in(records: list[Any]) -> list[Array]:
    named: dict[str, Array] = {}

    def arrays(described: list[Any]) -> list[Array]:
        return [named.setdefault(name, Array(shape, kind.size)) for name, shape, kind in described]

    for record in records:
        if record["type"] == "primitive":
            ends = arrays(record["inputs"]), arrays(record["outputs"])
            Node(record["name"], *ends, record["arguments"])
    return next(arrays(record["outputs"]) for record in records if record["type"] == "outputs")


def _reconnected(outputs: list[Array], calls: list[_Call], nodes: list[Node]) -> list[Array]:
    """Replace the placeholders and markers with the nodes that a real run would have."""
    meant: dict[Array, Array] = {}
    placeholder_of: dict[Array, Array] = {}
    gradient_markers: set[Array] = set()
    for call in calls:
        Node("CustomTransforms", [*call.arguments, *call.outputs], call.results)
        meant |= zip(call.result_placeholders, call.results)
        placeholder_of |= zip(call.result_markers, call.cotangent_placeholders)
        gradient_markers |= set(call.gradient_markers)
        for placeholder in call.cotangent_placeholders:
            placeholder.node = None  # stays None for a result that the loss does not use
    for node in nodes:
        if node.name == "Multiply" and node.outputs[0].node is node:
            for marker, other in (node.inputs, reversed(node.inputs)):
                if marker in placeholder_of:
                    meant[placeholder_of[marker]] = other
                elif marker in gradient_markers and marker.node:
                    meant[node.outputs[0]] = marker.node.inputs[0]

    def resolved(array: Array) -> Array:
        while array in meant:
            array = meant[array]
        return array

    for node in {*nodes, *(x.node for call in calls for x in call.results if x.node)}:
        node.inputs = list(map(resolved, node.inputs))
    return list(map(resolved, outputs))


def _drop_unused_gradients(outputs: list[Array]) -> None:
    """Remove a checkpoint's unused gradients, since MLX computes only the requested ones."""
    nodes = nodes_behind(outputs)
    used = {*outputs, *(array for node in nodes for array in node.inputs)}
    for node in nodes:
        if node.name == "Depends" and node.inputs == node.inputs[: len(node.outputs)] * 2:
            node.inputs = [x for x, output in zip(node.inputs, node.outputs) if output in used] * 2
            node.outputs = [output for output in node.outputs if output in used]


class _CustomFunction:
    def __init__(
        self, calls: list[_Call], is_differentiated: bool, function: Callable[..., Any]
    ) -> None:
        self._calls, self._is_differentiated, self._function = calls, is_differentiated, function
        self._vjp: Callable[..., Any] | None = None

    def vjp(self, function: Callable[..., Any]) -> "_CustomFunction":
        self._vjp = function
        return self

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        returned = self._function(*arguments, **options)
        if self._vjp is None or not self._is_differentiated:
            return returned
        primals, outputs = arrays_in(arguments), arrays_in(returned)
        markers, placeholders, cotangents = (list(map(_marked, outputs)) for _ in range(3))
        try:
            gradients = self._vjp(
                arguments[0] if len(arguments) == 1 else arguments,
                _with_arrays(returned, cotangents),
                _with_arrays(returned, placeholders),
            )
        except (GradientError, ValueError):  # MLX would call the vjp only if it were needed
            gradients = []
        gradient_markers = list(map(_marked, arrays_in(gradients)))
        link = sum(
            (
                (primal * marker.astype(primal.dtype)).sum()
                for primal, marker in zip(primals, gradient_markers)
                if mx.issubdtype(primal.dtype, mx.floating)
            ),
            mx.array(0.0),
        )
        results = [link.astype(marker.dtype) * marker for marker in markers]
        self._calls.append(
            _Call(primals, outputs, results, markers, placeholders, cotangents, gradient_markers)
        )
        return _with_arrays(returned, results)


def _checkpoint(function: Callable[..., Any]) -> Callable[..., Any]:
    """As in MLX, the backward pass runs the function again, and finishes it before going on."""

    def checkpointed(*arguments: Any, **options: Any) -> Any:
        given, returned = (arguments, options), []

        def flat(arrays: list[mx.array]) -> list[mx.array]:
            own_arguments, own_options = _with_arrays(given, arrays)
            returned.append(function(*own_arguments, **own_options))
            return arrays_in(returned[-1])

        def backward(primals: Any, cotangents: Any, outputs: Any) -> Any:
            delayed = list(mx.depends(primals, [*outputs, *cotangents]))
            _, gradients = mx.vjp(lambda *arrays: flat(list(arrays)), delayed, cotangents)
            return list(mx.depends(gradients, gradients))

        custom: Any = mx.custom_function(flat)
        results = custom.vjp(backward)(arrays_in(given))
        return _with_arrays(returned[0], results)

    return checkpointed


def _gather_mm(
    original: Callable[..., mx.array], x: mx.array, weights: mx.array, *rest: Any, **options: Any
) -> mx.array:
    """Replace sorted experts with one expert, which keeps the result's and gradients' sizes."""
    if options.get("sorted_indices") and weights.ndim == 3:
        return x @ weights[:1].squeeze(0)
    return original(x, weights, *rest, **options)


def _marked(array: mx.array) -> mx.array:
    """Return a copy that takes no gradient, and that MLX will not merge with another array."""
    constant = mx.stop_gradient(array)
    return mx.depends([constant], [constant])[0]  # type: ignore[no-any-return]


def _with_arrays(tree: Any, arrays: Sequence[mx.array]) -> Any:
    rest = iter(arrays)
    return tree_map(lambda leaf: next(rest) if isinstance(leaf, mx.array) else leaf, tree)
