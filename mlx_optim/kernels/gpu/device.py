"""The back end for a GPU: it launches a kernel only once that has passed its trial."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import mlx.core as mx

from mlx_optim.kernels.backend import Blueprint, KernelFailure, Launch, Scalars, warn_once
from mlx_optim.kernels.gpu import source
from mlx_optim.kernels.gpu.dialect import FEW, THREADGROUP, Dialect, filler
from mlx_optim.kernels.gpu.norm import TENSORS, PartialNorms, norm_kernel, try_norm
from mlx_optim.kernels.gpu.source import packs_numbers, partial_axes, reducing_words, words_of
from mlx_optim.kernels.gpu.trial import OnFallback, Run, sample_of, sources_of, try_kernel
from mlx_optim.kernels.norms import fallback_norm
from mlx_optim.kernels.pacing import LARGE
from mlx_optim.kernels.passes import Pass, is_temporary, passes_of
from mlx_optim.kernels.program import Extent, Operand, Program, Unsupported
from mlx_optim.precision.blocks import BLOCK, block_count
from mlx_optim.precision.residual import HALF
from mlx_optim.precision.slots import Layout, Shape
from mlx_optim.quirks.tracing import is_transforming

_MOST_FOR_32_BITS = 1 << 31
_MOST_TENSORS = 8  # each thread has to pick its own tensor's buffers

_Arrays = dict[str | int, mx.array]


class Gpu:
    def __init__(self, dialect: Dialect) -> None:
        self.name, self._dialect = dialect.name, dialect
        self.kernel_for = cache(partial(source.kernel_for, dialect=dialect))
        self._norm_for = cache(self._tried_norm)
        self._verdicts: dict[object, KernelFailure | None] = {}

    def beats_one_launch(self, tensors: int, size: int) -> bool:
        """A kernel is faster only if several tensors share a launch.

        It is not used under a transformation, since `mx.vmap` and `mx.jvp` cannot go through a
        custom kernel in a compiled step.
        """
        return tensors > 2 and FEW <= size < LARGE and not is_transforming()

    def build(self, blueprint: Blueprint) -> Launch:
        program, size = blueprint.program, math.prod(blueprint.shape)
        forms = [blueprint.forms[str(operand.name)] for operand in program.inputs]
        passes, index = sources_of(blueprint), _index_type(size)
        if len(passes) > 1 and (size < FEW or index != "uint"):
            raise Unsupported(f"passes over {size} elements are left to MLX on a GPU")
        room = min(_tensors_in_a_launch(each.program, self._dialect) for each in passes)
        together = room if FEW <= size < LARGE else 1
        are_few = tuple(math.prod(shape) < FEW for shape, _ in forms)
        if (key := (passes, together, index, are_few)) not in self._verdicts:
            sample = blueprint if size < FEW else sample_of(blueprint)
            on_sample = _runner(sample, together, index, self)
            self._verdicts[key] = try_kernel(sample, on_sample, together)
        run = _runner(blueprint, together, index, self)
        if failure := self._verdicts[key]:
            raise KernelFailure(*failure.args)  # a fresh exception holds no earlier step's frames

        def launch(scalars: Scalars, columns: list[list[mx.array]]) -> list[list[mx.array]] | None:
            if any((x.shape, x.dtype) != form for form, xs in zip(forms, columns) for x in xs):
                return None
            each: Callable[..., list[mx.array]] = partial(run, scalars)
            if is_transforming():
                numbers = scalars.read_by(program)
                with_numbers = _differentiable(
                    lambda *given: run(scalars, *given[len(numbers) :]), blueprint.on_fallback
                )
                each = partial(with_numbers, *numbers)
            arrays, step = [x for row in zip(*columns) for x in row], together * len(forms)
            new = [x for at in range(0, len(arrays), step) for x in each(*arrays[at : at + step])]
            return [new[at :: len(program.outputs)] for at in range(len(program.outputs))]

        return launch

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

    def _tried_norm(self, dtype: mx.Dtype, is_small: bool, index: str) -> PartialNorms | None:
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


def _tensors_in_a_launch(program: Program, dialect: Dialect) -> int:
    """As many as the device has buffers for."""
    temporaries = sum(map(is_temporary, program.inputs))
    outputs = 1 if program.outputs[0].reduction else len(program.outputs)
    shared = 3 + temporaries + outputs  # with the element count, the words and the numbers
    own = max(len(program.inputs) - temporaries, 1)
    return max(1, min((dialect.most_buffers - shared) // own, _MOST_TENSORS))


def _runner(blueprint: Blueprint, together: int, index: str, gpu: Gpu) -> Run:
    """Launches the blueprint's passes in order, each for `together` tensors at once."""
    program, forms = blueprint.program, blueprint.forms
    passes = passes_of(blueprint, mixes_reductions=False)
    launchers = [_Launcher(each, forms, together, index, gpu) for each in passes]
    names, outputs = [x.name for x in program.inputs], [str(x.name) for x in program.outputs]

    def run(scalars: Scalars, *arrays: mx.array) -> list[mx.array]:
        starts = range(0, len(arrays), len(names))
        tensors = [dict(zip(names, arrays[start : start + len(names)])) for start in starts]
        made: _Arrays = {}
        for launcher in launchers:
            made |= launcher(scalars, tensors, made)
        columns = (_split(made[name], forms[name][0], len(tensors)) for name in outputs)
        return [array for row in zip(*columns) for array in row]

    return run


def _split(joined: mx.array, shape: Shape, count: int) -> list[mx.array]:
    """Each tensor's part of an output, as a view."""
    if not shape:
        return list(joined)
    return [joined] if count == 1 else list(mx.split(joined, count))


class _Launcher:
    def __init__(self, part: Pass, forms: Layout, together: int, index: str, gpu: Gpu) -> None:
        self._program = program = part.program
        self._kernel = gpu.kernel_for(part.without_sizes(), together, index)
        self._together = together
        self._is_packed = packs_numbers(program, together, gpu._dialect)
        self._temporaries = [x.name for x in program.inputs if is_temporary(x)]
        self._own = [x for x in program.inputs if not is_temporary(x)]
        self._reduction = program.outputs[0].reduction
        if self._reduction:
            partials = partial_axes(part)
            words, threads = reducing_words(part), partials.size
            self._forms: list[Any] = [((len(program.outputs), *partials), mx.float32)]
        else:
            words, threads = words_of(part), block_count(part.size) * BLOCK // source.PER_THREAD
            self._forms = [forms.get(str(x.name), ((part.size,), x.dtype)) for x in program.outputs]
        self._width = -(-threads // THREADGROUP) * THREADGROUP
        self._sizes = [mx.array(part.size, mx.uint64)]
        if words:
            self._sizes.append(mx.array(list(words.values()), mx.uint32))

    def __call__(self, scalars: Scalars, tensors: Sequence[_Arrays], made: _Arrays) -> _Arrays:
        program, count = self._program, len(tensors)
        if self._is_packed:
            numbers = [scalars.words(program)]
        else:
            numbers = [number.reshape(()) for number in scalars.read_by(program)]
        own = [_as_declared(x, arrays) for arrays in tensors for x in self._own]
        spare = map(filler, own[: len(self._own)] * (self._together - count))
        shapes = [shape or (1,) for shape, _ in self._forms]
        results: list[mx.array] = self._kernel(
            inputs=[*self._sizes, *numbers, *(made[x] for x in self._temporaries), *own, *spare],
            output_shapes=[(count * shape[0], *shape[1:]) for shape in shapes],
            output_dtypes=[dtype for _, dtype in self._forms],
            grid=(self._width, count, 1),
            threadgroup=(THREADGROUP, 1, 1),
        )
        if self._reduction:
            totals = getattr(mx, self._reduction)(results[0], axis=2)
            results = list(mx.split(totals.flatten(), len(program.outputs)))
        return {output.name: array for output, array in zip(program.outputs, results)}


def _as_declared(operand: Operand, arrays: Mapping[str | int, mx.array]) -> mx.array:
    """Metal passes a 0-d array by reference, and any other by a pointer."""
    array = arrays[operand.name]
    if operand.extent == Extent.TENSOR:
        return array.reshape(()) if array.ndim else array
    return array if array.ndim else array[None]
