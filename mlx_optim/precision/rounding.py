"""Stochastic rounding, with noise that is a function of the update count alone."""

import math

import mlx.core as mx

__all__: list[str] = []


class Dither:
    """Uniform 32-bit noise for one update. Each draw is independent of the others.

    MLX's random numbers do not fuse, so a draw is the wrapping sum of one number for each row and
    one for each column. Any two elements are then independent, which is all that the mean and the
    variance of rounding errors depend on, and no noise as large as the tensor is ever stored.
    """

    def __init__(self, count: mx.array) -> None:
        self._count = count.astype(mx.uint32)
        self._draws = 0

    def draw(self, shape: tuple[int, ...]) -> mx.array:
        self._draws += 1
        key = mx.stack([self._count, mx.array(self._draws, mx.uint32)])
        rows, columns = math.prod(shape[:-1]), math.prod(shape[-1:])
        bits = mx.random.split(key, (rows + columns + 1) // 2).flatten()
        by_row = bits[:rows].reshape(shape[:-1] + (1,) * bool(shape))
        return by_row + bits[rows : rows + columns].reshape(shape[-1:])


def unit_interval(noise: mx.array) -> mx.array:
    """The noise as a float in [0, 1)."""
    return (noise >> 8).astype(mx.float32) * 2.0**-24


def round_stochastically(exact: mx.array, dtype: mx.Dtype, noise: mx.array) -> mx.array:
    """One of the two half-precision neighbours of a float32 array, right on average."""
    bits = exact.view(mx.uint32)
    if dtype == mx.bfloat16:
        return ((bits + (noise >> 16)) >> 16).astype(mx.uint16).view(mx.bfloat16)
    normal = ((bits + (noise >> 19)) >> 13 << 13).view(mx.float32)
    subnormal = exact + (unit_interval(noise) - 0.5) * 2.0**-24
    return mx.where(mx.abs(exact) < 2.0**-14, subnormal, normal).astype(dtype)
