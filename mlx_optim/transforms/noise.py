"""Gradient noise, and the random keys behind it."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx

from mlx_optim.options import checks
from mlx_optim.options.scalars import Scalar
from mlx_optim.transforms.base import Builtin, Context
from mlx_optim.tree.paths import Path


@dataclass(frozen=True)
class gradient_noise(Builtin):
    """Add normal noise of deviation `std`, cut at ±2 deviations.

    In an optimizer the noise follows from a key in its state and from the step, so it is fresh in
    a compiled loop and the same after a resume.
    """

    std: Scalar

    def __post_init__(self) -> None:
        self._check(std=checks.non_negative)

    def _apply(self, gradients: Sequence[mx.array], context: Context) -> list[mx.array]:
        std = context.read(self.std)
        base = new_key() if context.key is None else context.key
        base = base + mx.array([0, 1], mx.uint32) * context.step.astype(mx.uint32)
        return [_noisy(g, std, key_for(base, path)) for g, path in zip(gradients, context.paths)]


@mx.compile
def _noisy(gradient: mx.array, std: mx.array, key: mx.array) -> mx.array:
    noise = mx.random.truncated_normal(-2.0, 2.0, gradient.shape, key=key)
    return gradient.astype(mx.float32) + std * noise


def new_key() -> mx.array:
    """A key drawn from MLX's global random state, so that `mx.random.seed` decides it."""
    return mx.random.randint(0, 2**31 - 1, (2,)).astype(mx.uint32)


def key_for(key: mx.array, path: Path) -> mx.array:
    """A key for one parameter, whatever other parameters there are."""
    return key ^ mx.array([zlib.crc32(ascii(path).encode()), 0], mx.uint32)
