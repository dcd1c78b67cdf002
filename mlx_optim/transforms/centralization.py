"""Gradient centralization."""

from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx

from mlx_optim.transforms.base import Builtin, Context, unit_axes


@dataclass(frozen=True)
class centralize(Builtin):
    """Subtract each unit's mean from gradients with two or more axes.

    Yong et al. 2020, arXiv 2004.01461. A unit is one index of axis 0.
    """

    def _apply(self, gradients: Sequence[mx.array], context: Context) -> list[mx.array]:
        return [_centre(gradient) if gradient.ndim > 1 else gradient for gradient in gradients]


@mx.compile
def _centre(gradient: mx.array) -> mx.array:
    gradient = gradient.astype(mx.float32)
    return gradient - mx.mean(gradient, unit_axes(gradient), keepdims=True)
