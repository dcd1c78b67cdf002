"""The iterations of L-BFGS (Nocedal and Wright 2006, section 7.2)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_optim.optimizers.lbfgs.line import StrongWolfe, Trial

_LEAST_CURVATURE = 1e-10


class NotFinite(ArithmeticError):
    """The function is NaN or infinite at the current point."""


class Pair(NamedTuple):
    """A past step `s`, the change `y` of the gradient over it, and `s·y`."""

    s: mx.array
    y: mx.array
    curvature: float


@dataclass
class History:
    """The latest pairs, oldest first, and the last step, which is not yet part of a pair."""

    size: int
    pairs: list[Pair]
    last_step: mx.array
    last_gradient: mx.array
    """The gradient before `last_step`. Zero before the first step."""

    @classmethod
    def from_arrays(cls, size: int, arrays: dict[str, mx.array]) -> "History":
        s, y = arrays["s"], arrays["y"]
        curvatures: Any = mx.sum(s * y, axis=1).tolist()
        pairs = [Pair(s[i], y[i], c) for i, c in enumerate(curvatures) if c > _LEAST_CURVATURE]
        return cls(size, pairs[-size:], arrays["last_step"], arrays["last_gradient"])

    def arrays(self) -> dict[str, mx.array]:
        """Pad `s` and `y` to a fixed shape with rows of zeros, which `from_arrays` drops."""
        unused = [mx.zeros((self.size - len(self.pairs), self.last_step.size))]
        return {
            "s": mx.concatenate(unused + [pair.s[None] for pair in self.pairs]),
            "y": mx.concatenate(unused + [pair.y[None] for pair in self.pairs]),
            "last_step": self.last_step,
            "last_gradient": self.last_gradient,
        }

    def remember(self, s: mx.array, y: mx.array) -> None:
        if (curvature := float(mx.sum(s * y))) > _LEAST_CURVATURE:
            self.pairs = [*self.pairs, Pair(s, y, curvature)][-self.size :]

    def first_trial(self, gradient: mx.array, lr: float) -> tuple[float, mx.array]:
        """Add the last step to the history. Return the length and the direction to try next."""
        is_first = _largest(self.last_gradient) == 0
        self.remember(self.last_step, gradient - self.last_gradient)
        length = lr / max(1, float(mx.sum(mx.abs(gradient)))) if is_first else lr
        return length, self.direction(gradient)

    def direction(self, gradient: mx.array) -> mx.array:
        """−H·gradient by the two-loop recursion, where H estimates the inverse Hessian."""
        direction, weights = -gradient, []
        for s, y, curvature in reversed(self.pairs):
            weights.append(mx.sum(s * direction) / curvature)
            direction = direction - weights[-1] * y
        for _, y, curvature in self.pairs[-1:]:
            direction = direction * (curvature / mx.sum(y * y))
        for s, y, curvature in self.pairs:
            direction = direction + (weights.pop() - mx.sum(y * direction) / curvature) * s
        return direction


@dataclass
class Descent:
    """One run of iterations on `function(x) -> (loss, gradient)`. `o` has `LBFGS`'s options."""

    function: Callable[[mx.array], tuple[float, mx.array]]
    history: History
    o: Any
    evaluations: int = 1

    def run(self, x: mx.array, loss: float, gradient: mx.array, lr: float) -> mx.array:
        """Descend from `x`, given the loss and gradient there. Return the final point."""
        o, history = self.o, self.history
        budget = o.max_eval or o.max_iter * 5 // 4
        for left in reversed(range(o.max_iter)):
            if not (math.isfinite(loss) and math.isfinite(steepest := _largest(gradient))):
                raise NotFinite
            if steepest <= o.tolerance_grad:
                break
            length, direction = history.first_trial(gradient, lr)
            here = Trial(0.0, loss, float(mx.sum(gradient * direction)), gradient)
            history.last_step, history.last_gradient = mx.zeros_like(gradient), gradient
            if here.slope >= -o.tolerance_change:
                break
            if o.line_search_fn:
                length, loss, _, gradient = self._search(x, direction, here, length, budget)
            history.last_step = length * direction
            x = x + history.last_step
            if left and not o.line_search_fn:
                loss, gradient = self._evaluate(x)
            changes = _largest(history.last_step), abs(loss - here.loss)
            if self.evaluations >= budget or min(changes) <= o.tolerance_change:
                break
        if not (math.isfinite(loss) and math.isfinite(_largest(x))):
            raise NotFinite
        return x

    def _search(
        self, x: mx.array, direction: mx.array, here: Trial, length: float, budget: int
    ) -> Trial:
        def probe(length: float) -> Trial:
            loss, gradient = self._evaluate(x + length * direction)
            slope = float(mx.sum(gradient * direction))
            return Trial(length, loss if math.isfinite(loss + slope) else math.inf, slope, gradient)

        resolution = self.o.tolerance_change / _largest(direction)
        return StrongWolfe(probe, here, resolution).search(length, budget - self.evaluations)

    def _evaluate(self, x: mx.array) -> tuple[float, mx.array]:
        self.evaluations += 1
        return self.function(x)


def _largest(vector: mx.array) -> float:
    return float(mx.max(mx.abs(vector)))
