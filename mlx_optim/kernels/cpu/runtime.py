"""The Python side of `runtime.cpp`."""

import ctypes
import math
import os
import sys
import weakref
from collections.abc import Sequence
from ctypes import c_int, c_size_t, c_void_p, py_object
from functools import cache
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_optim.kernels.backend import Blueprint, KernelFailure, Launch, Scalars
from mlx_optim.kernels.cpu.build import kernel_library
from mlx_optim.kernels.cpu.source import source_of
from mlx_optim.kernels.norms import fallback_norm
from mlx_optim.kernels.program import Extent, Program
from mlx_optim.precision.blocks import BLOCK

# Memory bandwidth saturates long before all of a large machine's cores are busy.
_MOST_THREADS = 16
_PER_BLOCK = {Extent.TENSOR: 0, Extent.BLOCK: 1, Extent.ELEMENT: BLOCK}
_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "start": (None, [c_size_t, py_object, py_object]),
    "use_threads": (None, [c_int]),
    "reuse_memory": (None, [ctypes.c_bool]),
    "prepare": (c_void_p, [c_void_p, *[c_size_t] * 3, py_object, c_void_p, c_void_p, py_object]),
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
        examples = [
            mx.zeros(*blueprint.forms.get(str(x.name), ((), x.dtype))) for x in program.operands
        ]
        block_bytes = [_PER_BLOCK[x.extent] * x.dtype.size >> x.is_packed for x in program.operands]
        replaces = [
            program.inputs.index(x) if x in program.inputs else -1 for x in program.operands
        ]
        kernel = library.prepare(
            _body(program),
            math.prod(blueprint.shape),
            len(program.numbers),
            len(program.inputs),
            examples,
            (c_int * len(examples))(*block_bytes),
            (c_int * len(examples))(*replaces),
            blueprint.on_fallback,
        )

        def launch(scalars: Scalars, columns: list[list[mx.array]]) -> Any:
            return library.launch(kernel, scalars.read_by(program), columns, len(columns[0]))

        weakref.finalize(launch, library.release, kernel).atexit = False
        return launch

    def norm(self, arrays: Sequence[mx.array]) -> mx.array | None:
        return self._library.norm(list(arrays), _norm_on_fallback)  # type: ignore[no-any-return]


def _usable_cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _norm_on_fallback(arrays: list[mx.array]) -> list[mx.array]:
    return [fallback_norm(arrays)]


@cache
def _body(program: Program) -> c_void_p:
    return ctypes.cast(_opened(kernel_library(source_of(program))).kernel, c_void_p)


def _opened(path: Path) -> ctypes.PyDLL:
    try:
        return ctypes.PyDLL(str(path))
    except OSError as error:
        raise KernelFailure(f"{error}.") from None
