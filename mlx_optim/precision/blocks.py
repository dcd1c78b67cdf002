"""Small codes in blocks of 32, which count down from the block's scale along float32's own grid.

A level is a float32 with a short mantissa: `fine` bits in the octaves just under the scale, and
`coarse` bits below. The levels do not move with the scale, so a value that a rule leaves unchanged
is not rounded again, whatever its neighbours do. Unsigned codes span twice the octaves of signed
ones, as a square does, so that `m/√v` stays bounded beside an outlier.
"""

import math
from dataclasses import dataclass

import mlx.core as mx

from mlx_optim.precision.rounding import Dither, unit_interval

BLOCK = 32

_MANTISSA = 23
_MAGNITUDE, _INFINITY, _NAN = 0x7FFFFFFF, 0x7F800000, 0x7FC00000


@dataclass(frozen=True)
class Grid:
    """The magnitudes that codes 1 to `levels` stand for. Code 0 is zero."""

    levels: int
    fine: int
    coarse: int
    fine_octaves: int

    @property
    def knee(self) -> int:
        """Where the coarse levels begin. Like every depth, a difference of float32 bits."""
        return self.fine_octaves << _MANTISSA

    @property
    def coarse_step(self) -> int:
        return 1 << (_MANTISSA - self.coarse)

    @property
    def span(self) -> int:
        """The depth of code 1."""
        coarse_levels = self.levels - 1 - (self.fine_octaves << self.fine)
        return self.knee + coarse_levels * self.coarse_step


_GRIDS = {mx.int8: Grid(127, 4, 2, 5), mx.uint8: Grid(255, 4, 2, 10)}


def block_count(size: int) -> int:
    return -(-size // BLOCK)


def quantize(values: mx.array, dtype: mx.Dtype, dither: Dither) -> tuple[mx.array, mx.array]:
    """Codes in the shape of `values`, and a column of scales. Rounding is unbiased."""
    grid, bits = _GRIDS[dtype], _to_blocks(values).view(mx.int32)
    size, noise = bits & _MAGNITUDE, dither.draw(bits.shape)
    # As integers, magnitudes keep their order, and a NaN is the largest on every device.
    largest = mx.max(size, axis=1, keepdims=True)
    lowest_top = grid.span + (1 << _MANTISSA)  # GPUs flush subnormal levels to zero
    top = (mx.clip(largest, lowest_top, _NAN) + (grid.coarse_step - 1)) & -grid.coarse_step

    depth, step_bits = top - size, _MANTISSA - grid.fine
    place = mx.minimum(depth, grid.knee + ((depth - grid.knee) >> (grid.fine - grid.coarse)))
    codes = grid.levels - ((place + (noise >> (32 - step_bits)).astype(mx.int32)) >> step_bits)
    if dtype == mx.int8:
        smallest = (top - grid.span).view(mx.float32)
        survives = unit_interval(noise) * smallest < mx.abs(_to_blocks(values))
        codes = mx.where(depth > grid.span, survives, codes)
        codes = mx.where(bits < 0, -codes, codes)
    else:  # a second moment that rounded to zero under a live first moment would blow up the step
        codes = mx.where(size > 0, mx.maximum(codes, 1), 0)
    scales = (top >> 16).astype(mx.uint16).view(mx.bfloat16)
    return _from_blocks(codes.astype(dtype), values.shape), scales


def dequantize(codes: mx.array, scales: mx.array) -> mx.array:
    """The float32 values. A block that held a NaN or an infinity is all NaN."""
    if scales.ndim == 1:
        return _dequantize_format_1(codes, scales)
    grid, blocks = _GRIDS[codes.dtype], _to_blocks(codes).astype(mx.int32)
    top = scales.view(mx.uint16).astype(mx.int32) << 16
    steps = grid.levels - (mx.abs(blocks) if codes.dtype == mx.int8 else blocks)
    place = steps << (_MANTISSA - grid.fine)
    depth = mx.maximum(place, grid.knee + ((place - grid.knee) << (grid.fine - grid.coarse)))
    bits = mx.where(blocks == 0, 0, top - depth) | mx.where(top >= _INFINITY, _NAN, 0)
    if codes.dtype == mx.int8:
        bits = bits | (blocks & ~_MAGNITUDE)
    return _from_blocks(bits.view(mx.float32), codes.shape)


def _dequantize_format_1(codes: mx.array, scales: mx.array) -> mx.array:
    """Format 1 has a row of scales, and values of `±scale·(code/127)²` or `scale·(code/255)⁴`."""
    blocks = _to_blocks(codes).astype(mx.float32)
    level = blocks * mx.abs(blocks) / 127**2 if codes.dtype == mx.int8 else (blocks / 255) ** 4
    return _from_blocks(level * scales[:, None].astype(mx.float32), codes.shape)


def _to_blocks(array: mx.array) -> mx.array:
    if padding := -array.size % BLOCK:
        array = mx.concatenate([array.flatten(), mx.zeros(padding, array.dtype)])
    return array.reshape(-1, BLOCK)


def _from_blocks(blocks: mx.array, shape: tuple[int, ...]) -> mx.array:
    size = math.prod(shape)
    return (blocks if blocks.size == size else blocks.flatten()[:size]).reshape(shape)
