"""Checks a new kernel's results against the fallback on throwaway arrays. Nothing is timed."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress

import mlx.core as mx

from mlx_optim.kernels.agreement import ELEMENTWISE_ERROR, SUM_ERROR, disagreement
from mlx_optim.kernels.backend import Blueprint, KernelFailure, Scalars
from mlx_optim.kernels.gpu.dialect import FEW
from mlx_optim.kernels.passes import Pass, passes_of
from mlx_optim.kernels.program import Extent, Operand, Unsupported
from mlx_optim.kernels.step import FACTOR, GRADIENT, is_stored
from mlx_optim.precision.slots import Shape

OnFallback = Callable[[Sequence[mx.array]], list[mx.array]]
Run = Callable[..., list[mx.array]]
"""From the scalars and some tensors' inputs, to those tensors' outputs."""

_REPORT = "Please report this to mlx_optim's authors, with the output of `mlx_optim check`."


def verdict(find_disagreement: Callable[[], str | None]) -> KernelFailure | None:
    try:
        found = find_disagreement()
    except Exception as error:  # whatever it is, training must go on
        lines = str(error).strip().splitlines() or [repr(error)]
        telling = next((line for line in lines if "error" in line), lines[0])
        return KernelFailure(f"it does not compile or run ({telling.strip():.300}). {_REPORT}")
    if found is None:
        return None
    return KernelFailure(f"it disagrees with the fallback ({found}). {_REPORT}")


def sources_of(blueprint: Blueprint) -> tuple[Pass, ...]:
    """Everything that the kernels' sources depend on."""
    return tuple(each.without_sizes() for each in passes_of(blueprint, mixes_reductions=False))


def sample_of(blueprint: Blueprint) -> Blueprint:
    """The blueprint for a small and odd shape, or this one if that would give other kernels."""
    sources = sources_of(blueprint)
    # The long axes keep their order and their ties, on which a rule's choice of axes may depend.
    long = sorted({length for length in blueprint.shape if length > FEW}, reverse=True)
    has_one = sum(length > FEW for length in blueprint.shape) == 1
    shortened = dict(zip(long, [1101] if has_one else [67, 19, 11, 9]))

    def odd(shape: Shape) -> Shape:
        if len(sources) > 1 or shape != blueprint.shape:
            return tuple(shortened.get(length, length) for length in shape)
        return (3, *(1,) * (len(shape) - 2), 367) if len(shape) > 1 else (1101,)

    with suppress(Unsupported, TypeError):  # a rule may insist on the shapes that it declared
        if sources_of(sample := blueprint.reshaped(odd)) == sources:
            return sample
    return blueprint


def try_kernel(blueprint: Blueprint, run: Run, tensors: int) -> KernelFailure | None:
    """Compare the kernel with the fallback in three rounds, and return the failure, if any.

    Round 1 sets every flag (the guard's too) and fills every row of the grid. Round 2 sets the same
    flags and a tiny `eps`. Round 3 clears every flag and puts a NaN in the gradient.
    """
    program, shape = blueprint.program, blueprint.shape
    names = [str(output.name) for output in program.outputs]
    rtol = SUM_ERROR if program.has_axes else ELEMENTWISE_ERROR

    def find_disagreement() -> str | None:
        for flag, eps, count in ((True, None, tensors), (True, 1e-8, 1), (False, None, 1)):
            keys = iter(mx.random.split(mx.random.key(flag), count * len(program.operands)))
            numbers = {int(x.name): _number(x.dtype, flag, next(keys)) for x in program.numbers}
            for at, name in zip(numbers, blueprint.number_names):
                if eps and name == "eps":
                    numbers[at] = mx.array(eps, numbers[at].dtype)
            scalars = Scalars([numbers.get(at) for at in range(max(numbers, default=0) + 1)])
            olds = [
                {str(x.name): _array(x, blueprint, next(keys)) for x in program.inputs}
                for _ in range(count)
            ]
            if not flag and GRADIENT in olds[0]:
                olds[0][GRADIENT] = _with_nan(olds[0][GRADIENT])
            given = [array for old in olds for array in old.values()]
            actual = iter(run(scalars, *given))
            expected = iter(blueprint.on_fallback([*numbers.values(), *given]))
            for old in olds:
                both = dict(zip(names, actual)), dict(zip(names, expected))
                if found := disagreement(*both, old, shape, rtol):
                    return found
        return None

    return verdict(find_disagreement)


def _number(dtype: mx.Dtype, flag: bool, key: mx.array) -> mx.array:
    if mx.issubdtype(dtype, mx.floating):
        return mx.random.uniform(0.1, 0.9, key=key).astype(dtype)
    return mx.array(flag if dtype == mx.bool_ else 3, dtype)


def _array(operand: Operand, blueprint: Blueprint, key: mx.array) -> mx.array:
    shape, dtype = blueprint.forms[str(operand.name)]
    first, second = mx.random.split(key)
    uniform = mx.random.uniform(shape=shape, key=first)
    if operand.extent == Extent.BLOCK or operand.name == FACTOR:
        return (2.0 ** mx.round(8 * uniform - 4)).astype(dtype)
    if dtype == mx.bool_:
        return uniform < 0.25
    if not mx.issubdtype(dtype, mx.floating):
        limit = min(mx.iinfo(dtype).max, 1 << 15)
        return ((2 * uniform - 1 if mx.iinfo(dtype).min else uniform) * limit).astype(dtype)
    if blueprint.program.has_axes:
        # One NaN or outlier would decide a whole sum, and leave nothing else to compare.
        share = 0.0 if is_stored(str(operand.name)) else 0.2
        is_negative = mx.random.bernoulli(share, shape, second)
        return mx.where(is_negative, -0.1 - uniform, 0.1 + uniform).astype(dtype)
    # Most values are positive, or the square root of a slot would leave only NaN to compare.
    extreme = 1e3 if dtype == mx.float16 else 1e12
    scales = mx.array([0.0, extreme, 1 / extreme, *[-1.0] * 3, *[1.0] * 10])
    kinds = mx.random.randint(0, len(scales), shape, key=second)
    # The second half has no outliers, so that its quantized values are a stricter test.
    is_plain = mx.arange(math.prod(shape)).reshape(shape) >= math.prod(shape) // 2
    return ((uniform + 0.1) * mx.where(is_plain, 1.0, scales[kinds])).astype(dtype)


def _with_nan(gradient: mx.array) -> mx.array:
    if not mx.issubdtype(gradient.dtype, mx.floating):
        return gradient
    return mx.where(mx.arange(gradient.size).reshape(gradient.shape) == 0, math.nan, gradient)
