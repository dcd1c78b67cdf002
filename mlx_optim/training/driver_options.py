"""Helpers for the drivers, `Updater` and `ScheduledOptimizer`, that work through any wrapper."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from mlx_optim.core.averaging import Averaging
from mlx_optim.core.composite import Wrapper
from mlx_optim.core.updatable import Updatable
from mlx_optim.errors import BuildError
from mlx_optim.transforms.base import Transform
from mlx_optim.tree.paths import Tree


def flush(optimizer: Updatable, model: Tree) -> None:
    if isinstance(optimizer, Wrapper):
        optimizer.flush(model)


def averaged(optimizer: Updatable, model: Tree) -> AbstractContextManager[None]:
    return optimizer.averaged(model) if isinstance(optimizer, Averaging) else nullcontext()


def add_driver_options(
    driver: str, optimizer: Updatable, transforms: Sequence[Transform], guard: bool = False
) -> None:
    """Add the transforms and the guard, replacing those added by a driver of the same kind.

    Call it before each step, since two drivers may take turns with one optimizer.
    """
    inner: Any = next((part for part in optimizer._walk() if "transforms" in vars(part)), None)
    if inner is None and (transforms or guard):
        raise BuildError(f"This {type(optimizer).__name__} takes no transforms and no guard.")
    added, wanted = getattr(inner, "_added_by_drivers", {}), (tuple(transforms), guard)
    asked, surplus, replaced = added.get(driver, (((), False), (), None))
    if asked == wanted and all(transform in inner.transforms for transform in transforms):
        return
    own = [transform for transform in inner.transforms if transform not in surplus]
    is_guard_assigned = vars(inner).get("_is_guard_assigned", False)
    own_guard = inner.skip_nonfinite if is_guard_assigned or replaced is None else replaced
    chain = (*(transform for transform in own if transform not in transforms), *transforms)
    inner.configure(transforms=chain, skip_nonfinite=guard or own_guard)
    record = (wanted, [x for x in transforms if x not in own], own_guard if guard else None)
    inner._is_guard_assigned, inner._added_by_drivers = False, added | {driver: record}
