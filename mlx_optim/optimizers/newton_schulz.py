"""Orthogonalises the matrices in an array's last two axes, by matrix products alone.

Each iteration applies a quintic `a·σ + b·σ³ + c·σ⁵`, which pushes each singular value σ towards 1.
"""

import math
import os
import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

import mlx.core as mx

from mlx_optim.errors import BuildError
from mlx_optim.options import checks
from mlx_optim.quirks.fusion import boundary

Triple = tuple[float, float, float]

ORIGINAL = (3.4445, -4.775, 2.0315)

# The best five steps for singular values above 0.001 (Amsel et al. 2025, arXiv 2505.16932).
_POLAR_EXPRESS = (
    (8.156554525, -22.483292926, 15.878769915),
    (4.042929935, -2.808917466, 0.500017845),
    (3.891667802, -2.772484153, 0.506064818),
    (3.285753658, -2.368129493, 0.464490242),
    (2.346541326, -1.709782838, 0.423235512),
)

MATRIX = (-2, -1)

# Without gradients, momentum decays until it sticks at float32's smallest numbers. This floor
# keeps normalisation from scaling those up to a full step.
_SMALLEST_PEAK = 1e-30
# How much small singular values may grow before the Gram matrix is recomputed to drop its errors.
_LARGEST_GAIN = 50


def normalise(x: mx.array, margin: float, floor: mx.array | None) -> mx.array:
    """`x / max(margin·‖x‖, floor)`, even where the squares of `x` would leave float32's range."""
    peak = boundary(mx.maximum(mx.max(mx.abs(x), MATRIX, keepdims=True), _SMALLEST_PEAK))
    x = x / peak
    norm = margin * mx.sqrt(mx.maximum(mx.sum(mx.square(x), MATRIX, keepdims=True), 1.0))
    return x / boundary(norm if floor is None else mx.maximum(norm, floor / peak))


def iterate(x: mx.array, quintics: Sequence[Triple]) -> mx.array:
    """Apply each quintic in turn to the singular values, in `x`'s dtype."""
    rows, columns = x.shape[-2:]
    if rows > columns:
        return iterate(x.swapaxes(*MATRIX), quintics).swapaxes(*MATRIX)
    if columns >= 2 * rows and x.dtype == mx.float32 and _products_are_exact():
        for run in _runs(quintics):
            x = _product_of(run, x @ x.swapaxes(*MATRIX)) @ x
        return x
    # If matmul rounds its inputs, `a·x` must be added outside the product. The Gram matrix must
    # also be recomputed in every step, because its condition number is the square of `x`'s.
    for a, b, c in quintics:
        gram = x @ x.swapaxes(*MATRIX)
        x = mx.addmm(x, mx.addmm(gram, gram, gram, alpha=c, beta=b), x, beta=a)
    return x


def _product_of(run: Sequence[Triple], gram: mx.array) -> mx.array:
    """The left factor that applies several steps to a wide matrix, from its small Gram matrix."""
    (a, b, c), *later = run
    factor = mx.addmm(a * mx.eye(gram.shape[-1]) + b * gram, gram, gram, alpha=c)
    return _product_of(later, factor @ gram @ factor) @ factor if later else factor


def _runs(quintics: Sequence[Triple]) -> list[list[Triple]]:
    runs: list[list[Triple]] = []
    for quintic in quintics:
        if runs and abs(math.prod(a for a, _, _ in (*runs[-1], quintic))) <= _LARGEST_GAIN:
            runs[-1].append(quintic)
        else:
            runs.append([quintic])
    return runs


def _products_are_exact() -> bool:
    """Whether a float32 product keeps all of its factors' bits. TF32 keeps 11 of the 24."""
    if mx.default_device().type == mx.gpu and os.environ.get("MLX_ENABLE_TF32") != "0":
        return False  # the use of TF32 may depend on the shapes, so a test product proves nothing
    # MLX reads that variable only once, and a BLAS may have such a mode of its own.
    trial = mx.full((32, 32), 1 + 2.0**-20)
    return bool(mx.array_equal(trial @ mx.eye(32), trial))


def _check(name: str, value: Any) -> str | Triple | tuple[Triple, ...]:
    if isinstance(value, str):
        if value.strip()[:1].isalpha():
            return checks.Choice(("polar_express",))(name, re.sub(r"[\s-]", "_", value.strip()))
        value = re.split(r"[\])]\s*,\s*[\[(]", value)
    rows = checks.list_of(lambda _, item: item)(name, value)
    if not rows or not all(map(_is_row, rows)):
        return _triple(name, rows)
    table = tuple(_triple(f"{name}[{index}]", row) for index, row in enumerate(rows))
    return table[0] if len(table) == 1 else table


def _is_row(item: Any) -> bool:
    if isinstance(item, str):
        return "," in item
    return isinstance(item, Iterable) and getattr(item, "ndim", 1) > 0


def _triple(name: str, value: Any) -> Triple:
    items = value.strip("()[], \n").split(",") if isinstance(value, str) else value
    numbers: Any = checks.list_of(checks.finite)(name, items)
    if len(numbers) != 3:
        raise BuildError(f"{name} must be 3 numbers (a, b, c), but is {value!r}.")
    return numbers  # type: ignore[no-any-return]


Coefficients = Annotated[
    Sequence[float] | Sequence[Sequence[float]] | Literal["polar_express"], _check
]


def is_table(coefficients: Any) -> bool:
    return isinstance(coefficients[0], tuple)


def for_each_step(coefficients: Any, steps: int) -> list[Triple]:
    """One triple per step. If the table is too short, its last triple repeats."""
    table: Any = _POLAR_EXPRESS if isinstance(coefficients, str) else coefficients
    table = table if is_table(table) else (table,)
    return [table[min(step, len(table) - 1)] for step in range(steps)]


def margin(coefficients: Any) -> float:
    """A safety factor on the norm: Polar Express diverges if a singular value is just over 1."""
    return 1.01 if isinstance(coefficients, str) else 1.0
