"""The line search and the history of L-BFGS (Nocedal and Wright 2006, sections 3.5 and 7.2)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import mlx.core as mx

_DECREASE, _CURVATURE = 1e-4, 0.9
_LEAST_CURVATURE = 1e-10
_LOSS = attrgetter("loss")


class Trial(NamedTuple):
    """The function at `length` along the line. Where it is not finite, `loss` is infinity."""

    length: float
    loss: float
    slope: float
    gradient: mx.array


@dataclass(frozen=True)
class StrongWolfe:
    """Looks for a point that is clearly lower than `origin`, and clearly less steep.

    The search returns the best point so far once its interval is no wider than `resolution`.
    """

    probe: Callable[[float], Trial]
    origin: Trial
    resolution: float

    def search(self, length: float, retries: int) -> Trial:
        """Try `length`, then at most `retries` others: longer ones until a minimum is passed."""
        previous, trial = self.origin, self.probe(length)
        for used in range(retries):
            rose = not self._is_lower(trial) or (used > 1 and trial.loss >= previous.loss)
            if not rose and self._is_flatter(trial):
                return trial
            if rose or trial.slope >= 0:
                return self._zoom(previous, trial, retries - used)
            shortest = trial.length + 0.01 * (trial.length - previous.length)
            length = _cubic_minimum(previous, trial, shortest, 10 * trial.length)
            previous, trial = trial, self.probe(length)
        return min(self.origin, trial, key=_LOSS)

    def _zoom(self, one: Trial, other: Trial, retries: int) -> Trial:
        """Narrow an interval that holds a minimum."""
        best, far = sorted((one, other), key=_LOSS)
        near_end = False
        for _ in range(retries):
            low, high = sorted((best.length, far.length))
            if high - low <= self.resolution:
                break
            length = _cubic_minimum(best, far, low, high)
            # A trial near an end barely narrows the interval, so never allow two in a row.
            margin = 0.1 * (high - low)
            inner = min(max(length, low + margin), high - margin)
            near_end = inner != length and low < length < high and not near_end
            trial = self.probe(length if near_end else inner)
            if not self._is_lower(trial) or trial.loss >= best.loss:
                best, far = sorted((best, trial), key=_LOSS)
            elif self._is_flatter(trial):
                return trial
            else:
                best, far = trial, best if trial.slope * (far.length - best.length) >= 0 else far
        return best

    def _is_lower(self, trial: Trial) -> bool:
        return trial.loss <= self.origin.loss + _DECREASE * trial.length * self.origin.slope

    def _is_flatter(self, trial: Trial) -> bool:
        return abs(trial.slope) <= -_CURVATURE * self.origin.slope


def _cubic_minimum(a: Trial, b: Trial, low: float, high: float) -> float:
    """The minimum of the cubic that fits two trials, clamped to [low, high]; else the midpoint."""
    span = b.length - a.length
    try:
        bend = a.slope + b.slope - 3 * (b.loss - a.loss) / span
        root = math.copysign(math.sqrt(bend * bend - a.slope * b.slope), span)
        length = b.length - span * (b.slope + root - bend) / (b.slope - a.slope + 2 * root)
    except (ValueError, ZeroDivisionError):
        length = math.nan
    return (low + high) / 2 if math.isnan(length) else min(max(length, low), high)


class Pair(NamedTuple):
    """A past step `s`, the change `y` of the gradient over it, and `s·y`."""

    s: mx.array
    y: mx.array
    curvature: float


class History:
    """The latest pairs, oldest first, and the last step, which is not yet part of a pair."""

    def __init__(self, size: int, arrays: dict[str, mx.array]) -> None:
        s, y = arrays["s"], arrays["y"]
        curvatures: Any = mx.sum(s * y, axis=1).tolist()
        pairs = [Pair(s[i], y[i], c) for i, c in enumerate(curvatures) if c > _LEAST_CURVATURE]
        self.size, self.pairs = size, pairs[-size:]
        self.last_step = arrays["last_step"]
        self.last_gradient = arrays["last_gradient"]  # before `last_step`, and at first zero

    def arrays(self) -> dict[str, mx.array]:
        """Pad `s` and `y` to a fixed shape with rows of zeros, which the constructor drops."""
        unused = [mx.zeros((self.size - len(self.pairs), self.last_step.size))]
        return {
            "s": mx.concatenate(unused + [pair.s[None] for pair in self.pairs]),
            "y": mx.concatenate(unused + [pair.y[None] for pair in self.pairs]),
            "last_step": self.last_step,
            "last_gradient": self.last_gradient,
        }

    def first_trial(self, gradient: mx.array, lr: float) -> tuple[float, mx.array]:
        """Add the last step to the history. Return the length and the direction to try next."""
        is_first = largest(self.last_gradient) == 0
        s, y = self.last_step, gradient - self.last_gradient
        if (curvature := float(mx.sum(s * y))) > _LEAST_CURVATURE:
            self.pairs = [*self.pairs, Pair(s, y, curvature)][-self.size :]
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


def largest(vector: mx.array) -> float:
    return float(mx.max(mx.abs(vector)))
