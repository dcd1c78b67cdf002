"""A rule's step: its arguments, its results, and the rounding of the weight."""

from typing import Any, NoReturn

import mlx.core as mx

from mlx_optim.kernels.rule import Outcome, Rule, Slots
from mlx_optim.kernels.step import (
    APPLIED,
    CHANGE,
    FACTOR,
    GRADIENT,
    MASK,
    NEW,
    PARAMETER,
    Step,
    dither_for,
)
from mlx_optim.options.values import Numbers, Values, Variant
from mlx_optim.precision import residual
from mlx_optim.precision.residual import HALF, RESIDUAL, add_to_weight, finite_part
from mlx_optim.precision.slots import Shape, Slot, decode, slot_of
from mlx_optim.quirks.fusion import both, boundary, choose, together, together_with_later
from mlx_optim.storage.snapshot import CLOCK, COUNT


class RuleStep(Step):
    def __init__(self, rule: type[Rule], variant: Variant, shape: Shape, dtype: mx.Dtype) -> None:
        o = Values(variant)
        slots = rule.slots(shape, o)
        for name, slot in slots.items():
            if not isinstance(slot, Slot):
                raise TypeError(
                    f"{rule.__name__}.slots must give {name} as, say, Slot.signed(shape)."
                )
            if name in (RESIDUAL, COUNT, CLOCK) or slot_of(name) != name or not name.isidentifier():
                raise TypeError(f"{rule.__name__} cannot have a slot called {name!r}.")
        super().__init__(rule.__name__, shape, slots, o.precision)
        self.rule, self.variant = rule, variant
        self.converts |= dtype in HALF
        self.is_paced |= rule._GATHERS
        self.is_stackable = rule.STACKABLE and not rule.is_elementwise(o)
        self.multiplies_matrices = rule._MULTIPLIES_MATRICES and len(shape) > 1
        if dtype in HALF and not self.is_dithered:
            self.layout[RESIDUAL] = (shape, mx.int16)
            self.inputs.append(RESIDUAL)

    def measure(self, arrays: Slots, numbers: Numbers) -> Slots:
        arrays = arrays | self._decode(arrays, numbers)
        return self.rule.measure(*self._arguments(arrays, numbers))

    def _apply(self, arrays: Slots, numbers: Numbers) -> Slots:
        gradient, weight, slots, o = self._arguments(arrays, numbers)
        change, new = self._checked(self.rule.rule(gradient, weight, slots, o), weight, slots)
        return {CHANGE: change} | {NEW + name: value for name, value in new.items()}

    def _arguments(
        self, arrays: Slots, numbers: Numbers
    ) -> tuple[mx.array, mx.array, Slots, Values]:
        gradient = arrays[GRADIENT].astype(mx.float32)
        if (factor := arrays.get(FACTOR, numbers.get(FACTOR))) is not None:
            gradient = gradient * factor
        slots = _GivenSlots({name: decode(arrays, name) for name in self.used})
        return gradient, self._weight(arrays), slots, Values(self.variant, numbers)

    def _weight(self, arrays: Slots) -> mx.array:
        """The float32 weight that is passed to the rule."""
        weight = arrays[PARAMETER]
        # Without a view of its own, a cast would be shared between kernels, and so be stored.
        weight = (boundary(weight) if weight.dtype in HALF else weight).astype(mx.float32)
        is_exact = self.rule.EXACT_WEIGHTS and RESIDUAL in arrays
        return finite_part(weight + self._remainder(arrays) if is_exact else weight)

    def _store(self, arrays: Slots, numbers: Numbers) -> Slots:
        new = super()._store(arrays, numbers)
        if CHANGE not in arrays:
            return new
        applied = numbers.get(APPLIED)
        names = [key.removeprefix(NEW) for key in reversed(arrays) if key.startswith(NEW)]
        fused = [
            new[name]
            if self.storage[name].dtype == arrays[NEW + name].dtype
            else arrays[NEW + name].astype(mx.float32)
            for name in names
            if name not in self.factorized
        ]
        parameter, change = arrays[PARAMETER], arrays[CHANGE]
        moves = both(applied, ~arrays[MASK] if MASK in arrays else None)
        if parameter.dtype not in HALF:
            new[PARAMETER] = together(
                choose(moves, add_to_weight(parameter, change)[0], parameter), fused
            )
        elif RESIDUAL not in arrays:
            rounded, _ = add_to_weight(
                parameter, together(change, fused), dither_for(arrays, numbers, 0)
            )
            new[PARAMETER] = choose(moves, rounded, parameter)
        else:
            # For mx.compile the rule and the rounding are too much for one kernel.
            change = boundary(together(change, fused))
            remainder = self._remainder(arrays)
            rounded, rest = add_to_weight(parameter, remainder + change)
            assert rest is not None
            new[RESIDUAL] = choose(moves, rest, arrays[RESIDUAL])
            rounded = together(choose(moves, rounded, parameter), [remainder])
            new[PARAMETER] = together_with_later(rounded, new[RESIDUAL])
        return new

    def _remainder(self, arrays: Slots) -> mx.array:
        if self.rule.EXACT_WEIGHTS:  # two fused kernels read this, so compute it separately
            view = boundary(boundary(arrays[PARAMETER]))
            return boundary(residual.remainder(view, arrays[RESIDUAL]))
        return residual.remainder(arrays[PARAMETER], arrays[RESIDUAL])

    def _checked(self, outcome: Any, weight: mx.array, old: Slots) -> Outcome:
        who = f"{self.rule.__name__}.rule"
        if not (isinstance(outcome, tuple) and len(outcome) == 2 and isinstance(outcome[1], dict)):
            raise TypeError(f"{who} must return (change, {{slot name: new value}}).")
        change, slots = outcome
        if change.shape != weight.shape:
            raise TypeError(f"{who} returned a change of shape {change.shape}, not {weight.shape}.")
        for name, array in slots.items():
            if name not in old:
                raise TypeError(f"{who} returned {name!r}, but `slots` declares {self.used}.")
            if array.shape != (declared := old[name].shape):
                raise TypeError(f"{who} returned {name} of shape {array.shape}, not {declared}.")
        return change, slots


class _GivenSlots(dict[str, mx.array]):
    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("A rule cannot change `s`. Return the new slots: (change, {'m': m}).")

    __setitem__ = __ior__ = update = _refuse
