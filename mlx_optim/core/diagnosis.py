"""What `diagnose` reports: the sizes in an update that is proposed and never committed."""

import copy
import inspect
import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import mlx.core as mx
from mlx.utils import tree_flatten

from mlx_optim.engine.pairing import locate, pair
from mlx_optim.engine.request import Request
from mlx_optim.kernels import batches, global_norm
from mlx_optim.precision.residual import HALF, remainder
from mlx_optim.quirks.random import same_random_state
from mlx_optim.quirks.tracing import after, is_transforming
from mlx_optim.tree.model import index_model
from mlx_optim.tree.paths import Tree, dotted, flatten

if TYPE_CHECKING:
    from mlx_optim.core.updatable import Updatable

_Measure = Callable[..., mx.array]
_Inputs = list[list[mx.array]]


class Diagnosis(NamedTuple):
    """One parameter's sizes, as lazy scalars."""

    weight_rms: mx.array
    gradient_rms: mx.array
    """The RMS of the gradient as given, before any transform."""
    update_rms: mx.array
    """The RMS of the weights' change, decay included. It is 0 if the guard would skip the step."""
    nonfinite: mx.array
    """How many of the gradient's values are NaN or infinite."""


def diagnose(optimizer: "Updatable", model: Tree, gradients: Tree) -> dict[str, Diagnosis]:
    index, leaves = index_model(model), flatten(gradients)
    request, _ = pair(index, leaves, locate(index, leaves))
    trial = _without_accumulation(optimizer)
    request = trial._with_shardings(request)
    weights = request.parameters
    if _rounding_would_hide_updates(optimizer):
        weights = [p.astype(mx.float32) if p.dtype in HALF else p for p in weights]
    # A user's transform or `apply_single` may draw random numbers.
    with nullcontext() if is_transforming() else same_random_state():
        proposal = trial._propose(replace(request, parameters=weights))
    trial._launch()
    inputs = []
    for path, old, new in zip(request.paths, request.parameters, proposal.parameters):
        arrays = old, new, proposal.residual(path, old=True), proposal.residual(path)
        inputs.append([array for array in arrays if array is not None])
    return report(request, lambda *arrays: rms(_change(*arrays)), inputs)


def report(request: Request, update_rms: _Measure, inputs: _Inputs) -> dict[str, Diagnosis]:
    """Build each parameter's `Diagnosis`. `update_rms` is called with that parameter's `inputs`."""
    kinds = [(parameter.shape, parameter.dtype) for parameter in request.parameters]
    order = [at for _, batch in batches(kinds, request.parameters) for at in reversed(batch)]
    weights, gradients = [[x] for x in request.parameters], [[x] for x in request.gradients]
    columns = (
        _one_at_a_time(rms, weights, order),
        _one_at_a_time(rms, gradients, order),
        _one_at_a_time(update_rms, inputs, order),
        _one_at_a_time(_count_nonfinite, gradients, order),
    )
    diagnoses = {}
    for path, *row in zip(request.paths, *columns):
        if sharding := request.shardings.get(path):
            *sizes, nonfinite = map(sharding.of_all_ranks, row)
            row = [*map(rms, sizes), nonfinite.sum()]
        diagnoses[dotted(path)] = Diagnosis(*row)
    return diagnoses


def rms(array: mx.array) -> mx.array:
    return global_norm([array]) / math.sqrt(array.size)


def _count_nonfinite(array: mx.array) -> mx.array:
    return mx.sum(~(mx.abs(array) < mx.inf))


def _one_at_a_time(measure: _Measure, inputs: _Inputs, order: list[int]) -> list[mx.array]:
    """Measure in the update's order, so that each new tensor is freed before the next is made."""
    results: dict[int, mx.array] = {}
    for previous, at in zip([None, *order], order):
        arrays = inputs[at] if previous is None else after(inputs[at], [results[previous]])
        results[at] = measure(*arrays)
    return [results[at] for at in range(len(inputs))]


def _without_accumulation(optimizer: "Updatable") -> "Updatable":
    """A clone in which each `Accumulate` passes the gradients straight on.

    The clone shares the arrays, and keeps a subclass's side effects away from the original.
    """
    parts = optimizer._walk()
    options: Any = tree_flatten([vars(part) for part in parts])
    # A schedule may be a method of the user's trainer, which must not be copied with it.
    owners = (x.__self__ for _, x in options if inspect.ismethod(x))
    clone = copy.deepcopy(optimizer, {id(x): x for x in owners if not any(x is p for p in parts)})
    for part in reversed(clone._walk()):
        if part._accumulates():
            (inner,) = part._parts().values()
            vars(part)["_propose"] = inner._propose
    return clone


def _rounding_would_hide_updates(optimizer: "Updatable") -> bool:
    """Whether half-precision weights are rounded at random, or have residuals on other ranks."""
    rules = [vars(part) for part in optimizer._walk() if not part._parts()]
    option_sets = [*rules, *(x for rule in rules for x in dict(rule.get("groups", ())).values())]
    is_rounded = any(x.get("precision", "float32") != "float32" for x in option_sets)
    return optimizer._is_sharded() or is_rounded


@mx.compile
def _change(old: mx.array, new: mx.array, *residuals: mx.array) -> mx.array:
    # An infinite weight, as in an attention mask, stays where it is.
    change = mx.where(new == old, 0.0, new.astype(mx.float32) - old.astype(mx.float32))
    if residuals:
        change = change + (remainder(new, residuals[1]) - remainder(old, residuals[0]))
    return change
