"""Dynamic loss scaling, for gradients that would underflow in float16."""

from collections.abc import Iterable
from functools import partial
from typing import Any, ClassVar, NamedTuple

import mlx.core as mx

from mlx_optim.core.updatable import Updatable
from mlx_optim.kernels.paths import global_norm
from mlx_optim.options import checks
from mlx_optim.options.checks import checked, count, positive_count
from mlx_optim.quirks.tracing import is_placeholder, is_traced
from mlx_optim.schedules.stateful import Stateful
from mlx_optim.state.store import commit
from mlx_optim.transforms.base import floating
from mlx_optim.tree.model import index_model
from mlx_optim.tree.paths import Tree, flatten, replace_leaves

_SMALLEST_SCALE = 2.0**-14
_LARGEST_SCALE = 2.0**64


class _Loss(NamedTuple):
    """The scale that the latest loss was multiplied by.

    One loss may feed several optimizers, and the first optimizer's step may change the scale.
    """

    scale: mx.array
    counter: mx.array
    """The `finite_steps` array. If the state holds another, a compiled call has begun or ended."""
    served: frozenset[int]


class LossScaler(Stateful):
    """PyTorch's `GradScaler`, decided on the device (Micikevicius et al. 2018, arXiv 1710.03740).

    Differentiate `scale(loss)`, and hand the gradients to `step`. In `mx.compile`, capture `state`.

    Args:
        init_scale: The first scale. It stays between 2⁻¹⁴ and 2⁶⁴.
        growth_factor: Multiplies the scale after `growth_interval` finite steps in a row.
        backoff_factor: Multiplies the scale after an overflow, whose step is skipped.
    """

    _SETTINGS: ClassVar = {
        "growth_factor": checks.Number(1),
        "backoff_factor": checks.Number(0, 1),
        "growth_interval": positive_count,
    }
    _PROGRESS: ClassVar = {
        "loss_scale": checks.Number(_SMALLEST_SCALE, _LARGEST_SCALE, "[]"),
        "finite_steps": count,
    }

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
    ) -> None:
        settings = dict(zip(self._SETTINGS, (growth_factor, backoff_factor, growth_interval)))
        scale = self._PROGRESS["loss_scale"]("init_scale", init_scale)
        self._state: dict[str, mx.array] = {}
        self._restore(checked(settings, self._SETTINGS) | {"loss_scale": scale, "finite_steps": 0})
        self._loss: _Loss | None = None

    @property
    def state(self) -> dict[str, mx.array]:
        """The scale, its counter and the settings. Always the same dict object."""
        return self._state

    def get_scale(self) -> float:
        """The present scale. This synchronises."""
        return float(self._state["loss_scale"])

    def scale(self, loss: mx.array) -> mx.array:
        """The loss to differentiate, in float32."""
        self._loss = _Loss(self._state["loss_scale"], self._state["finite_steps"], frozenset())
        return loss.astype(mx.float32) * self._state["loss_scale"]

    def step(self, optimizer: Updatable, model: Tree, gradients: Tree) -> mx.array:
        """Unscale the gradients, update unless they overflowed, and adjust the scale.

        Returns whether the gradients were finite. An overflow counts as a step skipped by the
        optimizer's `skip_nonfinite` only once the scale is at its minimum.
        """
        state, loss, leaves = self._state, self._loss, flatten(gradients)
        if loss and (loss.counter is not state["finite_steps"] or id(optimizer) in loss.served):
            loss = None
        scale, scaled = loss.scale if loss else state["loss_scale"], floating(leaves)
        # Test the counter, not the scale: `mx.grad` clears the tracer flag of arrays it has seen.
        inputs = [optimizer.step, *list(scaled.values())[:1]]
        if not is_traced(state["finite_steps"]) and any(map(is_placeholder, inputs)):
            raise RuntimeError(
                "This compiled function does not capture the loss scale. Add `scaler.state` to "
                "the `inputs` and `outputs` of `mx.compile`."
            )
        unscaled = {path: _divided(gradient, scale) for path, gradient in scaled.items()}
        if not optimizer._shardings and index_model(model).has_shards:
            optimizer._init_lazily(model)  # so that the optimizer knows the shards
        finite = optimizer._on_all_ranks(global_norm(list(unscaled.values())) < mx.inf)
        when = finite | (scale <= _SMALLEST_SCALE) if optimizer._guard() else finite
        gradients = replace_leaves(gradients, (unscaled.get(path, g) for path, g in leaves))
        optimizer.update(model, gradients, when=when)
        adjusted = _adjusted(state, scale, finite)
        loss = loss and _Loss(scale, adjusted["finite_steps"], loss.served | {id(optimizer)})
        commit([partial(state.update, adjusted), partial(setattr, self, "_loss", loss)])
        return finite

    def _values(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: self._state[name].item() for name in names}

    def _restore(self, fields: dict[str, Any]) -> None:
        self._state.update({name: mx.array(value) for name, value in fields.items()})


@mx.compile
def _divided(gradient: mx.array, scale: mx.array) -> mx.array:
    return gradient.astype(mx.float32) / scale


def _adjusted(state: dict[str, mx.array], used: mx.array, finite: mx.array) -> dict[str, mx.array]:
    streak = mx.where(finite, state["finite_steps"] + 1, 0)
    grows = streak >= state["growth_interval"]
    grown = state["loss_scale"] * mx.where(grows, state["growth_factor"], 1)
    scale = mx.where(finite, grown, mx.minimum(state["loss_scale"], used * state["backoff_factor"]))
    return {
        "loss_scale": mx.clip(scale, _SMALLEST_SCALE, _LARGEST_SCALE),
        "finite_steps": mx.where(grows, 0, streak),
    }
