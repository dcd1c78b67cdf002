"""The one way in which schedulers and drivers reach the rate of every group and every part."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import mlx.core as mx

from mlx_optim.errors import BuildError, suggest
from mlx_optim.options import checks
from mlx_optim.options.scalars import is_scaled, read, scaled
from mlx_optim.options.types import canonical

RATE = "learning_rate"


class Rates:
    """An option of an optimizer, with one value for what PyTorch would call each `param_group`.

    It also drives an optimizer of another library, through the attribute alone.
    """

    def __init__(self, optimizer: Any, option: str = RATE) -> None:
        self._optimizer, self._option = optimizer, option
        self._ratios: dict[tuple[int, Any], float] = {}
        """Each group's rate over its optimizer's, remembered for when both pass through zero."""
        if option == RATE:
            self._note_ratios()

    def parts(self) -> list[Any]:
        """The optimizers inside that have the option. Adafactor may do without a rate."""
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
            p for p in having if self._option != RATE or getattr(p, "lr", 0) is not None
        ] or having

    def first(self) -> float:
        return self._value(self.parts()[0])

    def assign(self, rate: Any) -> None:
        """Give the first part this number or schedule, and keep all other rates in proportion."""
        self._note_ratios()
        for part in self.parts():
            if any("lr" in group for group in _groups(part).values()):
                part._is_driven = True
        self._optimizer.learning_rate = rate
        for at, part in enumerate(self.parts()):
            changes = {
                selector: {"lr": scaled(part.lr, ratio)}
                if _follows(group)
                else {"lr_scale": _latest(part) * ratio}
                for selector, group in _groups(part).items()
                if (ratio := self._ratios.get((at, selector))) is not None
                and (_follows(group) or not callable(rate))
            }
            _change_groups(part, changes)

    def lower(self, lowered: Callable[[float], float]) -> bool:
        """Pass each value through a function that may have a floor. Says whether any changed."""
        changed = False
        for part, old in [(part, self._value(part)) for part in self.parts()]:
            new, changes = lowered(old), {}
            for selector, group in _groups(part).items():
                changes[selector] = self._lowered_group(group, old, new, lowered)
            if new != old:
                setattr(part, self._option, new)
            changed |= _change_groups(part, changes) or new != old
        return changed

    def _lowered_group(
        self, group: Mapping[str, Any], old: float, new: float, lowered: Callable[[float], float]
    ) -> dict[str, float]:
        own = group.get(name := canonical(self._option, group) or "")
        scale = group.get("lr_scale", 1.0) if self._option == RATE else 1.0
        if isinstance(own, float):
            return {
                name: lowered(own * scale) / scale
                if isinstance(scale, float) and scale
                else lowered(own)
            }
        if self._option != RATE or callable(scale) or not (old and new):
            return {}
        if own is not None:  # a schedule, which no floor can be held under
            return {"lr_scale": scale * new / old}
        following = lowered(old * scale) / new
        return (
            {}
            if "lr_scale" not in group or math.isclose(following, scale)
            else {"lr_scale": following}
        )

    def _value(self, part: Any) -> float:
        value = getattr(part, self._option)
        value = value.item() if isinstance(value, mx.array) and value.size == 1 else value
        return checks.non_negative(f"{self._option}, for a scheduler to drive it,", value)

    def _note_ratios(self) -> None:
        for at, part in enumerate(self.parts()):
            for selector, group in _groups(part).items():
                if is_scaled(own := group.get("lr")):
                    self._ratios[at, selector] = group["lr"].factor
                elif own is not None and (main := _latest(part)):
                    number = own if _follows(group) else group.get("lr_scale", 1.0)
                    if not callable(number):
                        self._ratios[at, selector] = number / main

    def warn_of_running_schedules(self, driver: str) -> None:
        """For a driver that is about to assign numbers. A warm-up that is over loses nothing."""
        for part in self.parts() if self._option == RATE else ():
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


def _groups(part: Any) -> dict[Any, Mapping[str, Any]]:
    return dict(part.groups) if hasattr(part, "_is_driven") else {}


def _follows(group: Mapping[str, Any]) -> bool:
    """A group with a schedule of its own keeps it, and is driven through its `lr_scale`."""
    return not callable(group.get("lr")) or is_scaled(group["lr"])


def _latest(part: Any) -> float:
    return part.lr if isinstance(part.lr, float) else float(part.learning_rate)


def _change_groups(part: Any, changes: Mapping[Any, Mapping[str, Any]]) -> bool:
    old = _groups(part)
    new = {selector: {**group, **changes.get(selector, {})} for selector, group in old.items()}
    if new != old:
        part._is_driven = True
        part.groups = new
    return new != old
