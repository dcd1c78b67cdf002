"""Reads the graph of a function through `mx.export_function`, which evaluates nothing.

MLX cannot export a custom function (so no `mx.checkpoint` either), `mx.contiguous`, the gradient of
sorted experts, or Metal's fused primitives. In a trace these have stand-ins with the same shapes.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.nn import losses
from mlx.utils import tree_map

from mlx_optim.errors import GradientError
from mlx_optim.memory import metal, queues
from mlx_optim.memory.graph import Array, Node, nodes_behind, without_collection
from mlx_optim.quirks.capture import Rollback
from mlx_optim.quirks.tracing import records_of, tracing_on_cpu
from mlx_optim.training import cross_entropy
from mlx_optim.tree.arrays import arrays_in
from mlx_optim.tree.model import ModelIndex, index_model
from mlx_optim.tree.paths import Tree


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
    """The outputs of `function(*inputs)`, as the device would compute them."""
    is_for_metal = queues.is_for_metal()
    calls: list[_Call] = []
    kernels: list[tuple[str, list[Any], list[Any]]] = []

    def kernel(name: str, inputs: Sequence[mx.array], forms: Sequence[mx.array]) -> list[mx.array]:
        outputs = [_marked(mx.zeros(x.shape, x.dtype)) for x in forms]
        kernels.append((name, list(inputs), outputs))
        return list(outputs)

    def with_noted(*tracers: mx.array) -> list[mx.array]:
        return [*function(*tracers), *arrays_in([calls, kernels])]

    stand_ins = {
        "custom_function": partial(_CustomFunction, calls, is_differentiated),
        "checkpoint": _checkpoint,
        "contiguous": lambda array, *_, **__: array.flatten().reshape(array.shape),
        "gather_mm": partial(_gather_mm, mx.gather_mm),
    }
    # Some of a GPU's primitives cannot be exported.
    with replaced(mx, stand_ins), tracing_on_cpu(), ExitStack() as stack:
        if is_for_metal:
            stack.enter_context(replaced(mx.fast, metal.stand_ins(kernel, is_differentiated)))
            as_on_gpu = ModuleType(mx.__name__)
            vars(as_on_gpu).update(vars(mx), default_device=lambda: mx.gpu)
            for module in (losses, cross_entropy):  # they choose their kernel by the device
                stack.enter_context(replaced(module, {"mx": as_on_gpu}))
        try:
            arrays = _outputs_in(records_of(with_noted, *inputs))
        except ValueError as error:
            if "CustomTransforms" not in str(error):
                raise
            raise ValueError(
                "A function that mx.checkpoint or mx.custom_function wrapped beforehand cannot be "
                "planned. Wrap it where it is called, as in `mx.checkpoint(f)(x)`."
            ) from None
    count = len(arrays) - len(arrays_in([calls, kernels]))
    calls, kernels = with_arrays([calls, kernels], arrays[count:])
    for name, kernel_inputs, kernel_outputs in kernels:
        Node(name, kernel_inputs, kernel_outputs)
    outputs = _reconnected(arrays[:count], calls, nodes_behind(arrays))
    _drop_unused_gradients(outputs)
    return outputs


def exported(tree: Any) -> Any:
    """The tree, with a copy of each lazy array's graph in that array's place."""
    return with_arrays(tree, _outputs_in(records_of(lambda _: arrays_in(tree), mx.array(0))))


@contextmanager
def replaced(owner: Any, functions: dict[str, Any]) -> Iterator[None]:
    with ExitStack() as undo:
        for name, function in functions.items():
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, function)
        yield


@contextmanager
def undoing_changes_to(model: Tree) -> Iterator[None]:
    """Restore the model and the random state on exit."""
    mx.eval(mx.random.state)  # or a graph would include every key drawn so far
    rollback = Rollback([model, *map(vars, index_model(model).modules.values())])
    try:
        with without_collection():
            yield
    finally:
        rollback()


def writable(index: ModelIndex) -> list[int]:
    """The positions of the arrays that can be replaced."""
    return [at for at, (owner, _) in enumerate(index.places) if not isinstance(owner, tuple)]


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
                with_arrays(returned, cotangents),
                with_arrays(returned, placeholders),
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
        return with_arrays(returned, results)


def _checkpoint(function: Callable[..., Any]) -> Callable[..., Any]:
    """As in MLX, the backward pass runs the function again, and finishes it before going on."""

    def checkpointed(*arguments: Any, **options: Any) -> Any:
        given, returned = (arguments, options), []

        def flat(arrays: list[mx.array]) -> list[mx.array]:
            own_arguments, own_options = with_arrays(given, arrays)
            returned.append(function(*own_arguments, **own_options))
            return arrays_in(returned[-1])

        def backward(primals: Any, cotangents: Any, outputs: Any) -> Any:
            delayed = list(mx.depends(primals, [*outputs, *cotangents]))
            _, gradients = mx.vjp(lambda *arrays: flat(list(arrays)), delayed, cotangents)
            return list(mx.depends(gradients, gradients))

        custom: Any = mx.custom_function(flat)
        results = custom.vjp(backward)(arrays_in(given))
        return with_arrays(returned[0], results)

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


def with_arrays(tree: Any, arrays: Sequence[mx.array | Array]) -> Any:
    rest = iter(arrays)
    return tree_map(lambda leaf: next(rest) if isinstance(leaf, mx.array) else leaf, tree)
