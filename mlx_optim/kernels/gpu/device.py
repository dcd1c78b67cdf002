"""The back end for a GPU: launches, and the trial that each kernel must pass first."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import mlx.core as mx

from mlx_optim.kernels.backend import Blueprint, KernelFailure, Launch, Scalars, warn_once
from mlx_optim.kernels.gpu.norm import combined, norm_kernel, try_norm
from mlx_optim.kernels.gpu.source import THREADGROUP, Dialect, kernel_for
from mlx_optim.kernels.gpu.trial import OnGraph, try_kernel
from mlx_optim.kernels.norms import fallback_norm, pieces
from mlx_optim.kernels.program import Extent, Program
from mlx_optim.precision.residual import HALF
from mlx_optim.quirks.tracing import is_transforming

_WIDEST_GRID = 1 << 30  # its sides are int32
# MLX declares an input with fewer elements in another address space, which makes another kernel.
_FEW = 8


class Gpu:
    # For float32 the graph is one launch as well, and it is MLX's own tested code.
    beats_one_launch = False

    def __init__(self, dialect: Dialect) -> None:
        self.name, self._dialect = dialect.name, dialect
        self._kernel_for = cache(partial(kernel_for, dialect=dialect))
        self._norm_for = cache(self._tried_norm)
        self._verdicts: dict[tuple[Program, bool], KernelFailure | None] = {}

    def build(self, blueprint: Blueprint) -> Launch:
        run = self._runner(blueprint)
        key = (blueprint.program, math.prod(blueprint.shape) < _FEW)
        if key not in self._verdicts:
            sample = blueprint if key[1] else blueprint.of_odd_size()
            self._verdicts[key] = try_kernel(sample, self._runner(sample))
        if failure := self._verdicts[key]:
            raise KernelFailure(*failure.args)  # a new one, which keeps no frames of older steps
        forms = [blueprint.forms[str(operand.name)] for operand in blueprint.program.inputs]

        def launch(scalars: Scalars, columns: list[list[mx.array]]) -> list[list[mx.array]] | None:
            if any((x.shape, x.dtype) != form for form, xs in zip(forms, columns) for x in xs):
                return None
            each = partial(run, scalars)
            if is_transforming():
                each = partial(
                    _differentiable(each, blueprint.on_fallback),
                    *scalars.read_by(blueprint.program),
                )
            return list(map(list, zip(*(each(*row) for row in zip(*columns)))))

        return launch

    def _runner(self, blueprint: Blueprint) -> Callable[..., list[mx.array]]:
        """A function of the numbers and one tensor's inputs. It ignores anything in between."""
        program, size = blueprint.program, math.prod(blueprint.shape)
        kernel, elements = self._kernel_for(program), mx.array(size, mx.uint64)
        shapes, dtypes = zip(*(blueprint.forms[str(output.name)] for output in program.outputs))
        rows = -(-size // _WIDEST_GRID)
        grid = (-(-size // (rows * THREADGROUP)) * THREADGROUP, rows, 1)

        def run(scalars: Scalars, *arrays: mx.array) -> list[mx.array]:
            row = arrays[-len(program.inputs) :]
            if not blueprint.shape:  # Metal would pass a 0-d array by reference
                flags = (operand.extent == Extent.ELEMENT for operand in program.inputs)
                row = tuple(x[None] if is_own else x for x, is_own in zip(row, flags))
            return kernel(  # type: ignore[no-any-return]
                inputs=[elements, *([scalars.words(program)] if program.numbers else []), *row],
                output_shapes=shapes,
                output_dtypes=dtypes,
                grid=grid,
                threadgroup=(THREADGROUP, 1, 1),
            )

        return run

    def norm(self, arrays: Sequence[mx.array]) -> mx.array | None:
        parts = list(pieces(arrays))
        kernels = [self._norm_for(part.dtype, part.size < _FEW) for part in parts]
        if not parts or None in kernels:
            return None

        def run(*parts: mx.array) -> list[mx.array]:
            return [combined([kernel(part) for kernel, part in zip(kernels, parts) if kernel])]

        if is_transforming():
            return _differentiable(run, lambda parts: [fallback_norm(parts)])(*parts)[0]
        return run(*parts)[0]

    def _tried_norm(self, dtype: mx.Dtype, is_small: bool) -> Callable[[mx.array], mx.array] | None:
        if dtype not in (mx.float32, *HALF):
            return None
        kernel = norm_kernel(dtype, self._dialect)
        if failure := try_norm(kernel, dtype, size=_FEW - 1 if is_small else 40_001):
            warn_once(
                "kernel",
                f"The gradients' norm takes the slower fallback, since its {self.name} kernel "
                f"cannot be used: {failure}",
            )
            return None
        return kernel


def _differentiable(
    run: Callable[..., list[mx.array]], on_fallback: OnGraph
) -> Callable[..., list[mx.array]]:
    """Inside mx.compile nothing tells us of an `mx.grad` around the update. It gets the graph."""
    function = mx.custom_function(lambda *arrays: tuple(run(*arrays)))

    @function.vjp
    def _(primals: Any, cotangents: Any, _outputs: Any) -> Any:
        return mx.vjp(lambda *arrays: on_fallback(arrays), _listed(primals), _listed(cotangents))[1]

    return function  # type: ignore[return-value]


def _listed(arrays: Any) -> list[mx.array]:
    return [arrays] if isinstance(arrays, mx.array) else list(arrays)
