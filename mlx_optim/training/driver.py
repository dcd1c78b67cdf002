"""The base of `Updater` and `ScheduledOptimizer`, which drive an optimizer through any wrapper."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from mlx_optim.core.composite import Wrapper
from mlx_optim.core.updatable import Updatable
from mlx_optim.errors import BuildError
from mlx_optim.options.checks import Guard
from mlx_optim.schedules.stateful import Stateful
from mlx_optim.transforms.base import Transform
from mlx_optim.tree.paths import Tree


@dataclass(frozen=True)
class _Added:
    """A record on the optimizer, from which the next driver of the same kind undoes additions."""

    asked: tuple[Transform, ...] = ()
    new_transforms: tuple[Transform, ...] = ()
    replaced_guard: Guard | None = None


class Driver(Stateful):
    """Adds `_transforms` to its optimizer's own, and turns the guard on if `_needs_guard`."""

    optimizer: Updatable
    _transforms: tuple[Transform, ...]
    _needs_guard = False

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        """The work on the host before and after a step, whether or not that is compiled."""
        self._add_options(self.optimizer)
        yield

    def _flush(self, model: Tree) -> None:
        with self._stepping():
            if isinstance(self.optimizer, Wrapper):
                self.optimizer.flush(model)

    def _add_options(self, optimizer: Updatable) -> None:
        """Needed before each step, since two drivers may take turns with one optimizer."""
        asked, guard, kind = self._transforms, self._needs_guard, type(self).__name__
        inner: Any = next((part for part in optimizer._walk() if "transforms" in vars(part)), None)
        if inner is None and (asked or guard):
            raise BuildError(f"This {type(optimizer).__name__} takes no transforms and no guard.")
        records = getattr(inner, "_added_by_drivers", {})
        last = records.get(kind, _Added())
        is_same = last.asked == asked and guard == (last.replaced_guard is not None)
        if is_same and all(x in inner.transforms for x in asked):
            return
        own = [x for x in inner.transforms if x not in last.new_transforms]
        own_guard = last.replaced_guard
        if own_guard is None or inner._is_guard_assigned:
            own_guard = inner.skip_nonfinite
        transforms = (*(x for x in own if x not in asked), *asked)
        inner.configure(transforms=transforms, skip_nonfinite=guard or own_guard)
        new = tuple(x for x in asked if x not in own)
        record = _Added(asked, new, own_guard if guard else None)
        inner._is_guard_assigned, inner._added_by_drivers = False, records | {kind: record}
