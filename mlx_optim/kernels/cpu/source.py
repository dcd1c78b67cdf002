"""A program as C++ loops that the compiler vectorises.

A kernel handles whole blocks, and the runtime pads the last. A block's maximum needs all its
elements, so the instructions run in phases, one loop each, over a tile of blocks.
"""

from collections.abc import Iterator
from pathlib import Path

import mlx.core as mx

from mlx_optim.kernels.program import Extent, Program
from mlx_optim.kernels.render import calls, expression
from mlx_optim.precision.blocks import BLOCK

_TILE = 16
_PRELUDE = (Path(__file__).parent / "bits.h").read_text()

_SPELLINGS = calls("__builtin_{}f") | {
    "bits_as": "bits_as<{type}>({0})",
    "from_float16": "from_float16({0})",
    "to_float16": "to_float16({0})",
}
# The vectoriser does best with booleans that are as wide as the floats.
_TYPES = {"float": "float", "int": "int", "uint": "uint", "bool": "int"}
_STORED = {
    mx.float32: "float", mx.bfloat16: "unsigned short", mx.float16: "unsigned short",
    mx.int32: "int", mx.int16: "short", mx.int8: "signed char", mx.bool_: "unsigned char",
    mx.uint32: "uint", mx.uint16: "unsigned short", mx.uint8: "unsigned char",
}  # fmt: skip
_PLACES = {Extent.TENSOR: "0", Extent.BLOCK: "tile + b", Extent.ELEMENT: "i"}


def source_of(program: Program) -> str:
    return _PRELUDE + "\n".join(_Loops(program).lines()) + "\n"


class _Loops:
    def __init__(self, program: Program) -> None:
        self._program, self._code = program, program.instructions
        self._phases: list[int] = []
        for each in self._code:
            latest = max((self._phases[argument] for argument in each.arguments), default=0)
            self._phases.append(latest + (each.operation == "block_max"))
        self._maxima = [at for at, each in enumerate(self._code) if each.operation == "block_max"]
        self._carried = {
            argument
            for at, each in enumerate(self._code)
            for argument in each.arguments
            if self._code[argument].extent == Extent.ELEMENT
            and self._phases[argument] < self._phases[at] - (at in self._maxima)
        }

    def lines(self) -> Iterator[str]:
        yield 'extern "C" void kernel(char* const* arrays, long first, long size, long blocks) {'
        for position, operand in enumerate(self._program.operands):
            stored = _STORED[operand.dtype]
            yield f"{stored}* const a{position} = ({stored}*)arrays[{position}];"
        yield from self._statements(Extent.TENSOR, 0)
        if all(each.extent != Extent.BLOCK for each in self._code):
            yield f"#pragma omp simd\nfor (int i = 0; i < int(blocks) * {BLOCK}; i++) {{"
            yield "const uint index = uint(first) + i;"
            yield from self._statements(Extent.ELEMENT, 0)
            yield "}"
        else:
            yield from self._tiles()
        yield "}"

    def _tiles(self) -> Iterator[str]:
        yield f"const int inside = size - first < blocks * {BLOCK} ? size - first : blocks * {BLOCK};"
        yield f"for (int tile = 0; tile < blocks; tile += {_TILE}) {{"
        yield f"const int count = blocks - tile < {_TILE} ? blocks - tile : {_TILE};"
        for at, each in enumerate(self._code):
            if each.extent == Extent.BLOCK or at in self._carried:
                length = _TILE * BLOCK if at in self._carried else _TILE
                yield f"alignas(64) {_TYPES[each.register]} kept{at}[{length}];"
        for phase in range(max(self._phases) + 1):
            yield "#pragma omp simd\nfor (int b = 0; b < count; b++) {"
            yield from self._statements(Extent.BLOCK, phase)
            yield "}"
            yield from self._elements(phase)
        yield "}"

    def _elements(self, phase: int) -> Iterator[str]:
        maxima = [at for at in self._maxima if self._phases[at] == phase + 1]
        yield "for (int b = 0; b < count; b++) {"
        for at, each in enumerate(self._code):
            if each.extent == Extent.BLOCK and self._phases[at] <= phase:
                yield f"const {_TYPES[each.register]} v{at} = kept{at}[b];"
        yield from (f"int v{at} = 0;" for at in maxima)
        yield "#pragma omp simd" + "".join(f" reduction(max : v{at})" for at in maxima)
        yield f"for (int lane = 0; lane < {BLOCK}; lane++) {{"
        yield f"const int j = b * {BLOCK} + lane, i = tile * {BLOCK} + j;"
        yield "const uint index = uint(first) + i;"
        for at in sorted(self._carried):
            if self._phases[at] < phase:
                yield f"const {_TYPES[self._code[at].register]} v{at} = kept{at}[j];"
        yield from self._statements(Extent.ELEMENT, phase)
        for at in maxima:
            yield f"const int real{at} = i < inside ? v{self._code[at].arguments[0]} : 0;"
            yield f"v{at} = v{at} > real{at} ? v{at} : real{at};"
        yield "}"
        yield from (f"kept{at}[b] = v{at};" for at in maxima)
        yield "}"

    def _statements(self, extent: Extent, phase: int) -> Iterator[str]:
        """Every load comes before every store, so an output may be its input's own memory."""
        for at, each in enumerate(self._code):
            if each.extent == extent and self._phases[at] <= phase:
                declaration = f"const {_TYPES[each.register]} v{at} ="
                if extent == Extent.BLOCK and (self._phases[at] < phase or at in self._maxima):
                    yield f"{declaration} kept{at}[b];"
                elif self._phases[at] == phase:
                    yield f"{declaration} {self._value(at)};"
                    if extent == Extent.BLOCK or at in self._carried:
                        yield f"kept{at}[{'j' if at in self._carried else 'b'}] = v{at};"
        program = self._program
        first_output = len(program.operands) - len(program.outputs)
        for position, (output, at) in enumerate(
            zip(program.outputs, program.results), first_output
        ):
            if output.extent == extent and self._phases[at] == phase:
                yield f"a{position}[{_PLACES[extent]}] = v{at};"

    def _value(self, at: int) -> str:
        each = self._code[at]
        if each.operation == "load":
            return f"a{each.literal}[{_PLACES[each.extent]}]"
        return expression(each, [f"v{argument}" for argument in each.arguments], _SPELLINGS)
