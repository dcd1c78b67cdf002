"""Stand-ins for `mx.fast.metal_kernel` and `cuda_kernel` that run the source on the CPU.

For Metal it is the very source that MLX generates for the call. Every buffer lies between pages
that cannot be touched, once against each, and inputs cannot be written. A call runs at once, but
inside `mx.compile` whenever MLX evaluates it.
"""

import ctypes
import mmap
import re
import subprocess
import tempfile
from functools import cache, partial
from importlib.resources import files
from itertools import count, takewhile
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlx_optim.kernels.cpu import build
from mlx_optim.quirks.tracing import is_placeholder

HERE = Path(__file__).parent
CUDA_TYPES = {
    mx.float32: "float",
    mx.float16: "__half",
    mx.bfloat16: "__nv_bfloat16",
    mx.bool_: "bool",
}
_REAL_METAL_KERNEL = mx.fast.metal_kernel
_numbers = count()
_Callback, _callbacks = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_void_p)), []
_MOAT = 1 << 22
_FAULTS = {
    1: "an access is out of bounds or misaligned, or writes an input",
    2: "lanes are missing from a simdgroup",
}

sources = []
"""The whole source of every launch, for tests to count and read."""


class Rejected(RuntimeError):
    """As MLX's own errors at `eval` are."""


def _run(command, given=None):
    done = subprocess.run(command, input=given, capture_output=True, text=True)
    if done.returncode:
        raise Rejected(done.stderr)


@cache
def _folder():
    return tempfile.TemporaryDirectory()


@cache
def _driver():
    path = f"{_folder().name}/driver.so"
    _run(
        ["g++", "-O1", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", HERE / "simulator.cpp", "-o", path]
    )
    return ctypes.CDLL(path, ctypes.RTLD_GLOBAL)


@cache
def _thread_function(source, language):
    """Products are fused, as a GPU's compiler fuses them."""
    _driver()
    zig, path = files("ziglang") / "zig", f"{_folder().name}/{next(_numbers)}.so"
    command = [zig, "clang", "-std=c++14", f"-D{language}", "-O1", "-fPIC", "-nostdinc", "-c"]
    command += ["-march=native", "-ffp-contract=fast", "-Wno-unknown-attributes"]
    command += ["-fsanitize=alignment", "-fsanitize-trap=alignment"]
    command += ["-Werror=double-promotion", "-include", HERE / "simulator.h", "-x", "c++", "-"]
    _run([*command, "-o", f"{path}.o"], source.replace("#pragma unroll", ""))
    _run(["ld", "-shared", f"{path}.o", "-o", path])
    return ctypes.CDLL(path).run_thread


class _Buffer:
    def __init__(self, contents, at_the_end, writable):
        pages = -(-len(contents) // mmap.PAGESIZE) * mmap.PAGESIZE
        self._memory = mmap.mmap(-1, pages + 2 * _MOAT)
        base = np.frombuffer(self._memory, np.uint8).ctypes.data
        self._start = _MOAT + (pages - len(contents)) * at_the_end
        self._end, self.address = self._start + len(contents), base + self._start
        self._memory[self._start : self._end] = contents
        protect = ctypes.CDLL(None).mprotect
        protect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
        protect(base, len(self._memory), 0)
        protect(base + _MOAT, pages, mmap.PROT_READ | mmap.PROT_WRITE * writable)

    def contents(self):
        return self._memory[self._start : self._end]


def _launch(source, language, inputs, output_shapes, output_dtypes, grid, threadgroup):
    sources.append(source)
    function = _thread_function(source, language)
    if grid[2] != 1 or threadgroup[1:] != (1, 1) or threadgroup[0] % 32 or threadgroup[0] > 1024:
        raise Rejected(f"error: the grid {grid} in groups of {threadgroup} is not simulated")
    blanks = [mx.zeros(*form) for form in zip(output_shapes, output_dtypes)]
    run = partial(_simulate, function, [blank.nbytes for blank in blanks], grid, threadgroup)
    if any(map(is_placeholder, inputs)):
        return _later(run, [mx.contiguous(x) for x in inputs], blanks)
    given = [np.array(mx.contiguous(x.flatten()).view(mx.uint8)).tobytes() for x in inputs]
    return [
        mx.array(np.frombuffer(contents, np.uint8)).view(blank.dtype).reshape(blank.shape)
        for contents, blank in zip(run(given), blanks)
    ]


def _simulate(function, sizes, grid, threadgroup, given):
    results = []
    for at_the_end, rubbish in ((True, b"\x55"), (False, b"\xaa")):
        outputs = [_Buffer(rubbish * size, at_the_end, True) for size in sizes]
        buffers = [_Buffer(contents, at_the_end, False) for contents in given] + outputs
        addresses = (ctypes.c_void_p * len(buffers))(*(buffer.address for buffer in buffers))
        if fault := _driver().simulate(function, addresses, *grid[:2], threadgroup[0]):
            raise Rejected(f"error: {_FAULTS[fault]}")
        results.append([output.contents() for output in outputs])
    if results[0] != results[1]:
        raise Rejected("error: part of an output is never written")
    return results[0]


@cache
def _node():
    mlx, headers = Path(mx.__file__).parent, Path(build.__file__).parent
    source, library = HERE / "simulator_node.cpp", mlx / "lib" / "libmlx.so"
    command = ["g++", "-std=c++20", "-shared", "-fPIC", f"-I{headers}", f"-I{mlx / 'include'}"]
    ingredients = [source.read_text(), build.runtime_library().name]
    path = build.cached(ingredients, lambda path: _run([*command, source, library, "-o", path]))
    node = ctypes.PyDLL(path).node
    node.restype = held = ctypes.py_object
    node.argtypes = [_Callback, held, held, ctypes.c_size_t, held, held]
    return node


def _later(run, inputs, blanks):
    """An error in the callback cannot be raised, and pytest fails the test for that."""
    sizes, count = [x.nbytes for x in inputs], len(inputs)

    def callback(buffers):
        results = run([ctypes.string_at(buffers[at], size) for at, size in enumerate(sizes)])
        for at, contents in enumerate(results, count):
            ctypes.memmove(buffers[at], contents, len(contents))

    _callbacks.append(_Callback(callback))
    layout = object.__basicsize__, mx.array, mx.array(False).__copy__
    return _node()(_callbacks[-1], inputs, blanks, *layout)


def _entry(call):
    return (
        f'\nextern "C" void run_thread(void** buffers, uint3 position, uint3 grid) {{ {call}; }}\n'
    )


def metal_kernel(name, input_names, output_names, source, header=""):
    real = _REAL_METAL_KERNEL(name, input_names, output_names, source, header=header)

    def call(inputs, output_shapes, output_dtypes, grid, threadgroup):
        records, forms = [], {"output_shapes": output_shapes, "output_dtypes": output_dtypes}
        mx.export_function(
            records.append,
            lambda *arrays: real(inputs=list(arrays), grid=grid, threadgroup=threadgroup, **forms),
            *(mx.zeros(x.shape, x.dtype) for x in inputs),
        )
        (record,) = [each for each in records if each.get("name") == "CustomKernel"]
        function, whole, *rest = record["arguments"]
        sides = list(takewhile(lambda x: isinstance(x, int), rest))[-6:]  # a hash may come first
        if not whole.isascii():
            raise Rejected("error: the source is not ASCII")
        if max(map(int, re.findall(r"\[\[buffer\((\d+)\)\]\]", whole))) > 30:
            raise Rejected("error: Metal has only 31 buffers")
        arguments = [
            {"thread_position_in_grid": "position", "threads_per_grid": "grid"}[attribute]
            if not index
            else f"{'*' * (passing == '&')}({declared}*)(uint64_t)buffers[{index}]"
            for declared, passing, attribute, index in re.findall(
                r"^  (.*?)([*&]?) \w+ \[\[(\w+)(?:\((\d+)\))?\]\]", whole, re.MULTILINE
            )
        ]
        whole += _entry(f"{function}({', '.join(arguments)})")
        return _launch(whole, "METAL", inputs, *forms.values(), tuple(sides[:3]), tuple(sides[3:]))

    return call


def cuda_function(name, input_names, output_names, source, input_dtypes, output_dtypes):
    """The function that MLX's source says it wraps around a body. Its CPU build cannot."""

    def spelt(dtype):
        return CUDA_TYPES.get(dtype, str(dtype).rpartition(".")[2] + "_t")

    parameters = [f"const {spelt(dtype)}* {n}" for n, dtype in zip(input_names, input_dtypes)]
    parameters += [f"{spelt(dtype)}* {n}" for n, dtype in zip(output_names, output_dtypes)]
    function = f"__global__ void {name}({', '.join(parameters)}) {{\n{source}\n}}"
    text = f"namespace mlx {{ namespace core {{ namespace cu {{\n{function}\n}}}}}}\n"
    return text, [parameter.rpartition(" ")[0] for parameter in parameters]


def cuda_kernel(name, input_names, output_names, source, header=""):
    def call(inputs, output_shapes, output_dtypes, grid, threadgroup):
        dtypes = [x.dtype for x in inputs], output_dtypes
        text, types = cuda_function(name, input_names, output_names, source, *dtypes)
        arguments = ", ".join(f"({type})buffers[{at}]" for at, type in enumerate(types))
        whole = header + text + _entry(f"mlx::core::cu::{name}({arguments})")
        rounded = (-(-grid[0] // threadgroup[0]) * threadgroup[0], *grid[1:])
        return _launch(whole, "CUDA", inputs, output_shapes, output_dtypes, rounded, threadgroup)

    return call
