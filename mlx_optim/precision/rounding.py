"""Stochastic rounding, with noise that is a hash of the update count, the path and the index."""

import math
import zlib
from dataclasses import dataclass

import mlx.core as mx

from mlx_optim.quirks.fusion import boundary
from mlx_optim.tree.paths import Path, dotted

_GOLDEN, _ODD = 0x9E3779B1, 0x846CA68B


def rounding_seed(path: Path) -> mx.array:
    """The seed that makes one parameter's rounding noise differ from another's."""
    return _word(zlib.crc32(ascii(dotted(path)).encode()))


@dataclass(frozen=True)
class Dither:
    """Uniform 32-bit noise for one update of one tensor. Its high bits are the good ones.

    The hash is integer arithmetic, so a generated kernel and the fallback compute the same bits,
    and MLX's random state is left alone.

    Args:
        index: Each element's position in the tensor, where a kernel already has it.
        stream: Tells apart the arrays that one update rounds. Only the hash's last factor differs.
    """

    count: mx.array
    seed: mx.array | None = None
    index: mx.array | None = None
    stream: int = 0

    def draw(self, shape: tuple[int, ...]) -> mx.array:
        seed = boundary(_folded(_folded(self.count.astype(mx.uint32))) * _word(_ODD))
        if self.seed is not None:
            seed = boundary(seed + boundary(self.seed))
        index = _positions(shape) if self.index is None else self.index
        return _folded(index + seed) * _word(pow(_ODD, self.stream + 1, 2**32))


def _word(value: int) -> mx.array:
    return mx.array(value, mx.uint32)


def _folded(x: mx.array) -> mx.array:
    """A multiplication carries every bit upwards, and the shift brings them back down."""
    x = x * _word(_GOLDEN)
    return x ^ (x >> 15)


def _positions(shape: tuple[int, ...]) -> mx.array:
    """Each element's flat index, as a sum of row and column that fuses and so is never stored."""
    rows, columns = math.prod(shape[:-1]), math.prod(shape[-1:])
    starts = boundary(mx.arange(rows, dtype=mx.uint32) * columns)
    within = mx.arange(columns, dtype=mx.uint32).reshape(shape[-1:])
    return starts.reshape(shape[:-1] + (1,) * bool(shape)) + within


def unit_interval(noise: mx.array) -> mx.array:
    """The noise as a float in [0, 1)."""
    return (noise >> 8).astype(mx.int32).astype(mx.float32) * 2.0**-24


def round_stochastically(exact: mx.array, dtype: mx.Dtype, dither: Dither) -> mx.array:
    """Round a float32 array to one of its two half-precision neighbours, without bias.

    Its derivative is that of its mean, 1. A kernel needs none: it has the fallback's.
    """
    noise = dither.draw(exact.shape)
    if dither.index is not None:
        return _rounded(exact, dtype, noise)
    rounded = _rounded(mx.stop_gradient(exact), dtype, noise)
    zero = mx.where(mx.isfinite(exact), exact - mx.stop_gradient(exact), 0.0)
    return mx.stop_gradient(rounded) + zero.astype(dtype)


def _rounded(exact: mx.array, dtype: mx.Dtype, noise: mx.array) -> mx.array:
    bits = exact.view(mx.uint32)
    if dtype == mx.bfloat16:
        # The carry could turn a NaN into an infinity or a zero.
        rounded = mx.where(mx.isnan(exact), 0x7FC0, (bits + (noise >> 16)) >> 16)
        return rounded.astype(mx.uint16).view(mx.bfloat16)
    normal = ((bits + (noise >> 19)) >> 13 << 13).view(mx.float32)
    subnormal = exact + (unit_interval(noise) - 0.5) * 2.0**-24
    return mx.where(mx.abs(exact) >= 2.0**-14, normal, subnormal).astype(dtype)
