"""The norm in one pass without float64: three sums of squares, each at a scale of its own.

Blue 1978, "A portable Fortran program to find the Euclidean norm of a vector".
"""

import math
from collections.abc import Callable

import mlx.core as mx

from mlx_optim.kernels.backend import KernelFailure
from mlx_optim.kernels.gpu.source import THREADGROUP, Dialect
from mlx_optim.kernels.gpu.trial import verdict
from mlx_optim.kernels.norms import norm
from mlx_optim.precision.blocks import BLOCK

_PER_THREAD = 64
# Each scaled magnitude lies between 2⁻⁵⁰ and 2⁴⁰, so 2⁴⁰ of their squares fit float32.
_SMALL, _LARGE = 2.0**-50, 2.0**40
_SCALES = (2.0**76, 1.0, 2.0**-90)


def norm_kernel(dtype: mx.Dtype, dialect: Dialect) -> Callable[[mx.array], mx.array]:
    """A function from an array to rows of three partial sums."""
    value = dialect.element("values[at]", dtype)
    if dtype != mx.float32:
        value = dialect.spell(
            "from_float16" if dtype == mx.float16 else "bits_as", value, type="float"
        )
    lines = [
        "float sum0 = 0.0f, sum1 = 0.0f, sum2 = 0.0f;",
        f"for (ulong at = index; at < size; at += {dialect.spell('threads')}) {{",
        f"const float x = {dialect.spell('fabs', value)};",
        f"const float up = x * {_SCALES[0]}f, down = x * {_SCALES[2]}f;",
        f"if (x <= {_SMALL}f) sum0 += up * up;",
        f"else if (x > {_LARGE}f) sum2 += down * down;",
        "else sum1 += x * x;",
        "}",
    ]
    for k in range(3):
        lines.append(f"sum{k} = {dialect.spell('block_sum', f'sum{k}')};")
    lines += [
        f"if (index % {BLOCK} == 0) sums[index / {BLOCK} * 3 + {k}] = sum{k};" for k in range(3)
    ]
    kernel = dialect.kernel(["values"], ["sums"], lines)

    def partial_sums(array: mx.array) -> mx.array:
        threads = -(-array.size // (_PER_THREAD * THREADGROUP)) * THREADGROUP
        return kernel(  # type: ignore[no-any-return]
            inputs=[mx.array(array.size, mx.uint64), array],
            output_shapes=[(threads // BLOCK, 3)],
            output_dtypes=[mx.float32],
            grid=(threads, 1, 1),
            threadgroup=(THREADGROUP, 1, 1),
        )[0]

    return partial_sums


def combined(partial_sums: list[mx.array]) -> mx.array:
    roots = mx.sqrt(mx.sum(mx.concatenate(partial_sums), axis=0))
    return norm(roots * mx.array([1 / scale for scale in _SCALES]))


def try_norm(
    kernel: Callable[[mx.array], mx.array], dtype: mx.Dtype, size: int
) -> KernelFailure | None:
    def disagreement() -> str | None:
        values = mx.random.normal((size,), key=mx.random.key(0))
        scales = (1.0, 0.0) if dtype == mx.float16 else (1.0, 0.0, 1e-25, 1e25)
        arrays = [values * scale for scale in scales]
        arrays += [
            mx.where(mx.arange(size) == size - 1, bad, values) for bad in (math.nan, math.inf)
        ]
        for array in (each.astype(dtype) for each in arrays):
            actual, expected = combined([kernel(array)]), norm(array)
            if not mx.allclose(actual, expected, rtol=1e-4, atol=0, equal_nan=True):
                return f"the norm is {actual.item()}, and not {expected.item()}"
        return None

    return verdict(disagreement)
