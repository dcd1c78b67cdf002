"""What `diagnose` reports: the sizes in an update that is proposed and never committed."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import mlx.core as mx

from mlx_optim.engine.pairing import locate, pair
from mlx_optim.engine.request import Proposal, Request
from mlx_optim.kernels.norms import norm
from mlx_optim.precision.residual import HALF, remainder
from mlx_optim.quirks.random import current_key, seed_for
from mlx_optim.quirks.tracing import is_transforming
from mlx_optim.tree.model import index_model
from mlx_optim.tree.paths import Tree, dotted, flatten

if TYPE_CHECKING:
    from mlx_optim.core.updatable import Updatable


class Diagnosis(NamedTuple):
    """One parameter's sizes, as lazy scalars."""

    weight_rms: mx.array
    gradient_rms: mx.array
    """Of the gradient as given, before any transform."""
    update_rms: mx.array
    """Of the change to the weights, with weight decay. It is 0 if the guard would skip the step."""
    nonfinite: mx.array
    """How many of the gradient's values are NaN or infinite."""


def diagnose(optimizer: "Updatable", model: Tree, gradients: Tree) -> dict[str, Diagnosis]:
    index, leaves = index_model(model), flatten(gradients)
    request, _ = pair(index, leaves, locate(index, leaves))
    if _rounding_would_hide_updates(optimizer):
        widened = [p.astype(mx.float32) if p.dtype in HALF else p for p in request.parameters]
        request = replace(request, parameters=widened)
    trial = _without_accumulation(optimizer)
    with _random_state_kept():
        proposal = trial._propose(request)
    trial._launch()
    return report(request, [_change(request, proposal, at) for at in range(len(request.paths))])


def report(request: Request, changes: Sequence[mx.array]) -> dict[str, Diagnosis]:
    rows = zip(request.paths, request.parameters, request.gradients, changes)
    return {
        dotted(path): Diagnosis(rms(weight), rms(gradient), rms(change), count_nonfinite(gradient))
        for path, weight, gradient, change in rows
    }


def rms(array: mx.array) -> mx.array:
    return norm(array) / math.sqrt(array.size)


def count_nonfinite(array: mx.array) -> mx.array:
    return mx.sum(~mx.isfinite(array))


def _without_accumulation(optimizer: "Updatable") -> "Updatable":
    """A clone in which each `Accumulate` passes the gradients straight on.

    A clone shares the arrays. It also takes whatever a subclass's own Python code would change.
    """
    clone = optimizer.clone()
    for part in reversed(clone._walk()):
        if part._accumulates():
            (inner,) = part._parts().values()
            vars(part)["_propose"] = inner._propose
    return clone


def _rounding_would_hide_updates(optimizer: "Updatable") -> bool:
    """Whether half-precision weights are rounded at random, or have residuals on other ranks."""
    rules = (part for part in optimizer._walk() if not part._parts())
    return optimizer._is_sharded() or any(vars(r)["precision"] != "float32" for r in rules)


def _change(request: Request, proposal: Proposal, at: int) -> mx.array:
    path, old, new = request.paths[at], request.parameters[at], proposal.parameters[at]
    # An infinite weight, as in an attention mask, stays where it is.
    change = mx.where(new == old, 0.0, new.astype(mx.float32) - old.astype(mx.float32))
    before, after = proposal.residual(path, old=True), proposal.residual(path)
    if before is None or after is None:
        return change
    return change + (remainder(new, after) - remainder(old, before))


@contextmanager
def _random_state_kept() -> Iterator[None]:
    """A user's transform or `apply_single` may draw from MLX's global random state."""
    key = current_key()
    try:
        yield
    finally:
        if current_key() is not key and not is_transforming():
            mx.random.seed(seed_for(key))
