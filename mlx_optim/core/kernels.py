"""The compiled functions that run a rule. Optimizers of one kind and variant share them."""

import math
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NoReturn, TypeVar, cast

import mlx.core as mx

from mlx_optim.core.rule import Outcome, Rule, Slots
from mlx_optim.core.values import Values, Variant, pack
from mlx_optim.fusion import both, boundary, choose, together, together_with_later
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
from mlx_optim.trees import flatten, replace_leaves

__all__: list[str] = []

Numbers = dict[str, Any]
Columns = dict[str, list[mx.array]]
"""For each name, one array for each tensor of a batch."""

# Names that no slot can have, since they are not identifiers.
GRADIENT, PARAMETER, MASK, APPLIED, FACTOR = "<g>", "<p>", "<mask>", "<applied>", "<factor>"

_SMALL = 1 << 16
_STACKED_ELEMENTS = 1 << 20
_STACKED_TENSORS = 128
# MLX's fusion pass is quadratic in the number of tensors that one function updates.
_BATCH = 32


_Function = TypeVar("_Function", bound=Callable[..., Any])


def _cached(function: _Function) -> _Function:
    return cast(_Function, lru_cache(maxsize=1024)(function))


@_cached
def scalar_kernel(rule: type[Rule], variant: Variant) -> Callable[[Numbers], Numbers]:
    """The rule's coefficients for one step."""

    def coefficients(numbers: Numbers) -> Numbers:
        t = numbers[COUNT].astype(mx.float32)
        return _finished(rule.coefficients(t, Values(variant, numbers)))

    return mx.compile(coefficients)


def concluded(rule: type[Rule], variant: Variant, totals: Slots, numbers: Numbers) -> Numbers:
    return _finished(rule.conclude(totals, Values(variant, numbers)))


def _finished(coefficients: Mapping[str, Any]) -> Numbers:
    """Put a boundary after each, or it could be fused into a tensor's kernel, per element."""
    packed = {name: pack(value) for name, value in coefficients.items()}
    leaves = (boundary(x) if isinstance(x, mx.array) else x for _, x in flatten(packed))
    return replace_leaves(packed, leaves)  # type: ignore[no-any-return]


class TensorKernel:
    """Updates a batch of parameters that have one shape and dtype."""

    def __init__(self, rule: type[Rule], variant: Variant, shape: Shape, dtype: mx.Dtype) -> None:
        o = Values(variant)
        self._rule, self._variant = rule, variant
        self.slots = rule.slots(shape, o)
        self.shape, self.precision = shape, o.precision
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

        size = math.prod(shape)
        self._stacks = rule.STACKABLE and not rule.is_elementwise(o) and size <= _SMALL
        self.capacity = min(_STACKED_TENSORS, _STACKED_ELEMENTS // size) if self._stacks else _BATCH
        self.update = mx.compile(self._update)
        self.measure = mx.compile(self._measure)

    def _update(self, columns: Columns, numbers: Numbers) -> Columns:
        return self._each(self._update_one, columns, numbers)

    def _measure(self, columns: Columns, numbers: Numbers) -> Slots:
        def measure_one(arrays: Slots, numbers: Numbers) -> Slots:
            return self._rule.measure(*self._arguments(arrays, numbers))

        shares = self._each(measure_one, columns, numbers)
        return {name: mx.sum(mx.stack(shares[name])) for name in self._rule.TOTALS}

    def _each(
        self, function: Callable[[Slots, Numbers], Slots], columns: Columns, numbers: Numbers
    ) -> Columns:
        count = len(columns[PARAMETER])
        if self._stacks and count > 2:
            stacked = {name: _stack(column) for name, column in columns.items()}
            results = mx.vmap(lambda arrays: function(arrays, numbers))(stacked)
            return {name: _unstack(stack) for name, stack in results.items()}
        rows = [function(dict(zip(columns, row)), numbers) for row in zip(*columns.values())]
        return {name: [row[name] for row in rows] for name in rows[0]}

    def _arguments(
        self, arrays: Slots, numbers: Numbers
    ) -> tuple[mx.array, mx.array, Slots, Values]:
        gradient = arrays[GRADIENT].astype(mx.float32)
        if FACTOR in numbers:
            gradient = gradient * numbers[FACTOR]
        weight = arrays[PARAMETER]
        # Without a view of its own, a cast would be shared between kernels, and so be stored.
        weight = (boundary(weight) if weight.dtype in HALF else weight).astype(mx.float32)
        if self._rule.EXACT_WEIGHTS and RESIDUAL in arrays:
            weight = weight + self._owed(arrays)
        slots = _GivenSlots({name: decode(arrays, name) for name in self._used})
        return gradient, weight, slots, Values(self._variant, numbers)

    def _update_one(self, arrays: Slots, numbers: Numbers) -> Slots:
        change, slots = self._checked(self._rule.rule(*self._arguments(arrays, numbers)))
        parameter, applied = arrays[PARAMETER], numbers.get(APPLIED)
        dither = Dither(numbers[COUNT])
        new: Slots = {}
        fused: list[mx.array] = []
        for name, value in slots.items():
            dtype = stored_dtype(self.slots[name], self.precision)
            for key, array in encode(value, name, dtype, dither).items():
                new[key] = choose(applied, array, arrays[key])
            fused.insert(0, new[name] if dtype == value.dtype else value.astype(mx.float32))

        moves = both(applied, ~arrays[MASK] if MASK in arrays else None)
        if parameter.dtype not in HALF:
            new[PARAMETER] = together(choose(moves, parameter + change, parameter), fused)
        elif RESIDUAL not in arrays:
            exact = together(parameter.astype(mx.float32) + change, fused)
            rounded = round_stochastically(exact, parameter.dtype, dither.draw(exact.shape))
            new[PARAMETER] = choose(moves, rounded, parameter)
        else:
            # The rule and the rounding are too much for one kernel, and MLX would cut it badly.
            change = boundary(together(change, fused))
            owed = self._owed(arrays)
            rounded, rest = residual.add(parameter, owed + change)
            new[RESIDUAL] = choose(moves, rest, arrays[RESIDUAL])
            rounded = together(choose(moves, rounded, parameter), [owed])
            new[PARAMETER] = together_with_later(rounded, new[RESIDUAL])
        return new

    def _owed(self, arrays: Slots) -> mx.array:
        if self._rule.EXACT_WEIGHTS:  # both kernels need it, so it gets one of its own
            view = boundary(boundary(arrays[PARAMETER]))
            return boundary(residual.remainder(view, arrays[RESIDUAL]))
        return residual.remainder(arrays[PARAMETER], arrays[RESIDUAL])

    def _checked(self, outcome: Any) -> Outcome:
        who = f"{self._rule.__name__}.rule"
        if not (isinstance(outcome, tuple) and len(outcome) == 2 and isinstance(outcome[1], dict)):
            raise TypeError(f"{who} must return (change, {{slot name: new value}}).")
        change, slots = outcome
        if change.shape != self.shape:
            raise TypeError(f"{who} returned a change of shape {change.shape}, not {self.shape}.")
        for name, array in slots.items():
            if name not in self._used:
                raise TypeError(f"{who} returned {name!r}, but `slots` declares {self._used}.")
            if array.shape != (declared := self.slots[name].shape):
                raise TypeError(f"{who} returned {name} of shape {array.shape}, not {declared}.")
        return change, slots


class _GivenSlots(dict[str, mx.array]):
    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("A rule cannot change `s`. Return the new slots: (change, {'m': m}).")

    __setitem__ = __ior__ = update = _refuse


# `mx.stack` and `mx.unstack` would add a view for each tensor, and each node costs microseconds.


def _stack(arrays: list[mx.array]) -> mx.array:
    if not arrays[0].ndim:
        return mx.stack(arrays)
    return mx.concatenate(arrays).reshape(len(arrays), *arrays[0].shape)


def _unstack(stack: mx.array) -> list[mx.array]:
    if stack.ndim == 1:
        return list(stack)
    joined, rows = stack.flatten(0, 1), stack.shape[1]
    return [joined[start : start + rows] for start in range(0, joined.shape[0], rows)]


tensor_kernel = _cached(TensorKernel)
