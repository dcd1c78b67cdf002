"""Replaces the loop in which mlx-lm trains a gated delta rule, one token at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import repeat
from typing import Any

import mlx.core as mx
from mlx_lm.models import gated_delta

_SEGMENT = 16


@contextmanager
def looping(replacement: Callable[..., Any]) -> Iterator[None]:
    """Send each call of the loop to `replacement(loop, q, k, v, g, beta, state, mask)`."""
    loop = gated_delta.gated_delta_ops
    gated_delta.gated_delta_ops = partial(replacement, loop)
    try:
        yield
    finally:
        gated_delta.gated_delta_ops = loop


def in_segments(loop: Any, *arguments: Any) -> tuple[mx.array, mx.array]:
    """The same results, in memory that is linear in the tokens, not quadratic.

    The gradient of a token's slice is as large as what it was cut from. Compiled, MLX holds all.
    """
    *by_token, state, mask = arguments
    ends, results = list(range(_SEGMENT, by_token[0].shape[1], _SEGMENT)), []
    masks = repeat(None) if mask is None else mx.split(mask, ends, axis=1)
    for *segment, own_mask in zip(*(mx.split(x, ends, axis=1) for x in by_token), masks):
        y, state = loop(*segment, state, own_mask)
        results.append(y)
    return mx.concatenate(results, axis=1), state


def side_by_side(loop: Any, *arguments: Any) -> tuple[mx.array, mx.array]:
    """For a plan: the segments as separate rows, which keep as many states in a short graph."""
    *by_token, state, mask = arguments
    rows, tokens = by_token[0].shape[:2]
    segments = -(-tokens // _SEGMENT)

    def fold(x: mx.array) -> mx.array:
        padding = [(0, 0), (0, -tokens % _SEGMENT), *[(0, 0)] * (x.ndim - 2)]
        return mx.pad(x, padding).reshape(rows * segments, _SEGMENT, *x.shape[2:])

    states, mask = mx.repeat(state, segments, axis=0), None if mask is None else fold(mask)
    y, states = loop(*map(fold, by_token), states, mask)
    return y.reshape(rows, -1, *y.shape[2:])[:, :tokens], states[::segments]
