"""The built-in transforms: clipping, centralization and noise."""

import zlib
from collections.abc import Sequence
from typing import Annotated

import mlx.core as mx

from mlx_optim.errors import GradientError
from mlx_optim.kernels.norms import norm
from mlx_optim.kernels.paths import global_norm
from mlx_optim.options import checks
from mlx_optim.options.scalars import Scalar
from mlx_optim.options.types import NonNegative, Numeric
from mlx_optim.transforms.base import Builtin, Context, floating
from mlx_optim.tree.paths import Path, Tree, flatten, replace_leaves

__all__ = [
    "adaptive_clip",
    "centralize",
    "clip_by_global_norm",
    "clip_by_norm",
    "clip_by_value",
    "gradient_noise",
]

_limit = checks.Number(0, float("inf"), "[]")
_Limit = Annotated[Scalar, Numeric(_limit)]


@mx.compile
def clip_factor(size: mx.array, limit: mx.array) -> mx.array:
    return mx.minimum(limit / (size + 1e-6), 1.0)


@mx.compile
def _scaled(gradient: mx.array, factor: mx.array) -> mx.array:
    return gradient.astype(mx.float32) * factor


class clip_by_global_norm(Builtin):
    """Multiply all gradients by `min(1, max_norm / (‖all gradients‖ + 1e-6))`.

    As an optimizer's last transform it only hands that factor to the update's own kernel.
    """

    max_norm: _Limit

    def _apply(self, gradients: Sequence[mx.array], context: Context) -> list[mx.array]:
        factor = clip_factor(global_norm(gradients), context.read(self.max_norm))
        return [_scaled(gradient, factor) for gradient in gradients]


def clip_grad_norm(gradients: Tree, max_norm: float | mx.array) -> tuple[Tree, mx.array]:
    """The gradients as `clip_by_global_norm` leaves them, and their norm before it."""
    leaves = flatten(gradients)
    chosen = floating(leaves)
    size = global_norm(list(chosen.values()))
    limit = max_norm if isinstance(max_norm, mx.array) else mx.array(_limit("max_norm", max_norm))
    factor = clip_factor(size, limit)
    clipped = (_scaled(g, factor).astype(g.dtype) if path in chosen else g for path, g in leaves)
    return replace_leaves(gradients, clipped), size


class clip_by_norm(Builtin):
    """Multiply each gradient by `min(1, max_norm / (‖that gradient‖ + 1e-6))`.

    As an optimizer's last transform it only hands each factor to the update's own kernel.
    """

    max_norm: _Limit

    def _apply(self, gradients: Sequence[mx.array], context: Context) -> list[mx.array]:
        limit = context.read(self.max_norm)
        return [_clip_tensor(gradient, limit) for gradient in gradients]


@mx.compile
def _clip_tensor(gradient: mx.array, limit: mx.array) -> mx.array:
    return _scaled(gradient, clip_factor(norm(gradient), limit))


class clip_by_value(Builtin):
    """Hold every element in `[-max_value, max_value]`."""

    max_value: _Limit

    def _apply(self, gradients: Sequence[mx.array], context: Context) -> list[mx.array]:
        limit = context.read(self.max_value)
        return [_clip_elements(gradient, limit) for gradient in gradients]


@mx.compile
def _clip_elements(gradient: mx.array, limit: mx.array) -> mx.array:
    return mx.clip(gradient.astype(mx.float32), -limit, limit)


class adaptive_clip(Builtin):
    """Hold each unit's gradient norm under `clipping · max(‖its weights‖, eps)`.

    Brock et al. 2021, arXiv 2102.06171. A unit is one index of axis 0, or a whole vector. On its
    own, call it as `transform(gradients, parameters)`.
    """

    clipping: NonNegative = 0.01
    eps: NonNegative = 1e-3

    def _apply(self, gradients: Sequence[mx.array], context: Context) -> list[mx.array]:
        if context.parameters is None:
            raise GradientError("adaptive_clip needs weights: transform(gradients, parameters).")
        clipping, eps = context.read(self.clipping), context.read(self.eps)
        return [_clip_units(g, p, clipping, eps) for g, p in zip(gradients, context.parameters)]


@mx.compile
def _clip_units(g: mx.array, p: mx.array, clipping: mx.array, eps: mx.array) -> mx.array:
    axes = tuple(range(1, g.ndim)) or None
    limit = clipping * mx.maximum(norm(p, axes), eps)
    return _scaled(g, mx.minimum(limit / mx.maximum(norm(g, axes), 1e-30), 1.0))


class centralize(Builtin):
    """Subtract each unit's mean from gradients with two or more axes.

    Yong et al. 2020, arXiv 2004.01461. A unit is one index of axis 0.
    """

    def _apply(self, gradients: Sequence[mx.array], context: Context) -> list[mx.array]:
        return [_centre(gradient) if gradient.ndim > 1 else gradient for gradient in gradients]


@mx.compile
def _centre(gradient: mx.array) -> mx.array:
    gradient = gradient.astype(mx.float32)
    return gradient - mx.mean(gradient, tuple(range(1, gradient.ndim)), keepdims=True)


class gradient_noise(Builtin):
    """Add normal noise of deviation `std`, cut at ±2 deviations.

    In an optimizer the noise follows from a key in its state and from the step, so it is fresh in
    a compiled loop and the same after a resume.
    """

    std: NonNegative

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
