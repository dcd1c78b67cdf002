"""Kernels on Metal and CUDA, through `mx.fast`. Each is tried on the device before it is used."""

from functools import cache

import mlx.core as mx

from mlx_optim.kernels.gpu.device import Gpu
from mlx_optim.kernels.gpu.dialect import CUDA, METAL


@cache
def backend() -> Gpu:
    return Gpu(METAL if mx.metal.is_available() else CUDA)
