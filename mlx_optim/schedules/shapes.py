"""The arithmetic that schedules share, written to keep its accuracy in float32.

Distances are taken in whole steps and measured from the end where the value is small, so nothing
cancels; end values are selected, not computed, so they are exact. Divisors are Python floats,
because MLX spends a kernel launch on casting an int.
"""

import math
from collections.abc import Callable

import mlx.core as mx

Ease = Callable[[mx.array], mx.array]
"""An easing function: a curve from (0, 0) to (1, 1)."""


def linear(x: mx.array) -> mx.array:
    return x


def cosine(x: mx.array) -> mx.array:
    """(1 − cos πx)/2, in a form that does not cancel near 0."""
    return mx.square(mx.sin(math.pi / 2 * x))


def blend(x: mx.array, start: float, end: mx.array | float, ease: Ease = linear) -> mx.array:
    """Exactly `start` at x = 0, and exactly `end` from x = 1 on."""
    between = start + (end - start) * ease(x) if start else end * ease(x)
    return mx.where(x < 1, between, end)


def rise(
    step: mx.array, start: float, end: mx.array | float, steps: float, ease: Ease = linear
) -> mx.array | float:
    """Goes from `start` to `end` over the first `steps`. Most accurate near `start`."""
    return blend(step / float(steps), start, end, ease) if steps > 0 else end


def fall(
    step: mx.array, start: float, end: float, first: float, last: int, ease: Ease = linear
) -> mx.array:
    """Goes from `start` at step `first` to `end` at step `last`. Most accurate near `end`.

    `ease` is given the fraction of the way that is left.
    """
    if last <= first:
        return mx.where(step < last, start, end)
    return blend(mx.maximum(last - step, 0) / float(last - first), end, start, ease)
