"""Gives an optimizer that is already built more transforms, and the non-finite guard."""

from collections.abc import Sequence

from mlx_optim.core.composite import Holder
from mlx_optim.core.optimizer import Optimizer
from mlx_optim.core.updatable import Updatable
from mlx_optim.errors import BuildError
from mlx_optim.multi import MultiOptimizer
from mlx_optim.transforms.base import Transform


def screened(
    optimizer: Updatable, transforms: Sequence[Transform], guard: bool = False
) -> Updatable:
    """The same optimizer, changed in place; for a `MultiOptimizer`, a new one around its parts."""
    if not (transforms or guard):
        return optimizer
    inner = optimizer
    while isinstance(inner, Holder) and not isinstance(inner, MultiOptimizer):
        inner = inner.optimizer
    if isinstance(inner, Optimizer | MultiOptimizer):
        chain = (*(own for own in inner.transforms if own not in transforms), *transforms)
        guard = guard or inner.skip_nonfinite
        if (chain, guard) == (inner.transforms, inner.skip_nonfinite):
            return optimizer
        if isinstance(inner, Optimizer):
            inner.configure(transforms=chain, skip_nonfinite=guard)
            return optimizer
        if inner is optimizer:
            parts, filters = inner.optimizers, inner.filters
            return MultiOptimizer(parts, filters, transforms=chain, skip_nonfinite=guard)
    raise BuildError(
        f"The {type(inner).__name__} in this {type(optimizer).__name__} cannot be changed. "
        f"Build it with transforms={list(transforms)} and skip_nonfinite={guard}."
    )
