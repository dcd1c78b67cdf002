"""The back end for a GPU: launches, and the trial that each kernel must pass first."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import mlx.core as mx

from mlx_optim.kernels.backend import Blueprint, KernelFailure, Launch, Scalars, warn_once
from mlx_optim.kernels.gpu import source
from mlx_optim.kernels.gpu.norm import TENSORS, PartialNorms, norm_kernel, try_norm
from mlx_optim.kernels.gpu.source import FEW, PER_THREAD, THREADGROUP, Dialect, filler
from mlx_optim.kernels.gpu.trial import OnFallback, Run, try_kernel
from mlx_optim.kernels.norms import fallback_norm
from mlx_optim.kernels.pacing import LARGE
from mlx_optim.kernels.program import Extent, Program
from mlx_optim.precision.blocks import BLOCK
from mlx_optim.precision.residual import HALF
from mlx_optim.quirks.tracing import is_transforming

_MOST_FOR_32_BITS = 1 << 31
_MOST_TENSORS = 8  # each thread has to pick its own tensor's buffers


class Gpu:
    def __init__(self, dialect: Dialect) -> None:
        self.name, self._dialect = dialect.name, dialect
        self._kernel_for = cache(partial(source.kernel_for, dialect=dialect))
        self._norm_for = cache(self._checked_norm_kernel)
        self._verdicts: dict[tuple[Program, int, str, bool], KernelFailure | None] = {}

    def beats_one_launch(self, tensors: int, size: int) -> bool:
        """A kernel is faster only if several tensors share a launch.

        It is not used under a transformation, since `mx.vmap` and `mx.jvp` cannot go through a
        custom kernel in a compiled step.
        """
        return tensors > 2 and FEW <= size < LARGE and not is_transforming()

    def build(self, blueprint: Blueprint) -> Launch:
        program, size = blueprint.program, math.prod(blueprint.shape)
        forms = [blueprint.forms[str(operand.name)] for operand in program.inputs]
        room = (self._dialect.most_buffers - 2 - len(program.outputs)) // len(forms)
        together = max(1, min(room, _MOST_TENSORS)) if FEW <= size < LARGE else 1
        run = self._runner(blueprint, together, index := _index_type(size))
        if (key := (program, together, index, size < FEW)) not in self._verdicts:
            sample = blueprint if size < FEW else blueprint.of_odd_size()
            self._verdicts[key] = try_kernel(
                sample, self._runner(sample, together, index), together
            )
        if failure := self._verdicts[key]:
            raise KernelFailure(*failure.args)  # a fresh exception holds no earlier step's frames

        def launch(scalars: Scalars, columns: list[list[mx.array]]) -> list[list[mx.array]] | None:
            if any((x.shape, x.dtype) != form for form, xs in zip(forms, columns) for x in xs):
                return None
            each: Callable[..., list[mx.array]] = partial(run, scalars)
            if is_transforming():
                numbers = scalars.read_by(program)
                after_numbers = partial(_without_first, len(numbers), each)
                each = partial(_differentiable(after_numbers, blueprint.on_fallback), *numbers)
            arrays, step = [x for row in zip(*columns) for x in row], together * len(forms)
            new = [x for at in range(0, len(arrays), step) for x in each(*arrays[at : at + step])]
            return [new[at :: len(program.outputs)] for at in range(len(program.outputs))]

        return launch

    def _runner(self, blueprint: Blueprint, together: int, index: str) -> Run:
        program, size = blueprint.program, math.prod(blueprint.shape)
        kernel, elements = self._kernel_for(program, together, index), mx.array(size, mx.uint64)
        shapes, dtypes = zip(*(blueprint.forms[str(output.name)] for output in program.outputs))
        threads = -(-size // BLOCK) * (BLOCK // PER_THREAD)
        is_packed = source.packs_numbers(program, together, self._dialect)
        width = -(-threads // THREADGROUP) * THREADGROUP

        def run(scalars: Scalars, *arrays: mx.array) -> list[mx.array]:
            count = len(arrays) // len(program.inputs)
            if not blueprint.shape:  # Metal would pass a 0-d array by reference
                flags = (operand.extent == Extent.ELEMENT for operand in program.inputs)
                arrays = tuple(x[None] if is_own else x for x, is_own in zip(arrays, flags))
            if is_packed:
                numbers = [scalars.words(program)]
            else:
                numbers = [number.reshape(()) for number in scalars.read_by(program)]
            spare = arrays[: len(program.inputs)] * (together - count)
            joined: list[mx.array] = kernel(
                inputs=[elements, *numbers, *arrays, *map(filler, spare)],
                output_shapes=shapes if count == 1 else [(count * x[0], *x[1:]) for x in shapes],
                output_dtypes=dtypes,
                grid=(width, count, 1),
                threadgroup=(THREADGROUP, 1, 1),
            )
            if count == 1:
                return joined
            return [x for row in zip(*(mx.split(x, count) for x in joined)) for x in row]  # views

        return run

    def norm(self, arrays: Sequence[mx.array]) -> mx.array | None:
        # Metal would pass a 0-d array by reference.
        arrays = [array if array.ndim else array[None] for array in arrays if array.size]
        if not arrays or not all(self._norm_for(*kind) for kind in set(map(_kind, arrays))):
            return None
        if is_transforming():
            return _differentiable(self._norm, lambda x: [fallback_norm(x)])(*arrays)[0]
        return self._norm(*arrays)[0]

    def _norm(self, *arrays: mx.array) -> list[mx.array]:
        """Reduce partial norms repeatedly, until one is left. Tensors keep the model's order."""
        alike: dict[tuple[mx.Dtype, bool, str], list[mx.array]] = {}
        for array in arrays:
            alike.setdefault(_kind(array), []).append(array)
        parts = []
        for kind, members in alike.items():
            if (kernel := self._norm_for(*kind)) is None:
                return [fallback_norm(arrays)]
            parts += [kernel(members[at : at + TENSORS]) for at in range(0, len(members), TENSORS)]
        return [parts[0].reshape(())] if sum(x.size for x in parts) == 1 else self._norm(*parts)

    def _checked_norm_kernel(
        self, dtype: mx.Dtype, is_small: bool, index: str
    ) -> PartialNorms | None:
        if dtype not in (mx.float32, *HALF):
            return None
        kernel = norm_kernel(dtype, index, self._dialect)
        if failure := try_norm(kernel, dtype, size=FEW - 1 if is_small else 40_001):
            warn_once(
                "kernel",
                f"The gradients' norm takes the slower fallback, since its {self.name} kernel "
                f"cannot be used: {failure}",
            )
            return None
        return kernel


def _index_type(size: int) -> str:
    return "uint" if size <= _MOST_FOR_32_BITS else "ulong"


def _kind(array: mx.array) -> tuple[mx.Dtype, bool, str]:
    return array.dtype, array.size < FEW, _index_type(array.size)


def _without_first(count: int, function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments[count:])


def _differentiable(
    run: Callable[..., list[mx.array]], on_fallback: OnFallback
) -> Callable[..., list[mx.array]]:
    """Give a kernel the fallback's gradient.

    Inside `mx.compile`, an `mx.grad` around the update cannot be detected.
    """
    function = mx.custom_function(lambda *arrays: tuple(run(*arrays)))

    @function.vjp
    def _(primals: Any, cotangents: Any, _outputs: Any) -> Any:
        return mx.vjp(lambda *arrays: on_fallback(arrays), _listed(primals), _listed(cotangents))[1]

    return function  # type: ignore[return-value]


def _listed(arrays: Any) -> list[mx.array]:
    return [arrays] if isinstance(arrays, mx.array) else list(arrays)
