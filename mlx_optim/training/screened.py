"""Gives an optimizer that is already built a driver's transforms, and the non-finite guard."""

from collections.abc import Sequence
from typing import Any

from mlx_optim.core.updatable import Updatable
from mlx_optim.errors import BuildError
from mlx_optim.transforms.base import Transform


class Screening:
    """What one driver asks for. It takes the place of what another of its kind has added."""

    def __init__(
        self, kind: str, optimizer: Updatable, transforms: Sequence[Transform], guard: bool = False
    ) -> None:
        self._kind, self._asked = kind, (tuple(transforms), guard)
        self._inner: Any = next(
            (part for part in optimizer._walk() if "transforms" in vars(part)), None
        )
        if self._inner is None and (transforms or guard):
            raise BuildError(f"This {type(optimizer).__name__} takes no transforms and no guard.")
        self.apply()

    def apply(self) -> None:
        """Call it before each step, since two drivers may take turns with one optimizer."""
        inner, (transforms, guard) = self._inner, self._asked
        added = getattr(inner, "_added_by_drivers", {})
        asked, surplus, added_guard = added.get(self._kind, (((), False), (), False))
        if asked == self._asked:
            return
        own = [transform for transform in inner.transforms if transform not in surplus]
        own_guard = inner.skip_nonfinite and (
            not added_guard or vars(inner).get("_is_guard_assigned", False)
        )
        chain = (*(transform for transform in own if transform not in transforms), *transforms)
        inner.configure(transforms=chain, skip_nonfinite=guard or own_guard)
        record = (self._asked, [x for x in transforms if x not in own], guard and not own_guard)
        inner._is_guard_assigned = False
        inner._added_by_drivers = added | {self._kind: record}
