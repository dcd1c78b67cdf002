"""The Python side of `runtime.cpp`."""

import ctypes
import math
import os
import sys
import weakref
from array import array
from collections.abc import Iterable, Sequence
from ctypes import c_int, c_size_t, c_void_p, py_object
from functools import cache
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_optim.kernels.backend import Blueprint, KernelFailure, Launch, Scalars
from mlx_optim.kernels.cpu.build import kernel_library
from mlx_optim.kernels.cpu.source import source_of
from mlx_optim.kernels.norms import fallback_norm
from mlx_optim.kernels.passes import Pass, is_temporary, passes_of
from mlx_optim.kernels.program import REDUCTIONS, Axes, Extent, Operand, Program
from mlx_optim.precision.blocks import BLOCK, block_count

# Memory bandwidth saturates long before all of a large machine's cores are busy.
_MOST_THREADS = 16
_PER_BLOCK = {Extent.TENSOR: 0, Extent.BLOCK: 1, Extent.ELEMENT: BLOCK}
_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "start": (None, [c_size_t, py_object, py_object]),
    "use_threads": (None, [c_int]),
    "reuse_memory": (None, [ctypes.c_bool]),
    "prepare": (c_void_p, [*[c_size_t] * 3, py_object, c_void_p, c_size_t, c_void_p, py_object]),
    "add_pass": (None, [*[c_void_p] * 2, *[c_size_t] * 3, *[c_void_p] * 2, c_size_t, c_void_p]),
    "release": (None, [c_void_p]),
    "launch": (py_object, [c_void_p, py_object, py_object, c_size_t]),
    "norm": (py_object, [py_object, py_object]),
}


class Runtime:
    name = "CPU"

    def __init__(self, path: Path) -> None:
        self._library = library = _opened(path)
        for name, (result, arguments) in _SIGNATURES.items():
            function = getattr(library, name)
            function.restype, function.argtypes = result, arguments
        library.start(object.__basicsize__, mx.array, mx.array(False).__copy__)
        self.use_threads(min(_usable_cores(), _MOST_THREADS))

    def beats_one_launch(self, tensors: int, size: int) -> bool:
        return True  # the fallback uses one thread, and cannot work in place

    def use_threads(self, count: int) -> None:
        self._library.use_threads(count)

    def reuse_memory(self, reuses: bool) -> None:
        self._library.reuse_memory(reuses)

    def build(self, blueprint: Blueprint) -> Launch:
        program, library = blueprint.program, self._library
        forms = [blueprint.forms.get(str(x.name), ((), x.dtype)) for x in program.operands]
        passes = passes_of(blueprint, mixes_reductions=True)
        temporaries = {  # the loop may read a block past an array's end
            x.name: 4 * BLOCK * (block_count(x.axes.reduced_size if x.axes else each.size) + 1)
            for each in passes
            for x in each.program.outputs
            if is_temporary(x)
        }
        # Only the last pass works in place, since the others' inputs are still needed.
        inputs, last = [x.name for x in program.inputs], passes[-1].program.outputs
        replaces = [
            inputs.index(x.name) if x in last and x.name in inputs else -1 for x in program.operands
        ]
        bodies = [_body(each.without_sizes().program) for each in passes]
        kernel = library.prepare(
            math.prod(blueprint.shape),
            len(program.numbers),
            len(program.inputs),
            [mx.zeros(*form) for form in forms],
            _c_array("i", replaces),
            len(temporaries),
            _c_array("L", temporaries.values()),
            blueprint.on_fallback,
        )
        for each, body in zip(passes, bodies):
            library.add_pass(kernel, body, *_description(each, program, list(temporaries)))

        def launch(scalars: Scalars, columns: list[list[mx.array]]) -> Any:
            return library.launch(kernel, scalars.read_by(program), columns, len(columns[0]))

        weakref.finalize(launch, library.release, kernel).atexit = False
        return launch

    def norm(self, arrays: Sequence[mx.array]) -> mx.array | None:
        return self._library.norm(list(arrays), _norm_on_fallback)  # type: ignore[no-any-return]


def _description(part: Pass, whole: Program, temporaries: list[str | int]) -> tuple[Any, ...]:
    """The arguments of `add_pass` that follow the loop itself."""
    operands, inputs = part.program.operands, len(part.program.numbers + part.program.inputs)
    readable = [x.name for x in whole.numbers + whole.inputs]
    writable = [*(None for _ in readable), *(x.name for x in whole.outputs), *temporaries]

    def argument(at: int, x: Operand) -> tuple[int, int, int]:
        position = (readable if at < inputs and not is_temporary(x) else writable).index(x.name)
        block_bytes = 0 if x.axes else _PER_BLOCK[x.extent] * x.dtype.size >> x.is_packed
        return position, block_bytes, ("", *REDUCTIONS).index(x.reduction)

    return (
        part.size,
        inputs,
        len(operands),
        _c_array("l", (n for at, x in enumerate(operands) for n in argument(at, x))),
        _c_array("l", (n for x in operands for n in (x.axes or Axes(1, 1, 1))[1:])),
        len(part.parameters),
        _c_array("f", part.parameters),
    )


def _c_array(code: str, values: Iterable[Any]) -> bytes:
    return array(code, values).tobytes()


def _usable_cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _norm_on_fallback(arrays: list[mx.array]) -> list[mx.array]:
    """The runtime holds no reference to this function, so it must live as long as the module."""
    return [fallback_norm(arrays)]


@cache
def _body(program: Program) -> c_void_p:
    return ctypes.cast(_opened(kernel_library(source_of(program))).kernel, c_void_p)


def _opened(path: Path) -> ctypes.PyDLL:
    try:
        return ctypes.PyDLL(str(path))
    except OSError as error:
        raise KernelFailure(f"{error}.") from None
