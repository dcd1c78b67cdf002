"""Orthogonalises the matrices in an array's last two axes, by matrix products alone."""

import math
import os
from collections.abc import Sequence

import mlx.core as mx

from mlx_optim.optimizers.muon.coefficients import Triple
from mlx_optim.quirks.fusion import boundary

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
        return _transposed(iterate(_transposed(x), quintics))
    if columns >= 2 * rows and x.dtype == mx.float32 and _products_are_exact():
        for run in _runs(quintics):
            x = _product_of(run, x @ _transposed(x)) @ x
        return x
    # If matmul rounds its inputs, `a·x` must be added outside the product. The Gram matrix must
    # also be recomputed in every step, because its condition number is the square of `x`'s.
    for a, b, c in quintics:
        gram = x @ _transposed(x)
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


def _transposed(x: mx.array) -> mx.array:
    return x.swapaxes(*MATRIX)
