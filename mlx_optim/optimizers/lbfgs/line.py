"""A line search for the strong Wolfe conditions (Nocedal and Wright 2006, section 3.5)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx

_DECREASE, _CURVATURE = 1e-4, 0.9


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
        return _by_loss(self.origin, trial)[0]

    def _zoom(self, one: Trial, other: Trial, retries: int) -> Trial:
        """Narrow an interval that holds a minimum."""
        best, far = _by_loss(one, other)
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
                best, far = _by_loss(best, trial)
            elif self._is_flatter(trial):
                return trial
            else:
                best, far = trial, best if trial.slope * (far.length - best.length) >= 0 else far
        return best

    def _is_lower(self, trial: Trial) -> bool:
        return trial.loss <= self.origin.loss + _DECREASE * trial.length * self.origin.slope

    def _is_flatter(self, trial: Trial) -> bool:
        return abs(trial.slope) <= -_CURVATURE * self.origin.slope


def _by_loss(one: Trial, other: Trial) -> tuple[Trial, Trial]:
    return (one, other) if one.loss <= other.loss else (other, one)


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
