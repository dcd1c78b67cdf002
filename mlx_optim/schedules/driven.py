"""Reads and sets the learning rate of every group and inner optimizer, for all schedulers.

A part is an innermost optimizer. A group is tied once its learning rate scales with its
optimizer's. The group's anchor records the ratio: see `ANCHORS`.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import mlx.core as mx

from mlx_optim.errors import BuildError, suggest
from mlx_optim.options import checks
from mlx_optim.options.scalars import Rescaled, Scalar
from mlx_optim.options.settings import ANCHORS, Settings

LEARNING_RATE = "learning_rate"


class DrivenOption:
    """An option of an optimizer, with one value for what PyTorch would call each `param_group`.

    For an optimizer of another library, only the attribute of that name is read and set.
    """

    def __init__(self, optimizer: Any, option: str = LEARNING_RATE) -> None:
        self._optimizer, self._option, self._is_lr = optimizer, option, option == LEARNING_RATE

    def _leaves(self) -> list[Any]:
        every = self._optimizer._walk() if hasattr(self._optimizer, "_walk") else [self._optimizer]
        return [part for part in every if not (hasattr(part, "_parts") and part._parts())]

    def parts(self) -> list[Any]:
        """The innermost optimizers with the option. `compat.Adafactor` may have no `lr`."""
        leaves = self._leaves()
        having = [part for part in leaves if hasattr(part, self._option)]
        if not having:
            hint = suggest(self._option, (name for name in dir(leaves[0]) if name[0] != "_"))
            raise BuildError(f"{type(leaves[0]).__name__} has no option {self._option!r}. {hint}")
        with_lr = [part for part in having if getattr(part, "lr", 0) is not None]
        return with_lr if self._is_lr and with_lr else having

    def first(self) -> float:
        return self._value(self.parts()[0])

    def exact(self) -> float:
        """The first part's learning rate, not rounded to float32 if it was given as a number."""
        return lr if isinstance(lr := self.assigned(), float) else self.first()

    def assigned(self) -> Any:
        """The first part's learning rate as it was given: a number, a schedule or None."""
        return _lr_of(self.parts()[0])

    def check(self, lr: Scalar = 1.0) -> None:
        """Raise, before anything is assigned, if any part would refuse this learning rate."""
        for part in filter(_is_ours, self._leaves()) if self._is_lr else ():
            settings = part._checked(part._settings.values | {"lr": lr})
            settings.refuse_unscheduled_groups(part._store.scalars().get(ANCHORS))

    def is_scheduled(self) -> bool:
        return self._is_lr and any(callable(_lr_of(p)) for p in self.parts())

    def factor(self) -> float:
        """What schedulers have multiplied the first part's schedule by."""
        return _rescaled(self.assigned()).factor

    def rescale(self, factor: float, floor: float | None = None) -> None:
        """Give the first part's schedule this factor, and all other learning rates their share."""
        if factor == (present := self.factor()):
            return

        def scaled(lr: Any) -> Rescaled:
            old = _rescaled(lr)
            share = old.factor / present if present else 1.0
            return Rescaled(old.base, share * factor, old.floor if floor is None else floor)

        for part in self.parts():
            groups = dict(part.groups) if _is_ours(part) else {}
            untied = {
                selector: {**group, "lr": scaled(group["lr"])}
                for (selector, group), anchor in zip(groups.items(), _anchors(part))
                if group.get("lr") and not anchor
            }
            if untied:
                part.groups = groups | untied
            part.learning_rate = scaled(_lr_of(part))

    def tie(self) -> None:
        """Fix the present ratio of each group's learning rate to its optimizer's."""
        for part in self.parts_with_untied_groups():
            _set_anchors(part, [anchor or float(part.learning_rate) for anchor in _anchors(part)])

    def parts_with_untied_groups(self) -> list[Any]:
        parts = self.parts() if self._is_lr else []
        return [p for p in parts if any("lr" in group for group in _groups(p)) and 0 in _anchors(p)]

    def tie_unless_scheduled(self) -> None:
        """Tie the groups unless a schedule is running, whose present value is only temporary."""
        if not self.is_scheduled():
            self.tie()

    def assign(self, value: float) -> None:
        """Give the first part this value, and keep all other values in proportion."""
        if self._is_lr:
            self.check(value)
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
            [self._value(part), *(_anchors(part) if self._is_lr and _groups(part) else ())]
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
                changed = True
            before = _anchors(part) if self._is_lr and old and new and _groups(part) else []
            after = [_lowered_anchor(*x, old, new, lowered) for x in zip(_groups(part), before)]
            if after != before:
                _set_anchors(part, after)
                changed = True
        return changed

    def _value(self, part: Any) -> float:
        value = getattr(part, self._option)
        value = value.item() if isinstance(value, mx.array) and value.size == 1 else value
        return checks.non_negative(f"{self._option}, for a scheduler to drive it,", value)


def _lr_of(part: Any) -> Any:
    """The number or schedule as it was assigned, if known. `learning_rate` is a float32."""
    if _is_ours(part):
        return part.lr
    # A subclass of `compat.Optimizer` keeps its schedules as MLX does.
    schedules = getattr(part, "_schedulers", {}) if hasattr(part, "_walk") else {}
    return schedules.get(LEARNING_RATE) or float(part.learning_rate)


def _is_ours(part: Any) -> bool:
    return isinstance(getattr(part, "_settings", None), Settings)


def _rescaled(lr: Any) -> Rescaled:
    return lr if isinstance(lr, Rescaled) else Rescaled(lr, factor=1.0, floor=0.0)


def _groups(part: Any) -> list[Mapping[str, Any]]:
    return list(part.groups.values()) if _is_ours(part) and part.lr is not None else []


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
