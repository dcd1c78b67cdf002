"""Compiles the runtime and the kernels, and caches each under all that it depends on."""

import sys
from functools import cache
from pathlib import Path

import mlx.core as mx

from mlx_optim.kernels.backend import KernelFailure
from mlx_optim.kernels.cpu import compiler
from mlx_optim.kernels.cpu.disk import cached

# No fast math, which would hide NaN from the guard. No fused multiply-add either, so that results
# match the fallback bit for bit on any processor.
FLAGS = [
    compiler.STANDARD, "-shared", "-fPIC", "-pipe", "-march=native", "-fwrapv",
    "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off",
]  # fmt: skip
_FOR_KERNELS = ["-O2"]
# A block has more vectors than there are registers, so instruction order decides how many spill.
_GCC_SCHEDULING = ["-fno-tree-ter", "-fschedule-insns", "-fsched-pressure"]
_FOR_RUNTIME = ["-O1", "-DNDEBUG", "-pthread", "-fvisibility=hidden"]  # -O2 takes seconds more

_HERE = Path(__file__).parent
_SOURCES = (".h", ".cpp", ".S")


def kernel_library(source: str) -> Path:
    flags = _FOR_KERNELS + ([] if _is_clang() else _GCC_SCHEDULING)

    def build(path: Path) -> None:
        files = ["-nostdlib", "-x", "c++", "-", "-lm", "-o", str(path)]
        compiler.compile_with([*FLAGS, *flags, *files], f"{compiler.name()} failed", source)

    return cached([*_toolchain(), *flags, source], build)


def runtime_library() -> Path:
    """Build the runtime, and test it in a child process, where a crash can do no harm."""
    bindings = Path(mx.__file__)
    include, mlx = bindings.parent / "include", bindings.parent / "lib" / "libmlx.so"
    if not (include.is_dir() and mlx.is_file()):
        raise KernelFailure(f"this MLX has no headers and library in {bindings.parent}.")
    release = mx.__version__  # type: ignore[attr-defined]
    unlike = f"they do not work with MLX {release}"

    def build(path: Path) -> None:
        files = ["-isystem", str(include), str(_HERE / "runtime.cpp"), str(mlx), "-o", str(path)]
        files = [str(_HERE / "waiters.S"), *files] if _is_clang() else files
        compiler.compile_with([*FLAGS, *_FOR_RUNTIME, *files], f"{unlike} and {compiler.name()}")
        compiler.run([sys.executable, "-m", f"{__package__}.proof", str(path)], unlike)

    sources = [file.read_text() for file in sorted(_HERE.glob("*.*")) if file.suffix in _SOURCES]
    versions = [sys.version, release, _identity(bindings), _identity(mlx)]
    return cached([*_toolchain(), *_FOR_RUNTIME, *versions, *sources], build)


@cache
def _toolchain() -> list[str]:
    """The compiler's version, and then all else that its output depends on."""
    # Machines may share a home folder, and -march=native differs between them.
    first_processor = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
    features = [line for line in first_processor if line.startswith(("flags", "Features", "model"))]
    return [compiler.version(), *compiler.command(), *FLAGS, *features]


def _is_clang() -> bool:
    return "clang" in _toolchain()[0]


def _identity(path: Path) -> str:
    status = path.stat()
    return f"{path.resolve()} {status.st_size} {status.st_mtime_ns}"
