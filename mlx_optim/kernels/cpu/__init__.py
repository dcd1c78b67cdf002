"""Kernels on MLX's CPU back end, on Linux: C++ loops behind a primitive of our own."""

import shutil
from functools import cache

from mlx_optim.kernels.backend import KernelFailure, warn_once
from mlx_optim.kernels.cpu.build import COMPILER, MISSING_COMPILER, runtime_library
from mlx_optim.kernels.cpu.runtime import Runtime


@cache
def backend() -> Runtime | str:
    """The back end, or why there is none."""
    try:
        return Runtime(runtime_library())
    except KernelFailure as failure:
        return _warn(str(failure))


@cache
def missing_compiler() -> str | None:
    return None if shutil.which(COMPILER) else _warn(MISSING_COMPILER)


def _warn(cause: str) -> str:
    warn_once(
        "cpu",
        "mlx_optim takes the slower fallback, which MLX_OPTIM_KERNELS=0 selects without this "
        f"warning. Its CPU kernels cannot be used: {cause}",
    )
    return cause
