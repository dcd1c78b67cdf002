"""The arithmetic of one tensor's update. The fallback runs it, and kernels are traced from it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple, NoReturn

import mlx.core as mx

from mlx_optim.kernels.rule import Outcome, Rule, Slots
from mlx_optim.options.values import Numbers, Values, Variant, pack
from mlx_optim.precision import slots as stored
from mlx_optim.precision.residual import HALF, RESIDUAL, add_to_weight, finite_part, remainder
from mlx_optim.precision.rounding import Dither
from mlx_optim.precision.slots import Layout, Precision, Shape, Slot, decode, slot_of
from mlx_optim.quirks.fusion import (
    both,
    boundary,
    choose,
    choose_on_cpu,
    together,
    together_with_later,
)
from mlx_optim.quirks.tracing import is_transforming
from mlx_optim.storage.snapshot import CLOCK, COUNT
from mlx_optim.tree.paths import flatten, replace_leaves

# Names that no slot can have, since they are not identifiers. The last row is among the step's
# numbers, and the others among a tensor's arrays. A tensor may also have its own `FACTOR`.
GRADIENT, PARAMETER, MASK, SEED, INDEX, CHANGE = "<g>", "<p>", "<mask>", "<seed>", "<i>", "<change>"
RESULT = "<result>"
APPLIED, FACTOR = "<applied>", "<factor>"
NEW = "<new>"
"""The prefix of a slot's name that marks the slot's new value."""

Columns = dict[str, list[mx.array]]
"""For each name, one array for each tensor of a batch."""

Formula = Callable[[mx.array, Slots, Numbers], tuple[mx.array | None, mx.array | None]]
"""Maps (stored array in float32, the tensor's other arrays, numbers) to (new value, result).

The result is for the caller. Either of the two may be None.
"""


def is_stored(name: str) -> bool:
    """Whether an array is one that the state holds."""
    return not name.startswith("<")


class Stage(NamedTuple):
    """A function from one tensor's arrays, and the step's numbers, to more arrays."""

    function: Callable[[Slots, Numbers], Slots]
    is_blockwise: bool
    """The stage is built in, ignores the tensor's shape, and may reduce over a quantized block."""


def run_stages(stages: tuple[Stage, ...], arrays: Slots, numbers: Numbers) -> Slots:
    """The last stage's results. Each stage also sees those of the ones before it."""
    for stage in stages[:-1]:
        arrays = arrays | stage.function(arrays, numbers)
    return stages[-1].function(arrays, numbers)


class Step(ABC):
    """For tensors of one shape: `decode` the slots, `apply` some arithmetic, and `store`."""

    def __init__(self, name: str, shape: Shape, slots: dict[str, Slot], precision: Precision):
        self.name, self.shape, self.size, self.slots = name, shape, math.prod(shape), slots
        self.storage = {name: stored.storage_of(slot, precision) for name, slot in slots.items()}
        self.used = [name for name, slot in slots.items() if slot.kind != "unused"]
        self.factorized = [name for name, slot in slots.items() if slot.kind == "factorized"]
        self.layout: Layout = {}
        for name, slot in slots.items():
            self.layout |= stored.layout_of(name, slot.shape, self.storage[name])
        changing = [key for key in self.layout if not stored.is_shape_record(key)]
        self.inputs = [key for key in changing if slot_of(key) in self.used]
        self.is_dithered = precision != "float32"
        self.is_paced = self.is_dithered
        """Update tensors in turn, since the fallback's temporaries are larger than the state."""
        self.converts = self.is_dithered
        """Something is stored in another form than float32."""
        self.rounds_weights = False
        self.is_elementwise = True
        self.is_stackable = False
        """The step has reductions, so the fallback gains from running small tensors as a stack."""
        self.multiplies_matrices = False

        self.decode = Stage(self._decode, is_blockwise=True)
        self.apply = Stage(self._apply, is_blockwise=False)
        self.store = Stage(self._store, is_blockwise=True)
        self.stages = (self.decode, self.apply, self.store)

    def _decode(self, arrays: Slots, numbers: Numbers) -> Slots:
        """Dequantize the quantized slots. `arrays` may be a piece of the tensor, or dummies."""
        quantized = set(map(slot_of, arrays)) - arrays.keys()
        shapes = {name: self.slots[name].shape for name in self.used if name in quantized}
        return {
            name: decode(arrays, name, arrays[GRADIENT].shape if shape == self.shape else shape)
            for name, shape in shapes.items()
        }

    @abstractmethod
    def _apply(self, arrays: Slots, numbers: Numbers) -> Slots:
        """New float32 values under `NEW` and each slot's name, and whatever else `_store` takes."""

    def _store(self, arrays: Slots, numbers: Numbers) -> Slots:
        """Encode the results of `apply` that are in `arrays`, and return the arrays to store."""
        new: Slots = {}
        for name in [key.removeprefix(NEW) for key in arrays if key.startswith(NEW)]:
            dither = _dither(arrays, numbers, 1 + self.used.index(name))
            pick = choose_on_cpu if name in self.factorized else choose
            value, packs = arrays[NEW + name], INDEX not in arrays
            for key, x in stored.encode(value, name, self.storage[name], dither, packs).items():
                new[key] = pick(numbers.get(APPLIED), x, arrays[key])
        return new


def _dither(arrays: Slots, numbers: Numbers, stream: int) -> Dither:
    return Dither(numbers[COUNT], arrays.get(SEED), arrays.get(INDEX), stream)


class RuleStep(Step):
    """A rule's step: its arguments, its results, and the rounding of the weight."""

    def __init__(self, rule: type[Rule], variant: Variant, shape: Shape, dtype: mx.Dtype) -> None:
        who, o = rule.__name__, Values(variant)
        slots = rule.slots(shape, o)
        for name, slot in slots.items():
            if not isinstance(slot, Slot):
                raise TypeError(f"{who}.slots must give {name} as, say, Slot.signed(shape).")
            if name in (RESIDUAL, COUNT, CLOCK) or slot_of(name) != name or not name.isidentifier():
                raise TypeError(f"{who} cannot have a slot called {name!r}.")
        super().__init__(who, shape, slots, o.precision)
        self.rule, self.variant = rule, variant
        self.rounds_weights = dtype in HALF
        self.converts |= self.rounds_weights
        self.is_paced |= rule._GATHERS
        self.is_elementwise = rule.is_elementwise(o)
        self.is_stackable = rule.STACKABLE and not self.is_elementwise
        self.multiplies_matrices = rule._MULTIPLIES_MATRICES and len(shape) > 1
        if dtype in HALF and not self.is_dithered:
            self.layout[RESIDUAL] = (shape, mx.int16)
            self.inputs.append(RESIDUAL)

    def measure(self, arrays: Slots, numbers: Numbers) -> Slots:
        arrays = arrays | self._decode(arrays, numbers)
        return self.rule.measure(*self._inputs(arrays, numbers))

    def _apply(self, arrays: Slots, numbers: Numbers) -> Slots:
        gradient, weight, slots, o = self._inputs(arrays, numbers)
        random_state: Any = mx.random.state
        key = random_state[0]
        change, new = self._checked(self.rule.rule(gradient, weight, slots, o), weight, slots)
        if random_state[0] is not key:
            raise TypeError(
                f"{self.name}.rule draws from MLX's global random state, so every step would get "
                "the same numbers. Keep a `Slot.random_key()`, and pass `key=`."
            )
        return {CHANGE: change} | {
            NEW + name: x.astype(slots[name].dtype) for name, x in new.items()
        }

    def _inputs(self, arrays: Slots, numbers: Numbers) -> tuple[mx.array, mx.array, Slots, Values]:
        gradient = arrays[GRADIENT].astype(mx.float32)
        if (factor := arrays.get(FACTOR, numbers.get(FACTOR))) is not None:
            gradient = gradient * factor
        if MASK in arrays:
            gradient = mx.where(arrays[MASK], 0.0, gradient)
        slots = _GivenSlots({name: decode(arrays, name) for name in self.used})
        return gradient, self._weight(arrays), slots, Values(self.variant, numbers)

    def _weight(self, arrays: Slots) -> mx.array:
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
            moved, _ = add_to_weight(parameter, change)
            new[PARAMETER] = together(choose(moves, moved, parameter), fused)
        elif RESIDUAL not in arrays:
            dither = _dither(arrays, numbers, 0)
            rounded, _ = add_to_weight(parameter, together(change, fused), dither)
            new[PARAMETER] = choose(moves, rounded, parameter)
        else:
            # For mx.compile the rule and the rounding are too much for one kernel.
            change = boundary(together(change, fused))
            lost = self._remainder(arrays)
            rounded, rest = add_to_weight(parameter, lost + change)
            assert rest is not None
            new[RESIDUAL] = choose(moves, rest, arrays[RESIDUAL])
            rounded = together(choose(moves, rounded, parameter), [lost])
            new[PARAMETER] = together_with_later(rounded, new[RESIDUAL])
        return new

    def _remainder(self, arrays: Slots) -> mx.array:
        if self.rule.EXACT_WEIGHTS:  # two fused kernels read this, so compute it separately
            view = boundary(boundary(arrays[PARAMETER]))
            return boundary(remainder(view, arrays[RESIDUAL]))
        return remainder(arrays[PARAMETER], arrays[RESIDUAL])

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


def coefficients(rule: type[Rule], variant: Variant, numbers: Numbers) -> Numbers:
    """A rule's scalar work, done once a step. It is the same graph on every path."""
    if is_transforming():  # `mx.export_function` cannot write a kernel that only constants feed
        return _compute(rule, variant, numbers)
    return _compiled(rule, variant)(numbers)  # type: ignore[arg-type]


def concluded(rule: type[Rule], variant: Variant, totals: Slots, numbers: Numbers) -> Numbers:
    return _finished(rule.conclude(totals, Values(variant, numbers)))


@lru_cache(maxsize=1024)
def _compiled(rule: type[Rule], variant: Variant) -> Callable[[Numbers], Numbers]:
    return mx.compile(partial(_compute, rule, variant))


def _compute(rule: type[Rule], variant: Variant, numbers: Numbers) -> Numbers:
    t = numbers[COUNT].astype(mx.float32)
    return _finished(rule.coefficients(t, Values(variant, numbers)))


def _finished(results: Mapping[str, Any]) -> Numbers:
    """Put a fusion boundary after each result, or MLX could recompute it for every element."""
    if COUNT in results:
        raise TypeError(f"A coefficient cannot be called {COUNT!r}, which counts the updates.")
    packed = {name: pack(value) for name, value in results.items()}
    leaves = (boundary(x) if isinstance(x, mx.array) else x for _, x in flatten(packed))
    return replace_leaves(packed, leaves)  # type: ignore[no-any-return]


class FormulaStep(Step):
    """The step of the one array that a wrapper keeps for each parameter, at any precision."""

    def __init__(self, formula: Formula, name: str, shape: Shape, precision: Precision) -> None:
        super().__init__(f"A wrapper's {name}", shape, {name: Slot.signed(shape)}, precision)
        self._formula, self._slot = formula, name

    def _apply(self, arrays: Slots, numbers: Numbers) -> Slots:
        new, result = self._formula(arrays[self._slot].astype(mx.float32), arrays, numbers)
        return {k: x for k, x in ((NEW + self._slot, new), (RESULT, result)) if x is not None}

    def _store(self, arrays: Slots, numbers: Numbers) -> Slots:
        return super()._store(arrays, numbers) | {k: x for k, x in arrays.items() if k == RESULT}
