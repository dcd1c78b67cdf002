"""L-BFGS. It has no rule: it writes to the model itself, and loads its history as a snapshot."""

import math
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import accumulate
from typing import Annotated, Any, Literal

import mlx.core as mx

from mlx_optim.core.diagnosis import Diagnosis, report, rms
from mlx_optim.core.updatable import Closure
from mlx_optim.engine.pairing import locate, pair
from mlx_optim.engine.reconcile import NOT_PER_TENSOR, restoring
from mlx_optim.engine.request import Proposal, Request
from mlx_optim.errors import BuildError, GradientError
from mlx_optim.kernels.paths import global_norm
from mlx_optim.optimizers.quasi_newton import History, StrongWolfe, Trial, largest
from mlx_optim.options import checks
from mlx_optim.options.scalars import read
from mlx_optim.options.settings import Settings
from mlx_optim.precision import residual
from mlx_optim.precision.residual import HALF, RESIDUAL
from mlx_optim.quirks.tracing import is_placeholder
from mlx_optim.rules import Count, NonNegative, Optimizer, Shape, Slot, Slots, Values
from mlx_optim.state.store import Commit, commit
from mlx_optim.storage.snapshot import Snapshot
from mlx_optim.tree.model import ModelIndex, Tag, index_model
from mlx_optim.tree.paths import Tree, flatten
from mlx_optim.tree.shards import shardings_of

_Tolerance = Annotated[float, checks.non_negative]
_RETRIES = 24  # what the default `max_iter` leaves for the first search
_LEADING_AXES = {"s": 1, "y": 1, "last_step": 0, "last_gradient": 0}


class NotFinite(ArithmeticError):
    """The loss or the gradient is NaN or infinite at the current point."""


class Objective:
    """A model and its closure, as a function of one vector: the parameters that get gradients."""

    def __init__(self, index: ModelIndex, closure: Closure) -> None:
        if shardings_of(index):
            raise GradientError("LBFGS cannot train a model whose weights are sharded.")
        self._index, self._closure, self.calls = index, closure, 0
        self.first_loss, self.request, self._positions = self._call()
        index.require_writable(self._positions)
        self._masks = list(map(_fixed_mask, self.request.parameters, self.request.tags))

    def __call__(self, x: mx.array) -> tuple[float, mx.array]:
        """Move the model to `x`, and return the loss and the gradient there."""
        self.move_to(x)
        loss, request, positions = self._call()
        if positions != self._positions:
            raise GradientError("The closure must give gradients of the same parameters each time.")
        gradient = self.join(request.gradients)
        mx.eval(loss, gradient)
        return float(loss), gradient

    def trial(self, x: mx.array, direction: mx.array, length: float) -> Trial:
        loss, gradient = self(x + length * direction)
        slope = float(mx.sum(gradient * direction))
        return Trial(length, loss if math.isfinite(loss + slope) else math.inf, slope, gradient)

    def move_to(self, x: mx.array) -> None:
        moved = []
        for new, old, mask in zip(self.split(x), self.request.parameters, self._masks):
            new = new.astype(old.dtype)
            moved.append(new if mask is None else mx.where(mask, old, new))
        self._index.write(self._positions, moved)

    def join(self, arrays: Iterable[mx.array], leading: int = 0) -> mx.array:
        """Flatten and concatenate one array per parameter, with zeros for frozen elements."""
        free = (a if mask is None else mx.where(mask, 0, a) for a, mask in zip(arrays, self._masks))
        flat = [a.reshape(*a.shape[:leading], -1).astype(mx.float32) for a in free]
        return mx.concatenate(flat, axis=-1)

    def split(self, joined: mx.array) -> list[mx.array]:
        parameters = self.request.parameters
        ends = accumulate(parameter.size for parameter in parameters)
        return [
            joined[..., end - parameter.size : end].reshape(joined.shape[:-1] + parameter.shape)
            for parameter, end in zip(parameters, ends)
        ]

    def _call(self) -> tuple[Any, Request, list[int]]:
        result = self._closure()
        self.calls += 1
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise GradientError("The closure must return (loss, gradients).")
        loss, leaves = result[0], flatten(result[1])
        if not (isinstance(loss, int | float) or getattr(loss, "size", None) == 1):
            raise GradientError(f"The closure's loss must be one number, but is {loss!r}.")
        request, positions = pair(self._index, leaves, locate(self._index, leaves))
        results = (loss, *request.gradients[:1])
        if any(isinstance(x, mx.array) and is_placeholder(x) for x in results):
            raise RuntimeError("LBFGS cannot run inside mx.compile. Compile the closure instead.")
        return loss, request, positions


def _fixed_mask(parameter: mx.array, tag: Tag | None) -> mx.array | None:
    """The elements that must not move: those that are frozen, or infinite."""
    mask, infinite = (tag or {}).get("mask"), mx.isinf(parameter)
    if is_placeholder(infinite) or not infinite.any():
        return mask
    return infinite if mask is None else mask | infinite


class LBFGS(Optimizer):
    """Limited-memory BFGS (Liu and Nocedal 1989), for a smooth loss over a full batch.

        p = p − length·H·g

    `H` estimates the inverse Hessian from the latest steps `s` and gradient changes `y`. It works
    through `minimize` alone, synchronises with the device, and cannot run inside `mx.compile`.

    Args:
        lr: The step length, or the first one that the line search tries.
        max_iter: The most iterations in one `minimize`.
        max_eval: Stop after about this many calls of the closure. None is `1.25·max_iter`.
        tolerance_grad: Stop when no element of the gradient is larger.
        tolerance_change: Stop when the loss, or every weight, changes by no more.
        history_size: The pairs to keep. Each takes 8 bytes per parameter.
        line_search_fn: "strong_wolfe", or None for steps of length `lr`.
    """

    lr: NonNegative = 1.0
    max_iter: Count = 20
    max_eval: Count | None = None
    tolerance_grad: _Tolerance = 1e-7
    tolerance_change: _Tolerance = 1e-9
    history_size: Count = 100
    line_search_fn: Literal["strong_wolfe"] | None = "strong_wolfe"

    def _checked(self, values: Mapping[str, Any]) -> Settings:
        settings = super()._checked(values)
        for name in ("transforms", "groups", "precision"):
            if (value := settings.values[name]) and value != "float32":
                raise BuildError(f"LBFGS cannot take {name}={value!r}: it needs exact gradients.")
        if settings.values["skip_nonfinite"] == checks.PER_TENSOR:
            raise BuildError(f"LBFGS {NOT_PER_TENSOR}")
        return settings

    @classmethod
    def _flags_for(cls, shape: Shape, stored: Slots) -> dict[str, Any]:
        return {"precision": "float32"}  # the line search needs the residual

    @classmethod
    def slots(cls, shape: Shape, o: Values) -> dict[str, Slot]:
        rows, last = Slot.exact((o.history_size, *shape)), Slot.exact(shape)
        return {"s": rows, "y": rows, "last_step": last, "last_gradient": last}

    def minimize(self, model: Tree, closure: Closure) -> Any:
        """Iterate on `closure() -> (loss, gradients)`, and return the first loss.

        The closure must read the model anew at each call. If it raises, the model and the state
        are unchanged. The same holds after a NaN or an infinity that the line search cannot avoid,
        which raises `GradientError`, or counts as a skipped step with `skip_nonfinite`.
        """
        self._store.require()
        index = index_model(model)
        try:
            objective = Objective(index, closure)
            commits = self._descend(objective) if objective.request.paths else []
        except BaseException as error:
            index.restore_arrays()
            if not isinstance(error, NotFinite):
                raise
            if not self.skip_nonfinite:
                raise GradientError("The closure's loss or gradient is not finite.") from None
            self._store.write({"skipped_steps": self.metrics["skipped_steps"] + 1})
        else:
            commit(commits)
        return objective.first_loss

    def diagnose(self, model: Tree, gradients: Tree) -> dict[str, Diagnosis]:
        """Like any optimizer's `diagnose`, for the first step that `minimize` would try."""
        self._store.require()
        objective = Objective(index_model(model), lambda: (0.0, gradients))
        if not (request := objective.request).paths:
            return {}
        history = self._history(objective, self._stored_slots(request))
        lr = float(self._next_learning_rate())
        length, direction = history.first_trial(objective.join(request.gradients), lr)
        return report(request, rms, [[step] for step in objective.split(length * direction)])

    def _history(self, objective: Objective, kept: list[Slots]) -> History:
        arrays = {n: objective.join((s[n] for s in kept), a) for n, a in _LEADING_AXES.items()}
        return History(self.history_size, arrays)

    def _next_learning_rate(self) -> mx.array:
        return read(self.lr, self.step) if callable(self.lr) else self.learning_rate

    def _descend(self, objective: Objective) -> list[Commit]:
        request, scalars = objective.request, self._store.scalars()
        kept = self._stored_slots(request)
        history = self._history(objective, kept)
        weights = map(residual.exact_weight, request.parameters, (s.get(RESIDUAL) for s in kept))
        gradient = objective.join(request.gradients)
        lr = self._next_learning_rate()
        end = self._iterate(objective, history, objective.join(weights), gradient, float(lr))

        columns = {name: objective.split(array) for name, array in history.arrays().items()}
        slots = [dict(zip(columns, row)) for row in zip(*columns.values())]
        for own, old, new in zip(slots, request.parameters, objective.split(end)):
            rounded = new.astype(old.dtype)
            if (rest := residual.add_to_weight(rounded, new - rounded)[1]) is not None:
                own[RESIDUAL] = rest
        scalars |= {"step": self.step + 1, "learning_rate": lr}
        scalars["grad_norm"] = global_norm([gradient])
        snapshot = Snapshot(self.KIND, scalars=scalars, slots=dict(zip(request.paths, slots)))
        restore = restoring(type(self), self._settings, self._store, snapshot)
        return [lambda: objective.move_to(end), restore]

    def _iterate(
        self, objective: Objective, history: History, x: mx.array, gradient: mx.array, lr: float
    ) -> mx.array:
        """Descend from `x`, given the gradient there. Return the final point."""
        loss, budget = float(objective.first_loss), self.max_eval or self.max_iter * 5 // 4
        for left in reversed(range(self.max_iter)):
            if not (math.isfinite(loss) and math.isfinite(steepest := largest(gradient))):
                raise NotFinite
            if steepest <= self.tolerance_grad:
                break
            length, direction = history.first_trial(gradient, lr)
            here = Trial(0.0, loss, float(mx.sum(gradient * direction)), gradient)
            history.last_step, history.last_gradient = mx.zeros_like(gradient), gradient
            if here.slope >= -self.tolerance_change:
                break
            if self.line_search_fn:
                resolution = self.tolerance_change / largest(direction)
                line = StrongWolfe(partial(objective.trial, x, direction), here, resolution)
                is_first, retries = objective.calls == 1, budget - objective.calls
                found = line.search(length, retries)
                if found is here and is_first and self.max_eval is None and retries < _RETRIES:
                    found = line.search(length, _RETRIES)  # or every later call would stop here too
                length, loss, _, gradient = found
            history.last_step = length * direction
            x = x + history.last_step
            if left and not self.line_search_fn:
                loss, gradient = objective(x)
            changes = largest(history.last_step), abs(loss - here.loss)
            if objective.calls >= budget or min(changes) <= self.tolerance_change:
                break
        if not (math.isfinite(loss) and math.isfinite(largest(x))):
            raise NotFinite
        return x

    def _stored_slots(self, request: Request) -> list[Slots]:
        """Each parameter's slots. The history is reset if the set of parameters has changed."""
        store = self._store
        store.align(request.paths, request.index, is_single=False)
        same_parameters = set(request.paths) == set(store.entries)
        kept = []
        for path, parameter in zip(request.paths, request.parameters):
            slots, is_stored = dict(store.entries.get(path, {})), path in store.entries
            for name, axes in _LEADING_AXES.items():
                if is_stored and (name not in slots or slots[name].shape[axes:] != parameter.shape):
                    raise store.misfit(path, f"it has no {name} for shape {parameter.shape}")
                if not same_parameters:
                    slots[name] = mx.zeros((1,) * axes + parameter.shape)
            kept.append(slots if parameter.dtype in HALF else {n: slots[n] for n in _LEADING_AXES})
        return kept

    def _propose(self, request: Request) -> Proposal:
        raise GradientError(
            "LBFGS evaluates the loss several times in a step, so one set of gradients is not "
            "enough. Call its own `minimize(model, closure)`, outside mx.compile and any wrapper."
        )
