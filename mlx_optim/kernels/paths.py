"""The one place that chooses between generated kernels and the graph path."""

import os
import sys
from collections.abc import Sequence

import mlx.core as mx

from mlx_optim import checks
from mlx_optim.fusion import is_compiling_on, is_transforming
from mlx_optim.kernels import cpu
from mlx_optim.kernels.backend import Backend
from mlx_optim.kernels.norms import graph_norm

SWITCH = "MLX_OPTIM_KERNELS"


def choose_backend(in_compiled_step: bool = False) -> Backend | None:
    """The back end for the update that is being built, or None for the graph path.

    Args:
        in_compiled_step: The transformation around this call, if any, is known to be `mx.compile`.
    """
    if not checks.flag(SWITCH, os.environ.get(SWITCH) or True):
        return None
    if mx.default_device() != mx.cpu or sys.platform != "linux":
        return None
    if not is_compiling_on():  # `mx.disable_compile` is for debugging, and so is MLX without g++
        cpu.warn_without_compiler()
        return None
    if is_transforming() and not in_compiled_step:  # mx.grad, mx.vmap or mx.export_function
        return None
    return cpu.backend()


def global_norm(arrays: Sequence[mx.array], in_compiled_step: bool = False) -> mx.array:
    """The norm of all the arrays' elements together."""
    backend = choose_backend(in_compiled_step)
    size = backend.norm(arrays) if backend and arrays else None
    return graph_norm(arrays) if size is None else size
