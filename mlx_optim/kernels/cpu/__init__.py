"""Kernels on MLX's CPU back end, on Linux: C++ loops behind a primitive of our own."""

import shutil
from functools import cache

from mlx_optim.kernels.backend import KernelFailure, warn_once
from mlx_optim.kernels.cpu.build import error_summary, runtime_library, why_unusable
from mlx_optim.kernels.cpu.runtime import Runtime
from mlx_optim.quirks.compiler import MLX_COMPILER, build_error


@cache
def backend() -> Runtime | str:
    """The back end, or why there is none."""
    try:
        return Runtime(runtime_library())
    except KernelFailure as failure:
        return _warn(str(failure))


@cache
def missing_compiler() -> str | None:
    return None if shutil.which(MLX_COMPILER) else _warn(f"{MLX_COMPILER} is not installed.")


@cache
def why_mlx_cannot_compile() -> str | None:
    """Why `mx.compile` fails on the CPU, or None. Call this only while compilation is enabled."""
    if (error := build_error()) is None:
        return None
    return why_unusable([MLX_COMPILER]) or (
        f"MLX cannot build or load its kernels ({error_summary(error)}). "
        "Set MLX_CPU_CACHE_DIR to a folder that you can write to, and that is not mounted noexec."
    )


def _warn(cause: str) -> str:
    warn_once(
        "cpu",
        "mlx_optim takes the slower fallback, which MLX_OPTIM_KERNELS=0 selects without this "
        f"warning. Its CPU kernels cannot be used: {cause}",
    )
    return cause
