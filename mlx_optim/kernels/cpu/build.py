"""Compiles the runtime and the kernels, and names all that each depends on."""

import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import mlx.core as mx

from mlx_optim.kernels.backend import KernelFailure
from mlx_optim.kernels.cpu.disk import cached

COMPILER = "g++"
MISSING_COMPILER = f"{COMPILER} is not installed."

# No fast math, which would hide NaN from the guard. No fused products either, so that results are
# the fallback's to the bit, on any processor.
FLAGS = [
    "-std=c++20", "-shared", "-fPIC", "-pipe", "-march=native", "-fwrapv",
    "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off",
]  # fmt: skip
# A block's vectors are more than the registers hold, so their order decides how many spill.
_FOR_KERNELS = ["-O2", "-fno-tree-ter", "-fschedule-insns", "-fsched-pressure"]
_FOR_RUNTIME = ["-O1", "-DNDEBUG", "-pthread", "-fvisibility=hidden"]  # -O2 takes seconds more

_HERE = Path(__file__).parent
_PATIENCE_SECONDS = 300


def kernel_library(source: str) -> Path:
    def build(path: Path) -> None:
        files = ["-nostdlib", "-x", "c++", "-", "-lm", "-o", str(path)]
        _run([COMPILER, *FLAGS, *_FOR_KERNELS, *files], f"{COMPILER} failed", source)

    return cached([*_toolchain(), *_FOR_KERNELS, source], build)


def runtime_library() -> Path:
    """It is proved in a child process, where a change in MLX's internals can do no harm."""
    bindings = Path(mx.__file__)
    include, mlx = bindings.parent / "include", bindings.parent / "lib" / "libmlx.so"
    if not (include.is_dir() and mlx.is_file()):
        raise KernelFailure(f"this MLX has no headers and library in {bindings.parent}.")
    release = mx.__version__  # type: ignore[attr-defined]
    unlike = f"they do not work with MLX {release}"

    def build(path: Path) -> None:
        files = ["-isystem", str(include), str(_HERE / "runtime.cpp"), str(mlx), "-o", str(path)]
        _run([COMPILER, *FLAGS, *_FOR_RUNTIME, *files], unlike)
        _run([sys.executable, "-m", f"{__package__}.proof", str(path)], unlike)

    sources = [file.read_text() for file in sorted([*_HERE.glob("*.h"), *_HERE.glob("*.cpp")])]
    versions = [sys.version, release, _identity(bindings), _identity(mlx)]
    return cached([*_toolchain(), *_FOR_RUNTIME, *versions, *sources], build)


@cache
def _toolchain() -> list[str]:
    if (compiler := shutil.which(COMPILER)) is None:
        raise KernelFailure(MISSING_COMPILER)
    # Machines may share a home folder, and -march=native differs between them.
    first_processor = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
    features = [line for line in first_processor if line.startswith(("flags", "Features", "model"))]
    return [_identity(Path(compiler)), *FLAGS, *features]


def _identity(path: Path) -> str:
    status = path.stat()
    return f"{path.resolve()} {status.st_size} {status.st_mtime_ns}"


def _run(command: list[str], meaning: str, given: str = "") -> None:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(_HERE.parents[2]), *sys.path])}
    try:
        done = subprocess.run(
            command,
            input=given,
            capture_output=True,
            errors="replace",
            env=environment,
            timeout=_PATIENCE_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise KernelFailure(f"{meaning} ({error}).") from None
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        telling = next((line for line in lines if "error" in line.lower()), lines[-1])
        raise KernelFailure(f"{meaning} ({telling.strip():.300}).")
