"""Detects whether MLX is tracing, for which MLX has no API, and reads what a trace records."""

import io
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_optim.quirks.capture import Captured

_probing = threading.local()


class Trace(NamedTuple):
    """Which transformation is tracing an update. It is detected once, and passed down."""

    is_captured: bool = False
    """`mx.compile`, with the optimizer's state among its inputs."""
    is_uncaptured: bool = False
    """`mx.compile`, without that state."""
    may_be_mapped: bool = False
    """Perhaps `mx.vmap`, or a shapeless `mx.compile`. Neither has a rule for `mx.depends`."""


def records_of(function: Callable[..., Any], *examples: mx.array) -> list[Any]:
    """The function's inputs, constants, primitives and outputs. MLX calls this experimental."""
    records: list[Any] = []
    mx.export_function(records.append, function, *examples)
    return records


@cache
def arguments_of(operation: Callable[..., mx.array], *dtypes: mx.Dtype) -> list[Any]:
    """The arguments that tell operations of one primitive apart, such as `log2` from `log`.

    They are values of C++ enums, so they are read from the installed MLX.
    """
    records = records_of(operation, *(mx.zeros((2, 2), dtype) for dtype in dtypes))
    return [record["arguments"] for record in records if record["type"] == "primitive"][-1]  # type: ignore[no-any-return]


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


@contextmanager
def uncompiled() -> Iterator[None]:
    """Disable `mx.compile`. On the CPU's stream it would run g++, which a Mac may not have."""
    was_on = is_compiling_on()
    mx.disable_compile()
    try:
        yield
    finally:
        if was_on:
            mx.enable_compile()


@contextmanager
def tracing_on_cpu() -> Iterator[None]:
    """For a trace on the CPU's stream. `is_transforming` answers as if compiling were still on."""
    _probing.is_tracing = is_compiling_on()
    try:
        with uncompiled(), mx.stream(mx.cpu):
            yield
    finally:
        _probing.is_tracing = False


def placeholders(like: Sequence[mx.array]) -> list[mx.array]:
    """Tracers that have outlived their trace. They have no data, and no way to compute any."""
    leaked: list[mx.array] = []

    def leak(*tracers: mx.array) -> mx.array:
        leaked.extend(tracers)
        return tracers[0]

    records_of(leak, *like, mx.array(0))
    return leaked[:-1]


@cache
def _leaked_tracer() -> mx.array:
    return placeholders([mx.array(0)])[0]


def is_transforming() -> bool:
    """Whether any transformation is tracing this call, whichever arrays it traces.

    A tracer that outlives its own transformation counts as traced during every later one.
    """
    return getattr(_probing, "is_tracing", False) or is_traced(_leaked_tracer())


def is_shapeless() -> bool:
    """Whether `mx.compile(shapeless=True)` is tracing. Only then does a broadcast add this node.

    The node is a `StopGradient`, by which the broadcast records both shapes.
    """
    if not is_transforming():
        return False
    mx.export_to_dot(dot := io.StringIO(), mx.broadcast_arrays(mx.array(0), mx.array([0, 0]))[0])
    return "StopGradient" in dot.getvalue()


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


def after(arrays: list[mx.array], earlier: list[mx.array]) -> list[mx.array]:
    """The same arrays, not to be used until `earlier` exist. No gradient flows into those."""
    if _runs_in_python(_leaked_tracer()):  # only if a trace may be running: nodes cost time
        earlier = [mx.stop_gradient(array) for array in earlier]
    return list(mx.depends(arrays, earlier))


def require_working_probes() -> None:
    """Raise if tracing is misdetected, since a compiled step could silently repeat its update."""
    if not _probes_work(is_compiling_on()):
        raise RuntimeError(
            "mlx_optim cannot tell when this version of MLX is compiling, so its updates could be "
            "wrong. Upgrade mlx_optim, or install an MLX that it was tested with."
        )


@cache
def _probes_work(claims_to_compile: bool) -> bool:
    captured, plain = Captured(array=mx.array(0)), mx.array(0)
    verdicts: list[tuple[bool, ...]] = []

    def watch(array: mx.array) -> mx.array:
        verdicts.append((is_placeholder(array), is_traced(captured["array"]), is_traced(plain)))
        return array

    compiled = mx.compile(watch, inputs=captured)
    for _ in range(3):
        compiled(mx.array(0))
    compiles = len(verdicts) < 3  # as a process's first compiled function, it is traced twice
    return compiles == claims_to_compile and set(verdicts) == {(compiles, compiles, False)}
