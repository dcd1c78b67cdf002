"""Counts what an update would cost on Metal, from a graph that is built and never run."""

import os
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import mlx.core as mx
import mlx.nn as nn

from benchmarks.launches import launches
from mlx_optim.kernels import cpu, gpu, paths
from mlx_optim.kernels.gpu import METAL, Gpu, device
from mlx_optim.kernels.gpu.dialect import VECTOR
from mlx_optim.kernels.gpu.source import PER_THREAD
from mlx_optim.kernels.program import Extent
from mlx_optim.quirks.tracing import records_of

_ADDRESSING = 16
"""Operations with which a thread finds its tensor, its block and its first element."""


class _Recording(Gpu):
    def __init__(self):
        super().__init__(METAL)
        self.programs = []

    def build(self, blueprint):
        self.programs.append(blueprint.program)
        return super().build(blueprint)


def _anywhere(make):
    """MLX builds a Metal kernel's node on any machine while it exports."""

    def kernel(*arguments, **options):
        def call(**given):
            outputs = []
            records_of(lambda x: outputs.extend(real(**given)) or x, mx.array(0))
            return outputs

        real = make(*arguments, **options)
        return call

    return kernel


@contextmanager
def recording_metal():
    """Updates build Metal's kernels, with no trial. Their results cannot be evaluated."""
    backend = _Recording()
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, {paths.SWITCH: "1"}))
        for owner, name, value in (
            (mx.fast, "metal_kernel", _anywhere(mx.fast.metal_kernel)),
            (device, "try_kernel", lambda *_: None),
            (device, "try_norm", lambda *_, **__: None),
            (cpu, "backend", lambda: backend),
            (gpu, "backend", lambda: backend),
        ):
            stack.enter_context(patch.object(owner, name, value))
        yield backend


def metal_launches(optimizer, shapes, dtype):
    """The launches of one update, by primitive."""
    model, gradients = nn.Module(), {"w": [mx.ones(shape, dtype) for shape in shapes]}
    model.w = [mx.ones(shape, dtype) for shape in shapes]
    optimizer.init(model)
    mx.eval(model, gradients, optimizer.state)
    with recording_metal():
        optimizer.update(model, gradients)
    return launches(model, optimizer.state)


def operations_per_element(optimizer, dtype=mx.bfloat16):
    """The instructions of its kernel for a whole block, before the device's compiler joins any.

    Constants and casts of bits are free. Work for a block or a tensor is shared by a thread's
    elements, and a load or a store by a vector's.
    """
    with recording_metal() as backend:
        optimizer.update(*[[mx.ones((256, 256), dtype)]] * 2)
    (program,) = backend.programs

    def access(operand):
        if operand.extent != Extent.ELEMENT:
            return 1 / PER_THREAD
        return 1 / VECTOR + 2 * operand.is_packed

    total = _ADDRESSING / PER_THREAD + sum(map(access, program.operands))
    total += sum(x.dtype == mx.bfloat16 and x.extent == Extent.ELEMENT for x in program.inputs)
    for each in program.instructions:
        if each.operation == "block_max":  # the thread's own, and two exchanges
            total += 1 + 4 / PER_THREAD
        elif each.operation not in ("load", "constant", "bits_as"):
            total += 1 if each.extent == Extent.ELEMENT else 1 / PER_THREAD
    return total
