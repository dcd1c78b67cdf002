"""Reads and sets the learning rate of every group and inner optimizer, for all schedulers.

A part is an innermost optimizer. A group is tied once its learning rate scales with its
optimizer's. The group's anchor records the ratio: see `ANCHORS`.
"""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import mlx.core as mx

from mlx_optim.errors import BuildError, suggest
from mlx_optim.options import checks
from mlx_optim.options.scalars import read
from mlx_optim.options.settings import ANCHORS, Settings

LEARNING_RATE = "learning_rate"


class Rates:
    """An option of an optimizer, with one value for what PyTorch would call each `param_group`.

    For an optimizer of another library, only the attribute of that name is read and set.
    """

    def __init__(self, optimizer: Any, option: str = LEARNING_RATE) -> None:
        self._optimizer, self._option = optimizer, option

    def parts(self) -> list[Any]:
        """The innermost optimizers with the option, except Adafactors with no learning rate."""
        every = self._optimizer._walk() if hasattr(self._optimizer, "_walk") else [self._optimizer]
        leaves = [part for part in every if not (hasattr(part, "_parts") and part._parts())]
        having = [part for part in leaves if hasattr(part, self._option)]
        if not having:
            public = [name for name in dir(leaves[0]) if not name.startswith("_")]
            raise BuildError(
                f"{type(leaves[0]).__name__} has no option {self._option!r}. "
                + suggest(self._option, public)
            )
        return [
            p for p in having if self._option != LEARNING_RATE or getattr(p, "lr", 0) is not None
        ] or having

    def first(self) -> float:
        return self._value(self.parts()[0])

    def tie(self) -> None:
        """Fix the present ratio of each group's learning rate to its optimizer's."""
        for part in self._parts_with_untied_groups():
            _set_anchors(part, [anchor or float(part.learning_rate) for anchor in _anchors(part)])

    def has_untied_groups(self) -> bool:
        return bool(self._parts_with_untied_groups())

    def _parts_with_untied_groups(self) -> list[Any]:
        parts = self.parts() if self._option == LEARNING_RATE else []
        return [p for p in parts if any("lr" in group for group in _groups(p)) and 0 in _anchors(p)]

    def tie_unless_scheduled(self) -> None:
        """Tie the groups unless a schedule is running, whose present value is only temporary."""
        if not any(callable(getattr(part, "lr", None)) for part in self.parts()):
            self.tie()

    def assign(self, value: float) -> None:
        """Give the first part this value, and keep all other values in proportion."""
        if self._option == LEARNING_RATE:
            self.tie()
            self._optimizer.learning_rate = value
            return
        first, *others = self.parts()
        old = self._value(first)
        scaled = [self._value(part) * value / old for part in others] if old else []
        for part, new in zip([first, *others], [value, *scaled]):
            setattr(part, self._option, new)

    def values(self) -> list[list[float]]:
        """For each part its value, and then the anchors that set its groups' learning rates."""
        return [
            [
                self._value(part),
                *(_anchors(part) if self._option == LEARNING_RATE and _groups(part) else ()),
            ]
            for part in self.parts()
        ]

    def restore(self, values: list[list[float]]) -> None:
        """Put back what `values` returned."""
        present = self.values()
        if (saved := [len(x) - 1 for x in values]) != (own := [len(x) - 1 for x in present]):
            raise BuildError(f"the saved optimizers had {saved} groups, but these have {own}.")
        for part, (value, *anchors), (old, *old_anchors) in zip(self.parts(), values, present):
            if anchors != old_anchors:
                _set_anchors(part, anchors)
            if value != old:
                setattr(part, self._option, value)

    def lower(self, lowered: Callable[[float], float]) -> bool:
        """Apply `lowered`, which may have a floor, to each value. Return whether any changed."""
        self.tie()
        changed = False
        for part, old in [(part, self._value(part)) for part in self.parts()]:
            if (new := lowered(old)) != old:
                setattr(part, self._option, new)
            if self._option == LEARNING_RATE and old and new and (groups := _groups(part)):
                before = _anchors(part)
                after = [_lowered_anchor(*each, old, new, lowered) for each in zip(groups, before)]
                if after != before:
                    _set_anchors(part, after)
                    changed = True
            changed |= new != old
        return changed

    def _value(self, part: Any) -> float:
        value = getattr(part, self._option)
        value = value.item() if isinstance(value, mx.array) and value.size == 1 else value
        return checks.non_negative(f"{self._option}, for a scheduler to drive it,", value)

    def warn_of_running_schedules(self, driver: str) -> None:
        """Warn before a number replaces a schedule, unless the schedule is constant by now."""
        for part in self.parts() if self._option == LEARNING_RATE else ():
            if callable(schedule := getattr(part, "lr", None)):
                now, steps = (
                    self._value(part),
                    [int(part.step) + n for n in (0, *(4**k for k in range(12)))],
                )
                if not all(
                    math.isclose(float(read(schedule, n)), now, rel_tol=1e-6) for n in steps
                ):
                    warnings.warn(
                        f"{driver} replaces the schedule {schedule!r} with a number, though it has "
                        f"not run its course at {now:.3g}. Combine the two as schedules, with "
                        "`with_warmup` or `join_schedules`, or start the scheduler later.",
                        stacklevel=4,
                    )


def _groups(part: Any) -> list[Mapping[str, Any]]:
    is_ours = isinstance(getattr(part, "_settings", None), Settings) and part.lr is not None
    return list(part.groups.values()) if is_ours else []


def _anchors(part: Any) -> list[float]:
    anchors = part._store.scalars().get(ANCHORS)
    return [float("lr" not in x) for x in _groups(part)] if anchors is None else anchors.tolist()


def _set_anchors(part: Any, anchors: list[float]) -> None:
    part._store.write({ANCHORS: mx.array(anchors)})


def _lowered_anchor(
    group: Mapping[str, Any],
    anchor: float,
    old: float,
    new: float,
    lowered: Callable[[float], float],
) -> float:
    """Return the group's new anchor, so that its learning rate has its own floor.

    The optimizer's learning rate is going from `old` to `new`.
    """
    factors = [group[name] for name in ("lr", "lr_scale") if name in group]
    if not (factors and anchor and all(isinstance(x, float) and x for x in factors)):
        return anchor  # scale with the optimizer: a scheduled group cannot have its own floor
    following = math.prod(factors) / anchor * new
    wanted = lowered(math.prod(factors) / anchor * old)
    return anchor if math.isclose(wanted, following) else anchor * following / wanted
