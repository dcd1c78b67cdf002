"""Ways to steer `mx.compile`, whose fusion pass is the same for Metal, CUDA and the CPU.

The pass grows a kernel backwards from one result, through elementwise operations, to a depth of
11 and about 20 inputs. Another result joins that kernel only if the first one depends on it.
"""

import threading
from collections.abc import Iterable
from functools import cache
from typing import Any

import mlx.core as mx

__all__: list[str] = []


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


def choose(
    condition: mx.array | None, new: mx.array, old: mx.array, stream: Any = None
) -> mx.array:
    """`new` where the condition holds; no condition means always, and costs nothing."""
    return new if condition is None else mx.where(condition, new, old, stream=stream)


def both(first: mx.array | None, second: mx.array | None) -> mx.array | None:
    if first is None or second is None:
        return second if first is None else first
    return first & second


_probing = threading.local()


def _note_call(array: mx.array) -> mx.array:
    _probing.called = True
    return array


_probe = mx.compile(_note_call, shapeless=True)


def _runs_in_python(array: mx.array) -> bool:
    for _ in range(2):  # the first call may only be filling the cache
        _probing.called = False
        _probe(array)
        if not _probing.called:
            return False
    return True


def is_compiling_on() -> bool:
    """False after `mx.disable_compile`, and on Linux without g++."""
    return not _runs_in_python(mx.array(0))


@cache
def _stray_tracer() -> mx.array:
    seen: list[mx.array] = []

    def leak(array: mx.array) -> mx.array:
        seen.append(array)
        return array

    mx.export_function(lambda _: None, leak, mx.array(0))
    return seen[0]


def is_transforming() -> bool:
    """Whether any transformation is tracing this call, whichever arrays it follows.

    A tracer that outlives its own transformation counts as traced during every later one.
    """
    return is_traced(_stray_tracer())


def after(arrays: list[mx.array], earlier: list[mx.array]) -> list[mx.array]:
    """The same arrays, not to be used until `earlier` exist. No gradient flows into those."""
    if _runs_in_python(_stray_tracer()):  # unless nothing can be tracing: each node costs time
        earlier = [mx.stop_gradient(array) for array in earlier]
    return list(mx.depends(arrays, earlier))


def is_traced(array: mx.array) -> bool:
    """Whether the array depends on an input of an enclosing `mx.compile` or `mx.grad`.

    MLX has no query for this, but it inlines a compiled function that is given such an array.
    """
    return _runs_in_python(array) and is_compiling_on()


def is_placeholder(array: mx.array) -> bool:
    """Whether the array stands for a value that an enclosing `mx.compile` will supply later."""
    if not is_traced(array):
        return False
    try:
        mx.eval(array)  # reached only under a transformation; `mx.grad` allows it
    except (ValueError, RuntimeError):
        return True
    return False
