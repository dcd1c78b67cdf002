"""Cuts a program at its reductions and broadcasts, into passes that are each one kernel.

A pass runs over the elements of one size: the tensor's, or a smaller one such as its rows'. It
computes again whatever it needs from the step's own arrays. So only what was reduced, or will be
broadcast, goes from one pass to the next, in a temporary array that is smaller than the tensor.
"""

import math
from typing import NamedTuple

import mlx.core as mx

from mlx_optim.kernels.backend import Blueprint
from mlx_optim.kernels.program import REDUCTIONS, Assembler, Extent, Instruction, Operand, Program
from mlx_optim.kernels.trace import slot_shapes
from mlx_optim.precision.slots import slot_of

_DTYPES = {"float": mx.float32, "int": mx.int32, "uint": mx.uint32}
_TEMPORARY = "<temporary>"


class Pass(NamedTuple):
    program: Program
    size: int
    parameters: tuple[float, ...] = ()
    """The values of its instructions of that name, whose literals are now positions here."""

    def without_sizes(self) -> "Pass":
        """Passes for which this is equal have the same source."""

        def blank(x: Operand) -> Operand:
            axes = x.axes and x.axes._replace(outer=1, length=1, inner=min(x.axes.inner, 2))
            return x._replace(axes=axes)

        inputs, outputs = map(blank, self.program.inputs), map(blank, self.program.outputs)
        program = self.program._replace(inputs=tuple(inputs), outputs=tuple(outputs))
        return Pass(program, 0, (0.0,) * len(self.parameters))


def is_temporary(operand: Operand) -> bool:
    return str(operand.name).startswith(_TEMPORARY)


def passes_of(blueprint: Blueprint, *, mixes_reductions: bool) -> list[Pass]:
    """The passes in order. The last one writes every array of the tensor's size.

    Args:
        mixes_reductions: A pass may have any outputs. Otherwise all of them are reduced alike.
    """
    program, size = blueprint.program, math.prod(blueprint.shape)
    code, slots = program.instructions, slot_shapes(blueprint.forms)
    outputs: dict[tuple[float, int, object], dict[Operand, int]] = {}

    def write(turn: float, elements: int, output: Operand, at: int) -> None:
        kind = None if mixes_reductions else (output.axes, output.reduction)
        outputs.setdefault((turn, elements, kind), {})[output] = at

    turns: list[int] = []  # for each instruction, the first turn of passes that can compute it
    for at, each in enumerate(code):
        turns.append(max((turns[argument] for argument in each.arguments), default=0))
        if each.axes is None:
            continue
        (source,) = each.arguments
        if each.operation in REDUCTIONS:
            output = _temporary(code, at)._replace(axes=each.axes, reduction=each.operation)
            write(turns[source], each.axes.size, output, source)
            turns[at] += 1
        elif code[source].operation not in REDUCTIONS:  # whose result is in memory already
            write(turns[source], each.axes.reduced_size, _temporary(code, source), source)
            turns[at] += 1
    for output, at in zip(program.outputs, program.results):
        elements = math.prod(slots.get(slot_of(str(output.name)), blueprint.shape))
        write(math.inf if elements == size else turns[at], elements, output, at)

    if len(outputs) == 1:
        return [_with_parameters(program, elements)]
    in_order = sorted(outputs, key=lambda key: key[0])
    return [_with_parameters(_part(program, outputs[key]), key[1]) for key in in_order]


def _temporary(code: tuple[Instruction, ...], at: int) -> Operand:
    return Operand(f"{_TEMPORARY}{at}", _DTYPES[code[at].register], Extent.ELEMENT)


def _part(program: Program, outputs: dict[Operand, int]) -> Program:
    """The instructions for these outputs, with a load in place of each reduction and broadcast."""
    code, part = program.instructions, Assembler()
    moved: list[int] = []
    for at, each in enumerate(code):
        if each.operation == "load":
            position = part.load(program.operands[int(each.literal)])
        elif each.operation == "broadcast":
            position = part.load(_temporary(code, each.arguments[0])._replace(axes=each.axes))
        elif each.operation in REDUCTIONS:
            position = part.load(_temporary(code, at)._replace(extent=each.extent))
        else:
            position = part.add(each._replace(arguments=tuple(moved[x] for x in each.arguments)))
        moved.append(position)
    return part.program({output: moved[at] for output, at in outputs.items()})


def _with_parameters(program: Program, size: int) -> Pass:
    code, parameters = list(program.instructions), list[float]()
    for at, each in enumerate(code):
        if each.operation == "parameter":
            code[at] = each._replace(literal=str(len(parameters)))
            parameters.append(float(each.literal))
    return Pass(program._replace(instructions=tuple(code)), size, tuple(parameters))
