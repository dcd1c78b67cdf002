"""Ways to steer `mx.compile`, whose fusion pass is the same for Metal, CUDA and the CPU.

The pass grows a kernel backwards from one result, through elementwise operations, to a depth of
11 and about 20 inputs. Another result joins that kernel only if the first one depends on it.
"""

from collections.abc import Iterable

import mlx.core as mx


def together(last: mx.array, earlier: Iterable[mx.array]) -> mx.array:
    """`last`, computed in one kernel with the arrays of its shape in `earlier`.

    The selects make `last` depend on them, and each negation offers the pass a short way to its
    array, from which depth is then counted. The condition is a constant, so the kernel's compiler
    removes all of it again. List the arrays that were computed first at the end.
    """
    for array in earlier:
        if array.shape == last.shape:
            last = mx.where(mx.array(True), last, (-array).astype(last.dtype))
    return last


def together_with_later(first: mx.array, later: mx.array) -> mx.array:
    """`first`, computed in one kernel with `later`, which is derived from it."""
    return mx.where(mx.array(False), later.astype(first.dtype), first)


def boundary(array: mx.array) -> mx.array:
    """The same array behind a free view, at which one kernel ends and the next begins."""
    return mx.transpose(array, list(range(array.ndim)))


def choose(condition: mx.array | None, new: mx.array, old: mx.array) -> mx.array:
    """`new` where the condition holds; no condition means always, and costs nothing."""
    return new if condition is None else mx.where(condition, new, old)


def choose_on_cpu(condition: mx.array | None, new: mx.array, old: mx.array) -> mx.array:
    """`choose` on the CPU's stream, and never fused: that needs g++, which a Mac may not have."""
    if condition is None:
        return new
    chosen = mx.where(boundary(mx.broadcast_to(condition, new.shape)), new, old, stream=mx.cpu)
    return mx.transpose(chosen, list(range(chosen.ndim)), stream=mx.cpu)


def both(first: mx.array | None, second: mx.array | None) -> mx.array | None:
    if first is None or second is None:
        return second if first is None else first
    return first & second
