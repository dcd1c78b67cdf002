"""The norm in one pass without float64: three sums of squares, each at a scale of its own.

Blue 1978, "A portable Fortran program to find the Euclidean norm of a vector".
"""

import math
from collections.abc import Callable, Sequence

import mlx.core as mx

from mlx_optim.kernels.backend import KernelFailure
from mlx_optim.kernels.gpu.dialect import SIMDGROUP, THREADGROUP, Dialect, filler, of_this_tensor
from mlx_optim.kernels.gpu.trial import verdict
from mlx_optim.kernels.norms import fallback_norm

TENSORS = 28
"""The most tensors in one launch, given Metal's limit of 31 buffers."""

PartialNorms = Callable[[Sequence[mx.array]], mx.array]
"""From up to `TENSORS` arrays to a shorter one with the same norm."""

_PER_THREAD, _BUSY_THREADS = 64, 1 << 17
# Each scaled magnitude lies between 2⁻⁵⁰ and 2⁴⁰, so 2⁴⁰ of their squares fit float32.
_SMALL, _LARGE = 2.0**-50, 2.0**40
_UP, _DOWN = 2.0**76, 2.0**-90


def norm_kernel(dtype: mx.Dtype, index: str, dialect: Dialect) -> PartialNorms:
    """Each row of the grid takes one tensor, and each simdgroup writes the norm of its share."""
    value = dialect.element("values[at]", dtype)
    if dtype != mx.float32:
        widening = "from_float16" if dtype == mx.float16 else "bits_as"
        value = dialect.spell(widening, value, type="float")
    names, threads = [f"in{n}" for n in range(TENSORS)], dialect.spell("threads")

    def root_of_sum(name: str) -> str:
        return dialect.spell("sqrt", dialect.spell("simd_sum", name))

    lines = [
        f"const auto values = {of_this_tensor(names)};",
        f"const {index} size = {index}(sizes[tensor]);",
        "float small = 0.0f, middle = 0.0f, large = 0.0f;",
        f"for ({index} at = column; at < size; at += {threads}) {{",
        f"const float x = {dialect.spell('fabs', value)}, up = x * {_UP}f, down = x * {_DOWN}f;",
        f"if (x <= {_SMALL}f) small += up * up;",
        f"else if (x > {_LARGE}f) large += down * down;",
        "else middle += x * x;",
        "}",
        f"small = {root_of_sum('small')} * {1 / _UP}f;",
        f"middle = {root_of_sum('middle')};",
        f"large = {root_of_sum('large')} * {1 / _DOWN}f;",
        "float norm = small + middle + large;",
        "if (norm > 0.0f && norm < 3.4e38f) {",
        "small /= norm; middle /= norm; large /= norm;",
        f"norm *= {dialect.spell('sqrt', 'small * small + middle * middle + large * large')};",
        "}",
        f"const uint place = tensor * {threads} + column;",
        f"if (place % {SIMDGROUP} == 0) norms[place / {SIMDGROUP}] = norm;",
    ]
    kernel = dialect.kernel(["sizes", *names], ["norms"], lines)

    def partial_norms(arrays: Sequence[mx.array]) -> mx.array:
        sizes, spare = [array.size for array in arrays], TENSORS - len(arrays)
        wanted = -(-max(sizes) // max(_PER_THREAD, sum(sizes) // _BUSY_THREADS))
        group = SIMDGROUP if wanted < THREADGROUP else THREADGROUP
        width = -(-wanted // group) * group
        lengths = mx.array(sizes + [0] * spare, mx.uint64)
        return kernel(  # type: ignore[no-any-return]
            inputs=[lengths, *arrays, *[filler(arrays[0])] * spare],
            output_shapes=[(len(arrays) * width // SIMDGROUP,)],
            output_dtypes=[mx.float32],
            grid=(width, len(arrays), 1),
            threadgroup=(group, 1, 1),
        )[0]

    return partial_norms


def try_norm(kernel: PartialNorms, dtype: mx.Dtype, size: int) -> KernelFailure | None:
    def disagreement() -> str | None:
        values = mx.random.normal((size,), key=mx.random.key(0))
        scales = (1.0, 0.0) if dtype == mx.float16 else (1.0, 0.0, 1e-25, 1e25)
        cases = [[values * scale] for scale in scales]
        cases += [[mx.where(mx.arange(size) == size - 1, x, values)] for x in (math.nan, math.inf)]
        cases.append([values[n % 3 : 100 + n] * (1 + n / 8) for n in range(TENSORS)])
        for arrays in ([array.astype(dtype) for array in case] for case in cases):
            actual, expected = fallback_norm([kernel(arrays)]), fallback_norm(arrays)
            if not mx.allclose(actual, expected, rtol=1e-4, atol=0, equal_nan=True):
                return f"the norm is {actual.item()}, and not {expected.item()}"
        return None

    return verdict(disagreement)
