"""Clipping by norm, by value, and relative to the weights."""

from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx

from mlx_optim.errors import GradientError
from mlx_optim.kernels.norms import norm
from mlx_optim.kernels.paths import global_norm
from mlx_optim.options import checks
from mlx_optim.options.scalars import Scalar
from mlx_optim.transforms.base import Builtin, Context, floating, unit_axes
from mlx_optim.tree.paths import Tree, flatten, replace_leaves

_limit = checks.Number(0, float("inf"), "[]")


@mx.compile
def clip_factor(size: mx.array, limit: mx.array) -> mx.array:
    return mx.minimum(limit / (size + 1e-6), 1.0)


@mx.compile
def _scaled(gradient: mx.array, factor: mx.array) -> mx.array:
    return gradient.astype(mx.float32) * factor


@dataclass(frozen=True)
class clip_by_global_norm(Builtin):
    """Multiply all gradients by `min(1, max_norm / (‖all gradients‖ + 1e-6))`.

    As an optimizer's last transform it only hands that factor to the update's own kernel.
    """

    max_norm: Scalar

    def __post_init__(self) -> None:
        self._check(max_norm=_limit)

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


@dataclass(frozen=True)
class clip_by_norm(Builtin):
    """Multiply each gradient by `min(1, max_norm / (‖that gradient‖ + 1e-6))`.

    As an optimizer's last transform it only hands each factor to the update's own kernel.
    """

    max_norm: Scalar

    def __post_init__(self) -> None:
        self._check(max_norm=_limit)

    def _apply(self, gradients: Sequence[mx.array], context: Context) -> list[mx.array]:
        limit = context.read(self.max_norm)
        return [_clip_tensor(gradient, limit) for gradient in gradients]


@mx.compile
def _clip_tensor(gradient: mx.array, limit: mx.array) -> mx.array:
    return _scaled(gradient, clip_factor(norm(gradient), limit))


@dataclass(frozen=True)
class clip_by_value(Builtin):
    """Hold every element in `[-max_value, max_value]`."""

    max_value: Scalar

    def __post_init__(self) -> None:
        self._check(max_value=_limit)

    def _apply(self, gradients: Sequence[mx.array], context: Context) -> list[mx.array]:
        high = context.read(self.max_value)
        low = -high
        return [_clip_elements(gradient, low, high) for gradient in gradients]


@mx.compile
def _clip_elements(gradient: mx.array, low: mx.array, high: mx.array) -> mx.array:
    return mx.clip(gradient.astype(mx.float32), low, high)


@dataclass(frozen=True)
class adaptive_clip(Builtin):
    """Hold each unit's gradient norm under `clipping · max(‖its weights‖, eps)`.

    Brock et al. 2021, arXiv 2102.06171. A unit is one index of axis 0, or a whole vector. On its
    own, call it as `transform(gradients, parameters)`.
    """

    clipping: Scalar = 0.01
    eps: Scalar = 1e-3

    def __post_init__(self) -> None:
        self._check(clipping=checks.non_negative, eps=checks.non_negative)

    def _apply(self, gradients: Sequence[mx.array], context: Context) -> list[mx.array]:
        if context.parameters is None:
            raise GradientError("adaptive_clip needs weights: transform(gradients, parameters).")
        clipping, eps = context.read(self.clipping), context.read(self.eps)
        return [_clip_units(g, p, clipping, eps) for g, p in zip(gradients, context.parameters)]


@mx.compile
def _clip_units(g: mx.array, p: mx.array, clipping: mx.array, eps: mx.array) -> mx.array:
    axes = unit_axes(g) or None
    limit = clipping * mx.maximum(norm(p, axes), eps)
    return _scaled(g, mx.minimum(limit / mx.maximum(norm(g, axes), 1e-30), 1.0))
