"""The optimizer's part of a step, which decides when each gradient is computed and freed.

Generated kernels cannot be exported, but `mx.export_to_dot` lists their nodes, without shapes. So
the update's own temporaries count as empty.
"""

import io
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.utils import tree_flatten, tree_unflatten

from mlx_optim.cli.lora import model as models
from mlx_optim.cli.lora.memory.graph import Array, Node
from mlx_optim.cli.lora.memory.strides import VIEWS
from mlx_optim.quirks.export import records_of

_DOT = re.compile(r'\{ \d+ \[label ="(?P<name>[^"]*)|"(?P<input>\w+)" -> |\d+ -> "(?P<output>\w+)"')


class Applied(NamedTuple):
    old: list[Array]
    """The trained weights, and then the state."""
    new: list[Array]


class Update:
    def __init__(self, optimizer: Any, model: Any, calls: int) -> None:
        """Records the last of so many updates. It spoils both the optimizer and the model."""
        self._dot = io.StringIO()
        self._old: list[mx.array] = []
        self._new: list[mx.array] = []
        names, weights = zip(*models.trainable(model).items())
        model.update(tree_unflatten(list(zip(names, _placeholders(weights)))))
        try:
            for _ in range(calls):
                old, gradients = _arrays_of(model, optimizer), _placeholders(weights)
                optimizer.update(model, tree_unflatten(list(zip(names, gradients))))
        except (RuntimeError, ValueError, TypeError):  # it needs their values, as L-BFGS does
            return
        self._old, self._new = old, _arrays_of(model, optimizer)
        named = _named("new", self._new) | _named("old", old) | _named("gradient", gradients)
        mx.export_to_dot(self._dot, **named)

    def applied(self, gradients: list[Array], is_in_place: bool) -> Applied:
        """The update's nodes, on these gradients. What is written in place counts as empty too."""
        if not self._new:  # then suppose that it holds every gradient
            return Applied([], Node("Kernel", list(gradients), [Array((), 0)]).outputs)
        old, new = (
            [Array(x.shape, 0 if is_in_place else x.itemsize) for x in arrays]
            for arrays in (self._old, self._new)
        )
        given = _named("old", old) | _named("gradient", gradients)
        arrays, node = given | _named("new", new), Node("", [], [])
        for match in _DOT.finditer(self._dot.getvalue()):
            if name := match["name"]:
                node = Node("Depends" if name in {"Depends", *VIEWS} else "Kernel", [], [])
            elif name := match["input"]:
                node.inputs.append(arrays.setdefault(name, Array((), 0)))
            elif (name := match["output"]) not in given:  # or an earlier update computed it
                node.outputs.append(arrays.setdefault(name, Array((), 0)))
                arrays[name].node = node
        return Applied(old, new)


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
        elif node.name == "Kernel":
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
    leaves = dict(tree_flatten([model.trainable_parameters(), optimizer.state])).values()
    return [leaf for leaf in leaves if isinstance(leaf, mx.array)]


def _named(prefix: str, arrays: Sequence[Any]) -> dict[str, Any]:
    return {f"{prefix}_{index}": array for index, array in enumerate(arrays)}
