"""The arithmetic of one tensor's update. The graph runs it, and kernels are traced from it."""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import mlx.core as mx

from mlx_optim.fusion import both, boundary, choose, together, together_with_later
from mlx_optim.kernels.rule import Outcome, Rule, Slots
from mlx_optim.kernels.values import Numbers, Values, Variant
from mlx_optim.precision import residual
from mlx_optim.precision.residual import HALF, RESIDUAL
from mlx_optim.precision.rounding import Dither, round_stochastically
from mlx_optim.precision.slots import (
    Layout,
    Shape,
    Slot,
    decode,
    encode,
    layout_of,
    slot_of,
    stored_dtype,
)
from mlx_optim.snapshot import CLOCK, COUNT

# Names that no slot can have, since they are not identifiers. The first row is among a tensor's
# arrays, and the second among the step's numbers.
GRADIENT, PARAMETER, MASK, SALT, INDEX, CHANGE = "<g>", "<p>", "<mask>", "<salt>", "<i>", "<change>"
APPLIED, FACTOR = "<applied>", "<factor>"
NEW = "<new>"
"""It goes before the name of a slot, for the rule's result."""

Columns = dict[str, list[mx.array]]
"""For each name, one array for each tensor of a batch."""


class Stage(NamedTuple):
    """A function from one tensor's arrays, and the step's numbers, to more arrays."""

    function: Callable[[Slots, Numbers], Slots]
    is_blockwise: bool
    """It is our own, ignores the tensor's shape, and may look across a block of codes."""


def run_stages(stages: tuple[Stage, ...], arrays: Slots, numbers: Numbers) -> Slots:
    """The last stage's results. Each stage also sees those of the ones before it."""
    for stage in stages[:-1]:
        arrays = arrays | stage.function(arrays, numbers)
    return stages[-1].function(arrays, numbers)


class Step:
    """For parameters of one shape and dtype: `decode` the slots, `apply` the rule, and `store`."""

    def __init__(self, rule: type[Rule], variant: Variant, shape: Shape, dtype: mx.Dtype) -> None:
        o = Values(variant)
        self.rule, self.variant, self.shape = rule, variant, shape
        self.slots, self.precision = rule.slots(shape, o), o.precision
        self.layout: Layout = {}
        for name, slot in self.slots.items():
            if not isinstance(slot, Slot):
                raise TypeError(
                    f"{rule.__name__}.slots must give {name} as, say, Slot.signed(shape)."
                )
            if name in (RESIDUAL, COUNT, CLOCK) or slot_of(name) != name or not name.isidentifier():
                raise TypeError(f"{rule.__name__} cannot have a slot called {name!r}.")
            self.layout |= layout_of(slot, name, o.precision)
        if dtype in HALF and o.precision == "float32":
            self.layout[RESIDUAL] = (shape, mx.int16)
        unused = [name for name, slot in self.slots.items() if slot.kind == "unused"]
        self.inputs = [name for name in self.layout if name not in unused]
        self._used = [name for name in self.slots if name not in unused]
        self.factorized = [name for name in self._used if self.slots[name].kind == "factorized"]
        self.is_dithered = o.precision != "float32"
        self.converts = self.is_dithered or dtype in HALF

        self.decode = Stage(self._decode, is_blockwise=True)
        self.apply = Stage(self._apply, is_blockwise=False)
        self.store = Stage(self._store, is_blockwise=True)
        self.stages = (self.decode, self.apply, self.store)

    def measure(self, arrays: Slots, numbers: Numbers) -> Slots:
        arrays = arrays | self._decode(arrays, numbers)
        return self.rule.measure(*self._arguments(arrays, numbers))

    def _decode(self, arrays: Slots, numbers: Numbers) -> Slots:
        coded = set(map(slot_of, arrays)) - arrays.keys()
        return {name: decode(arrays, name) for name in self._used if name in coded}

    def _apply(self, arrays: Slots, numbers: Numbers) -> Slots:
        gradient, weight, slots, o = self._arguments(arrays, numbers)
        change, new = self._checked(self.rule.rule(gradient, weight, slots, o), weight, slots)
        return {CHANGE: change} | {NEW + name: value for name, value in new.items()}

    def _arguments(
        self, arrays: Slots, numbers: Numbers
    ) -> tuple[mx.array, mx.array, Slots, Values]:
        gradient = arrays[GRADIENT].astype(mx.float32)
        if FACTOR in numbers:
            gradient = gradient * numbers[FACTOR]
        weight = arrays[PARAMETER]
        # Without a view of its own, a cast would be shared between kernels, and so be stored.
        weight = (boundary(weight) if weight.dtype in HALF else weight).astype(mx.float32)
        if self.rule.EXACT_WEIGHTS and RESIDUAL in arrays:
            weight = weight + self._owed(arrays)
        slots = _GivenSlots({name: decode(arrays, name) for name in self._used})
        return gradient, weight, slots, Values(self.variant, numbers)

    def _store(self, arrays: Slots, numbers: Numbers) -> Slots:
        """The arrays that keep whichever of `apply`'s results are given."""

        def dither(draw: int) -> Dither:
            return Dither(numbers[COUNT], arrays.get(SALT), arrays.get(INDEX), draw)

        applied = numbers.get(APPLIED)
        new: Slots = {}
        fused: list[mx.array] = []
        for name in [key.removeprefix(NEW) for key in arrays if key.startswith(NEW)]:
            value, dtype = arrays[NEW + name], stored_dtype(self.slots[name], self.precision)
            stream = mx.cpu if name in self.factorized else None
            for key, array in encode(
                value, name, dtype, dither(1 + self._used.index(name))
            ).items():
                new[key] = choose(applied, array, arrays[key], stream)
            if stream is None:
                fused.insert(0, new[name] if dtype == value.dtype else value.astype(mx.float32))
        if CHANGE not in arrays:
            return new

        parameter, change = arrays[PARAMETER], arrays[CHANGE]
        moves = both(applied, ~arrays[MASK] if MASK in arrays else None)
        if parameter.dtype not in HALF:
            new[PARAMETER] = together(choose(moves, parameter + change, parameter), fused)
        elif RESIDUAL not in arrays:
            exact = together(parameter.astype(mx.float32) + change, fused)
            rounded = round_stochastically(exact, parameter.dtype, dither(0).draw(exact.shape))
            new[PARAMETER] = choose(moves, rounded, parameter)
        else:
            # For mx.compile the rule and the rounding are too much for one kernel.
            change = boundary(together(change, fused))
            owed = self._owed(arrays)
            rounded, rest = residual.add(parameter, owed + change)
            new[RESIDUAL] = choose(moves, rest, arrays[RESIDUAL])
            rounded = together(choose(moves, rounded, parameter), [owed])
            new[PARAMETER] = together_with_later(rounded, new[RESIDUAL])
        return new

    def _owed(self, arrays: Slots) -> mx.array:
        if self.rule.EXACT_WEIGHTS:  # both of mx.compile's kernels need it, so it gets its own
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
                raise TypeError(f"{who} returned {name!r}, but `slots` declares {self._used}.")
            if array.shape != (declared := old[name].shape):
                raise TypeError(f"{who} returned {name} of shape {array.shape}, not {declared}.")
        return change, slots


class _GivenSlots(dict[str, mx.array]):
    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("A rule cannot change `s`. Return the new slots: (change, {'m': m}).")

    __setitem__ = __ior__ = update = _refuse
