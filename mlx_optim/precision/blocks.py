"""Eight-bit codes in blocks of 32 that share one bfloat16 scale.

A signed value is `scale · (code/127)²` with the code's sign, and a non-negative one is
`scale · (code/255)⁴`. The powers keep small elements apart from zero beside large ones. bfloat16
scales have float32's range, where float16 ones would vanish for small gradients.
"""

import math

import mlx.core as mx

from mlx_optim.fusion import boundary
from mlx_optim.precision.rounding import Dither, unit_interval

__all__: list[str] = []

BLOCK = 32
_LARGEST_LEVEL = {mx.int8: 127.0**2, mx.uint8: 255.0**4}


def block_count(size: int) -> int:
    return -(-size // BLOCK)


def quantize(values: mx.array, dtype: mx.Dtype, dither: Dither) -> tuple[mx.array, mx.array]:
    """Codes in the shape of `values`, and the scales. Rounding is unbiased in the value."""
    blocks = _to_blocks(values)
    signed = dtype == mx.int8
    size = mx.abs(blocks) if signed else blocks
    # The margin makes rounding to bfloat16 land above the block's largest element.
    scales = (mx.max(size, axis=1) * (1 + 2.0**-7)).astype(mx.bfloat16)
    inverse = boundary(1 / mx.maximum(scales.astype(mx.float32), 2.0**-126))[:, None]
    level = size * inverse * _LARGEST_LEVEL[dtype]
    root = mx.sqrt(level) if signed else mx.sqrt(mx.sqrt(level))
    below = boundary(root.astype(mx.uint8)).astype(mx.float32)
    low, high = _level(below, signed), _level(below + 1, signed)
    codes = below + (low + unit_interval(dither.draw(blocks.shape)) * (high - low) < level)
    # A second moment that rounded to zero under a live first moment would blow up the step.
    codes = codes * mx.sign(blocks) if signed else mx.maximum(codes, blocks > 0)
    return _from_blocks(codes.astype(dtype), values.shape), scales


def dequantize(codes: mx.array, scales: mx.array) -> mx.array:
    blocks = _to_blocks(codes).astype(mx.float32)
    level = blocks * mx.abs(blocks) if codes.dtype == mx.int8 else _level(blocks, signed=False)
    values = level * (1 / _LARGEST_LEVEL[codes.dtype]) * scales[:, None].astype(mx.float32)
    return _from_blocks(values, codes.shape)


def _level(code: mx.array, signed: bool) -> mx.array:
    return mx.square(code) if signed else mx.square(mx.square(code))


def _to_blocks(array: mx.array) -> mx.array:
    if padding := -array.size % BLOCK:
        array = mx.concatenate([array.flatten(), mx.zeros(padding, array.dtype)])
    return array.reshape(-1, BLOCK)


def _from_blocks(blocks: mx.array, shape: tuple[int, ...]) -> mx.array:
    size = math.prod(shape)
    return (blocks if blocks.size == size else blocks.flatten()[:size]).reshape(shape)
