"""The arithmetic of one tensor's update. The fallback runs it, and kernels are traced from it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx

from mlx_optim.kernels.rule import Slots
from mlx_optim.options.values import Numbers
from mlx_optim.precision.rounding import Dither
from mlx_optim.precision.slots import (
    Layout,
    Precision,
    Shape,
    Slot,
    decode,
    encode,
    is_shape_record,
    layout_of,
    slot_of,
    storage_of,
)
from mlx_optim.quirks.fusion import choose
from mlx_optim.storage.snapshot import COUNT

# Names that no slot can have, since they are not identifiers. The first row is among a tensor's
# arrays, and the second among the step's numbers. A tensor may also have its own `FACTOR`.
GRADIENT, PARAMETER, MASK, SEED, INDEX, CHANGE = "<g>", "<p>", "<mask>", "<seed>", "<i>", "<change>"
APPLIED, FACTOR = "<applied>", "<factor>"
NEW = "<new>"
"""The prefix of a slot's name that marks the slot's new value."""

Columns = dict[str, list[mx.array]]
"""For each name, one array for each tensor of a batch."""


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
        self.storage = {name: storage_of(slot, precision) for name, slot in slots.items()}
        self.used = [name for name, slot in slots.items() if slot.kind != "unused"]
        self.factorized = [name for name, slot in slots.items() if slot.kind == "factorized"]
        self.layout: Layout = {}
        for name, slot in slots.items():
            self.layout |= layout_of(name, slot.shape, self.storage[name])
        self.inputs = [k for k in self.layout if slot_of(k) in self.used and not is_shape_record(k)]
        self.is_dithered = precision != "float32"
        self.is_paced = self.is_dithered
        """Update tensors in turn, since the fallback's temporaries are larger than the state."""
        self.converts = self.is_dithered
        """Something is stored in another form than float32."""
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
            dither = dither_for(arrays, numbers, 1 + self.used.index(name))
            stream = mx.cpu if name in self.factorized else None
            stored = encode(
                arrays[NEW + name], name, self.storage[name], dither, INDEX not in arrays
            )
            new |= {
                k: choose(numbers.get(APPLIED), x, arrays[k], stream) for k, x in stored.items()
            }
        return new


def dither_for(arrays: Slots, numbers: Numbers, stream: int) -> Dither:
    return Dither(numbers[COUNT], arrays.get(SEED), arrays.get(INDEX), stream)
