"""L-BFGS. It has no rule: it writes to the model itself, and loads its history as a snapshot."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import mlx.core as mx

from mlx_optim.core.diagnosis import Diagnosis, report, rms
from mlx_optim.engine.reconcile import NOT_PER_TENSOR, restoring
from mlx_optim.engine.request import Proposal, Request
from mlx_optim.errors import BuildError, GradientError
from mlx_optim.kernels.paths import global_norm
from mlx_optim.optimizers.lbfgs.objective import Closure, Objective
from mlx_optim.optimizers.lbfgs.quasi_newton import Descent, History, NotFinite
from mlx_optim.options import checks
from mlx_optim.options.scalars import read
from mlx_optim.options.settings import Settings
from mlx_optim.precision import residual
from mlx_optim.precision.residual import HALF, RESIDUAL
from mlx_optim.rules import Count, NonNegative, Optimizer, Shape, Slot, Slots, Values
from mlx_optim.state.store import Commit, commit
from mlx_optim.storage.snapshot import Snapshot
from mlx_optim.tree.model import index_model
from mlx_optim.tree.paths import Tree

_Tolerance = Annotated[float, checks.non_negative]
_LEADING_AXES = {"s": 1, "y": 1, "last_step": 0, "last_gradient": 0}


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

    DEFAULT_LR = 1.0
    DEFAULT_MAX_ITER = 20
    DEFAULT_MAX_EVAL = None
    DEFAULT_TOLERANCE_GRAD = 1e-7
    DEFAULT_TOLERANCE_CHANGE = 1e-9
    DEFAULT_HISTORY_SIZE = 100
    DEFAULT_LINE_SEARCH_FN: ClassVar[Literal["strong_wolfe"]] = "strong_wolfe"

    lr: NonNegative = DEFAULT_LR
    max_iter: Count = DEFAULT_MAX_ITER
    max_eval: Count | None = DEFAULT_MAX_EVAL
    tolerance_grad: _Tolerance = DEFAULT_TOLERANCE_GRAD
    tolerance_change: _Tolerance = DEFAULT_TOLERANCE_CHANGE
    history_size: Count = DEFAULT_HISTORY_SIZE
    line_search_fn: Literal["strong_wolfe"] | None = DEFAULT_LINE_SEARCH_FN

    def _checked(self, values: Mapping[str, Any]) -> Settings:
        settings = super()._checked(values)
        for name in ("transforms", "groups", "precision"):
            if (value := settings.values[name]) and value != "float32":
                raise BuildError(
                    f"LBFGS cannot take {name}={value!r}: it models the curvature of the whole "
                    "loss from exact gradients."
                )
        if settings.values["skip_nonfinite"] == checks.PER_TENSOR:
            raise BuildError(f"LBFGS {NOT_PER_TENSOR}")
        return settings

    @classmethod
    def slots(cls, shape: Shape, o: Values) -> dict[str, Slot]:
        return {
            n: Slot.exact((o.history_size,) * axes + shape) for n, axes in _LEADING_AXES.items()
        }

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
        return History.from_arrays(self.history_size, arrays)

    def _next_learning_rate(self) -> mx.array:
        return read(self.lr, self.step) if callable(self.lr) else self.learning_rate

    def _descend(self, objective: Objective) -> list[Commit]:
        request, scalars = objective.request, self._store.scalars()
        kept = self._stored_slots(request)
        history = self._history(objective, kept)
        weights = map(residual.exact_weight, request.parameters, (s.get(RESIDUAL) for s in kept))
        gradient = objective.join(request.gradients)
        lr = self._next_learning_rate()

        descent = Descent(objective, history, self)
        end = descent.run(objective.join(weights), float(objective.first_loss), gradient, float(lr))

        columns = {name: objective.split(array) for name, array in history.arrays().items()}
        slots = [dict(zip(columns, row)) for row in zip(*columns.values())]
        for own, old, new in zip(slots, request.parameters, objective.split(end)):
            rounded = new.astype(old.dtype)
            if (rest := residual.add_to_weight(rounded, new - rounded)[1]) is not None:
                own[RESIDUAL] = rest
        scalars |= {
            "step": self.step + 1,
            "learning_rate": lr,
            "grad_norm": global_norm([gradient]),
        }
        snapshot = Snapshot(self.KIND, scalars=scalars, slots=dict(zip(request.paths, slots)))
        restore = restoring(type(self), self._settings, self._store, snapshot)
        return [lambda: objective.move_to(end), restore]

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
