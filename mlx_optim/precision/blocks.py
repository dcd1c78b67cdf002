"""Quantization to 8 or 4 bits, in blocks of 32 values that share a scale.

Each value is stored as an integer code, which selects a level at or below the block's scale. A
level is a float32 with a short mantissa, which is shorter the further under the scale it lies. The
levels do not move with the scale, so a value that a rule leaves unchanged is not rounded repeatedly
when its neighbours change. Unsigned codes span about twice as many powers of two as signed ones, as
a square does, so that `m/√v` stays bounded beside an outlier.
"""

import math
from functools import reduce
from itertools import pairwise

import mlx.core as mx

from mlx_optim.old_checkpoints import dequantize_format_1, is_format_1
from mlx_optim.precision.rounding import Dither, unit_interval

BLOCK = 32

_MANTISSA = 23
_MAGNITUDE, _INFINITY, _NAN = 0x7FFFFFFF, 0x7F800000, 0x7FC00000


class Grid:
    """The magnitudes that codes 1 to `levels` stand for. Code 0 is zero.

    A "depth" is how far a magnitude lies under the scale, as a difference of float32 bits. A
    "place" is the same distance in codes, with as many fractional bits as the finest level drops. A
    "band" is a run of levels with one mantissa length, in which place is linear in depth. Each
    band's constants are combined in advance, so that an element needs few operations.

    Args:
        mantissas: The bits that each band of levels keeps, from the scale downwards.
        octaves: The powers of two that each band spans. The last band has the other codes.
    """

    def __init__(self, levels: int, mantissas: tuple[int, ...], octaves: tuple[int, ...]) -> None:
        self.levels, self.fraction_bits = levels, _MANTISSA - mantissas[0]
        self.coarsest_step = 1 << (_MANTISSA - mantissas[-1])
        self._ceiling = (levels + 1) << self.fraction_bits
        # For each band but the first: its depth, its place, and how many bits coarser it is.
        self._knees = []
        depth = place = shift = 0
        for count, (above, below) in zip(octaves, pairwise(mantissas)):
            depth += count << _MANTISSA
            place += count << above << self.fraction_bits
            shift = mantissas[0] - below
            self._knees.append((depth, place, shift))
        # The depth and the height of code 1.
        self.span = depth + ((((levels - 1) << self.fraction_bits) - place) << shift)
        self.lowest_height = self._ceiling - 1 - self.span

    def height_of(self, top: mx.array, size: mx.array) -> mx.array:
        """The depth counted upwards from code 0, as if there were only the first band."""
        return size + (self._ceiling - 1 - top)

    def code_at(self, height: mx.array, dither: mx.array) -> mx.array:
        ceiling = self._ceiling
        lines = (
            (height >> shift) + (ceiling - (ceiling >> shift) - place + (depth >> shift))
            for depth, place, shift in self._knees
        )
        return (reduce(mx.maximum, lines, height) - dither) >> self.fraction_bits

    def size_at(self, top: mx.array, code: mx.array) -> mx.array:
        bits, full = self.fraction_bits, self.levels << self.fraction_bits
        lines = (
            (code << (bits + shift)) + (full - depth - ((full - place) << shift))
            for depth, place, shift in self._knees
        )
        return reduce(mx.minimum, lines, code << bits) + (top - full)


_GRIDS = {
    (mx.int8, 8): Grid(127, (5, 3, 1), (2, 4)),
    (mx.uint8, 8): Grid(255, (5, 3, 2), (3, 4)),
    (mx.int8, 4): Grid(7, (1,), ()),
    (mx.uint8, 4): Grid(15, (1,), ()),
}


def block_count(size: int) -> int:
    return -(-size // BLOCK)


def quantize(
    values: mx.array, dtype: mx.Dtype, dither: Dither, bits: int = 8
) -> tuple[mx.array, mx.array]:
    """Quantized values in the shape of `values`, and a column of scales. Rounding is unbiased."""
    grid, blocks = _GRIDS[dtype, bits], _to_blocks(values)
    # As integers, magnitudes keep their order, and no device's maximum can drop a NaN.
    size = mx.minimum(blocks.view(mx.int32) & _MAGNITUDE, _INFINITY)
    noise = dither.draw(blocks.shape)
    largest = mx.max(size, axis=1, keepdims=True)
    lowest_top = grid.span + (1 << _MANTISSA)  # GPUs flush subnormal levels to zero
    top = (mx.maximum(largest, lowest_top) + (grid.coarsest_step - 1)) & -grid.coarsest_step

    height = grid.height_of(top, size)
    codes = grid.code_at(height, (noise >> (32 - grid.fraction_bits)).astype(mx.int32))
    if dtype == mx.int8:
        smallest = (top - grid.span).view(mx.float32)
        survives = unit_interval(noise) * smallest < size.view(mx.float32)
        codes = mx.where(height < grid.lowest_height, survives, codes)
        codes = mx.where(blocks < 0, -codes, codes)
    else:  # a second moment that rounded to zero with a nonzero first moment would blow up the step
        codes = mx.maximum(codes, mx.minimum(size, 1))
    scales = mx.where(largest > 0, top >> 16, 0).astype(mx.uint16).view(mx.bfloat16)
    return from_blocks(codes.astype(dtype), values.shape), scales


def dequantize(codes: mx.array, scales: mx.array, bits: int = 8) -> mx.array:
    """The float32 values. A block that held a NaN or an infinity is all NaN."""
    if is_format_1(scales):
        return from_blocks(dequantize_format_1(_to_blocks(codes), scales), codes.shape)
    grid, blocks = _GRIDS[codes.dtype, bits], _to_blocks(codes).astype(mx.int32)
    top = scales.view(mx.uint16).astype(mx.int32) << 16
    code, is_bad = mx.abs(blocks) if codes.dtype == mx.int8 else blocks, top >= _INFINITY
    # One select serves both for code 0 and for a whole block of NaN.
    is_special = code <= mx.where(is_bad, grid.levels + 1, 0)
    words = mx.where(is_special, mx.where(is_bad, _NAN, 0), grid.size_at(top, code))
    if codes.dtype == mx.int8:
        words = words | (blocks & ~_MAGNITUDE)
    return from_blocks(words.view(mx.float32), codes.shape)


def pack(codes: mx.array) -> mx.array:
    """Pack 4-bit values into a row of bytes per block, with its first half in the low bits."""
    low, high = mx.split(_to_blocks(codes), 2, axis=1)
    return (low & 15) | (high << 4)


def unpack(nibbles: mx.array) -> mx.array:
    if nibbles.shape[1] == BLOCK:  # a generated kernel has already unpacked them
        return nibbles
    return mx.concatenate([(nibbles << 4) >> 4, nibbles >> 4], axis=1)


def largest_step(sizes: mx.array, scales: mx.array, bits: int) -> mx.array:
    """A bound on the distance between neighbouring levels at these magnitudes."""
    smallest = 2.0 ** -(_GRIDS[mx.int8, bits].span >> _MANTISSA) * scales.astype(mx.float32)
    return from_blocks(_to_blocks(sizes) + smallest, sizes.shape)


def _to_blocks(array: mx.array) -> mx.array:
    if padding := -array.size % BLOCK:
        array = mx.concatenate([array.flatten(), mx.zeros(padding, array.dtype)])
    return array.reshape(-1, BLOCK)


def from_blocks(blocks: mx.array, shape: tuple[int, ...]) -> mx.array:
    size = math.prod(shape)
    return (blocks if blocks.size == size else blocks.flatten()[:size]).reshape(shape)
