"""The one place that chooses between generated kernels and the fallback."""

import os
import sys
from collections.abc import Sequence

import mlx.core as mx

from mlx_optim.kernels import cpu, gpu
from mlx_optim.kernels.backend import Backend, warn_once
from mlx_optim.kernels.norms import fallback_norm
from mlx_optim.options import checks
from mlx_optim.quirks.tracing import is_compiling_on, is_shapeless, is_transforming

SWITCH = "MLX_OPTIM_KERNELS"


def disable_compile_if_broken() -> None:
    """Otherwise every compiled function would fail when evaluated, a model's activations too."""
    compiles_on_cpu = mx.default_device() == mx.cpu and is_compiling_on()
    if compiles_on_cpu and (why := cpu.why_mlx_cannot_compile()):
        mx.disable_compile()
        warn_once("cpu", f"mlx_optim has disabled mx.compile, and takes the slower fallback: {why}")


def choose_path(in_compiled_step: bool = False) -> Backend | str:
    """The back end for the update that is being built, or why it takes the fallback.

    Args:
        in_compiled_step: The transformation around this call, if any, is known to be `mx.compile`.
    """
    if (setting := os.environ.get(SWITCH)) and not checks.flag(SWITCH, setting):
        return f"{SWITCH} is off"
    is_linux_cpu = mx.default_device() == mx.cpu and sys.platform == "linux"
    if not is_compiling_on():  # someone is debugging a rule, or MLX has found no compiler
        return (is_linux_cpu and cpu.missing_compiler()) or "mx.compile is disabled"
    if is_transforming() and not in_compiled_step:
        return "mx.grad, mx.vmap or mx.export_function may be tracing the update"
    if in_compiled_step and is_shapeless():
        return "a shapeless mx.compile cannot hold a custom kernel"
    if is_linux_cpu:
        return cpu.backend()
    return gpu.backend() if mx.default_device() == mx.gpu else "CPU kernels need Linux"


def global_norm(arrays: Sequence[mx.array], in_compiled_step: bool = False) -> mx.array:
    """The norm of all the arrays' elements together."""
    path = choose_path(in_compiled_step)
    size = None if isinstance(path, str) or not arrays else path.norm(arrays)
    return fallback_norm(arrays) if size is None else size
