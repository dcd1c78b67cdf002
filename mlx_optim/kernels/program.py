"""What a step computes for one element, as a list of instructions on 32-bit registers."""

from collections.abc import Iterator
from enum import IntEnum
from itertools import count
from typing import Literal, NamedTuple

import mlx.core as mx

Register = Literal["float", "int", "uint", "bool"]

REGISTERS: dict[mx.Dtype, Register] = {
    mx.float32: "float",
    mx.bool_: "bool",
    **dict.fromkeys((mx.int8, mx.int16, mx.int32), "int"),
    **dict.fromkeys((mx.uint8, mx.uint16, mx.uint32), "uint"),
    # Half-precision values are held as raw bits, so that every device rounds them alike. The bits
    # of a bfloat16 are in the upper half of the register, where they already form a float32.
    **dict.fromkeys((mx.bfloat16, mx.float16), "uint"),
}


class Unsupported(Exception):
    """No kernel can express this step. That is expected, so the fallback takes over silently."""


class Extent(IntEnum):
    """How many elements of a tensor share a value."""

    TENSOR = 0
    BLOCK = 1
    ELEMENT = 2


REDUCTIONS = ("sum", "max", "min")


class Axes(NamedTuple):
    """An array as three axes, of which a reduction removes the middle one and a broadcast adds it.

    Rows have an `inner` of 1, and the whole tensor is a single row.
    """

    outer: int
    length: int
    inner: int

    @property
    def size(self) -> int:
        return self.outer * self.length * self.inner

    @property
    def reduced_size(self) -> int:
        return self.outer * self.inner


class Instruction(NamedTuple):
    operation: str
    register: Register
    extent: Extent
    arguments: tuple[int, ...] = ()
    """The positions of earlier instructions."""
    literal: str = ""
    """The digits of a constant or a parameter, or the position of a load's operand."""
    axes: Axes | None = None
    """For a broadcast, and for one of the `REDUCTIONS`."""


class Operand(NamedTuple):
    name: str | int
    """An array's name, or a position among the step's numbers."""
    dtype: mx.Dtype
    extent: Extent
    is_packed: bool = False
    """Four bits for each element: a block's first half in the low bits of its bytes."""
    axes: Axes | None = None
    """In a pass: how an input is broadcast, or how an output is reduced."""
    reduction: str = ""


class Program(NamedTuple):
    """Operands and instructions. Elementwise ones omit the shape, so shapes share a kernel."""

    numbers: tuple[Operand, ...]
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    instructions: tuple[Instruction, ...]
    results: tuple[int, ...]
    """The instruction that gives each output's bits, as memory holds them."""

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.numbers + self.inputs + self.outputs

    @property
    def has_axes(self) -> bool:
        """Whether it reduces or broadcasts, and so is not elementwise."""
        return any(each.axes for each in self.instructions)

    def stores(self) -> Iterator[tuple[int, Operand, int]]:
        """Each output's position among the operands, the output, and its instruction."""
        return zip(count(len(self.numbers) + len(self.inputs)), self.outputs, self.results)


class Assembler:
    """Collects instructions, without duplicates."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self._positions: dict[Instruction, int] = {}
        self._loaded: list[Operand] = []

    def add(self, instruction: Instruction) -> int:
        if instruction not in self._positions:
            self._positions[instruction] = len(self.instructions)
            self.instructions.append(instruction)
        return self._positions[instruction]

    def register(self, position: int) -> Register:
        return self.instructions[position].register

    def emit(self, operation: str, register: Register, *arguments: int) -> int:
        extent = max(self.instructions[argument].extent for argument in arguments)
        return self.add(Instruction(operation, register, extent, arguments))

    def constant(self, register: Register, value: float) -> int:
        digits = repr(float(value) if register == "float" else int(value))
        return self.add(Instruction("constant", register, Extent.TENSOR, literal=digits))

    def load(self, operand: Operand) -> int:
        self._loaded.append(operand)
        position = str(len(self._loaded) - 1)
        return self.add(Instruction("load", REGISTERS[operand.dtype], operand.extent, (), position))

    def program(self, results: dict[Operand, int]) -> Program:
        """The instructions that the results need, and no others."""
        needed = set(results.values())
        for position in reversed(range(len(self.instructions))):
            if position in needed:
                needed.update(self.instructions[position].arguments)
        renumbered = {old: new for new, old in enumerate(sorted(needed))}
        kept = [self.instructions[position] for position in renumbered]
        loaded = [self._loaded[int(each.literal)] for each in kept if each.operation == "load"]
        numbers = [operand for operand in loaded if isinstance(operand.name, int)]
        inputs = [operand for operand in loaded if operand not in numbers]

        def moved(instruction: Instruction) -> Instruction:
            if instruction.operation == "load":
                position = (numbers + inputs).index(self._loaded[int(instruction.literal)])
                return instruction._replace(literal=str(position))
            return instruction._replace(arguments=tuple(map(renumbered.get, instruction.arguments)))  # type: ignore[arg-type]

        stored = tuple(renumbered[position] for position in results.values())
        code = tuple(map(moved, kept))
        return Program(tuple(numbers), tuple(inputs), tuple(results), code, stored)
