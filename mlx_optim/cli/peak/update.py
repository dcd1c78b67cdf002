"""The optimizer's part of a step, which decides when each gradient is computed and freed.

Generated kernels cannot be exported, but `mx.export_to_dot` lists their nodes, without shapes. So
the update's own temporaries count as empty, except those of single elementwise operations.
"""

import io
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.utils import tree_flatten, tree_unflatten

from mlx_optim.cli.peak.fusion import ELEMENTWISE
from mlx_optim.cli.peak.graph import Array, Node
from mlx_optim.cli.peak.queues import CPU_KERNEL
from mlx_optim.cli.peak.strides import VIEWS
from mlx_optim.cli.tensors import arrays_in
from mlx_optim.quirks.tracing import records_of

# Without shapes, a view can only be modelled as keeping its input alive, like `Depends`.
_KINDS = dict.fromkeys(("Depends", *VIEWS), "Depends") | {
    name: name for name in (CPU_KERNEL, *ELEMENTWISE)
}
_OTHER = "Kernel"


class Applied(NamedTuple):
    old: list[Array]
    """The trained weights, and then the state."""
    new: list[Array]


class Update:
    def __init__(self, optimizer: Any, model: Any, calls: int) -> None:
        """Record the last of `calls` updates. The optimizer and the model are left unusable."""
        self._nodes: list[tuple[str, list[str], list[str]]] = []
        self._old: list[mx.array] = []
        self._new: list[mx.array] = []
        names, weights = zip(*tree_flatten(model.trainable_parameters()))
        model.update(tree_unflatten(list(zip(names, _placeholders(weights)))))
        try:
            for _ in range(calls):
                old, gradients = _arrays_of(model, optimizer), _placeholders(weights)
                optimizer.update(model, tree_unflatten(list(zip(names, gradients))))
        except OverflowError:
            raise
        except Exception:  # the optimizer needs real values, as L-BFGS does
            return
        self._old, self._new = old, _arrays_of(model, optimizer)
        # A final node takes all these arrays as inputs, which reveals their names in the graph.
        *self._nodes, (_, self._names, _) = _nodes_behind(
            mx.depends(mx.array(0), [*gradients, *old, *self._new])
        )

    @property
    def is_in_place(self) -> bool:
        """Only the CPU's generated kernels write over their inputs."""
        is_generated = any(name == CPU_KERNEL for name, _, _ in self._nodes)
        return is_generated and mx.default_device() == mx.cpu

    def applied(self, gradients: list[Array]) -> Applied:
        """Build the update's nodes on these gradients. Arrays written in place count as empty."""
        if not self._new:  # tracing failed, so assume that the update holds every gradient
            return Applied([], Node(_OTHER, list(gradients), [Array((), 0)]).outputs)
        is_in_place, names = self.is_in_place, self._names[1:]
        old, new = (
            [Array(x.shape, 0 if is_in_place else x.itemsize) for x in arrays]
            for arrays in (self._old, self._new)
        )
        given = dict(zip(names, [*gradients, *old]))
        new_names = names[len(gradients) + len(old) :]
        arrays = defaultdict(lambda: Array((), 0), dict(zip(new_names, new)) | given)
        for name, inputs, outputs in self._nodes:
            if given.keys().isdisjoint(outputs):  # skip the nodes of earlier updates
                kind = _KINDS.get(name, _OTHER)
                if kind in ELEMENTWISE and outputs[0] not in arrays:
                    largest = max((arrays[x] for x in inputs), key=lambda x: x.nbytes)
                    arrays[outputs[0]] = Array(largest.shape, largest.itemsize)
                Node(kind, [arrays[x] for x in inputs], [arrays[x] for x in outputs])
        return Applied(old, [arrays[name] for name in new_names])


def add_means(
    order: list[Node], gradients: list[Array], weights: list[Array], sum_bytes: int
) -> tuple[list[Array], list[Array]]:
    """Adds the accumulated sums and the means that replace them to these nodes, and returns both.

    A mean lives from its gradient's last use to its weight's.
    """
    viewed: dict[Array, Array] = {}
    last_user: dict[Array, Node] = {}
    for node in order:
        inputs = [viewed.get(array, array) for array in node.inputs]
        if node.name == "Depends":
            viewed |= zip(node.outputs, inputs)
        elif node.name in (CPU_KERNEL, _OTHER):
            last_user |= dict.fromkeys(inputs, node)
    total = sum(gradient.size for gradient in gradients)
    sums = [Array((sum_bytes * x.size // total,), 1) for x in gradients]
    means = [Array(x.shape, 4 if sum_bytes >= 4 * total else x.itemsize) for x in gradients]
    for gradient, weight, summed, mean in zip(gradients, weights, sums, means):
        if (first := last_user.get(viewed.get(gradient, gradient))) and weight in last_user:
            first.inputs.append(summed)
            first.outputs.append(mean)
            if last_user[weight] is not first:
                last_user[weight].inputs.append(mean)
    return sums, means


def _placeholders(like: Sequence[mx.array]) -> list[mx.array]:
    """Arrays with no data and no way to compute any, so that nothing can be allocated for them."""
    leaked: list[mx.array] = []

    def leak(*tracers: mx.array) -> mx.array:
        leaked.extend(tracers)
        return tracers[0]

    records_of(leak, *like)
    return leaked


def _arrays_of(model: Any, optimizer: Any) -> list[mx.array]:
    return arrays_in([model.trainable_parameters(), optimizer.state])


def _nodes_behind(array: mx.array) -> list[tuple[str, list[str], list[str]]]:
    """List each primitive's name, input names and output names. The one for `array` is last."""
    mx.export_to_dot(dot := io.StringIO(), array)
    return [
        (text.partition('"')[0], re.findall(r'"(\w+)" -> ', text), re.findall(r' -> "(\w+)"', text))
        for text in dot.getvalue().split('[label ="')[1:]
    ]
