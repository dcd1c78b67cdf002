"""A program as a C++ loop over blocks, each of which is a few vectors. The runtime pads the last.

Each instruction runs on all of a block's vectors before the next, which hides the latency of roots
and divisions. A value that a whole block shares is one vector.
"""

from collections.abc import Iterator
from pathlib import Path

import mlx.core as mx

from mlx_optim.kernels.program import REGISTERS, Extent, Operand, Program
from mlx_optim.kernels.render import FUNCTIONS, expression, variable

_SPELLINGS = {name: f"EACH_LANE(__builtin_{name}f({{0}}[n]))" for name in FUNCTIONS} | {
    "pow": "EACH_LANE(__builtin_powf({0}[n], {1}[n]))",
    "atan2": "EACH_LANE(__builtin_atan2f({0}[n], {1}[n]))",
    "sqrt": "square_root({0})",
    "rint": "nearest_integer({0})",
    "fabs": "floats(uints({0}) & 0x7fffffff)",
    "not": "~{0}",
    "constant": "repeated({0})",
    "flag": "repeated(-int({0}))",
    "bits_as": "{type}s({0})",
    "convert": "__builtin_convertvector({0}, {type}s)",
    "from_float16": "from_float16({0})",
    "to_float16": "to_float16({0})",
    "index": "index + uint(k * WIDTH)",
    "parameter": "repeated(parameters[{0}])",
}
_STORED = {
    mx.float32: "float", mx.bfloat16: "ushort", mx.float16: "ushort", mx.bool_: "uchar",
    mx.int32: "int", mx.int16: "short", mx.int8: "schar",
    mx.uint32: "uint", mx.uint16: "ushort", mx.uint8: "uchar",
}  # fmt: skip
_REMAINING = "size - first - at"


def source_of(program: Program) -> str:
    headers = ["lanes.h", "axes.h"] if any(x.axes for x in program.operands) else ["lanes.h"]
    texts = [(Path(__file__).parent / header).read_text() for header in headers]
    return "\n".join([*texts, *_lines(program), ""])


def _lines(program: Program) -> Iterator[str]:
    code, operands = list(enumerate(program.instructions)), list(enumerate(program.operands))
    yield 'extern "C" void kernel(char* const* arrays, const Axes* axes, const float* parameters,'
    yield "long first, long size, long blocks) {"
    yield from (_declaration(position, operand) for position, operand in operands)
    yield from (_statement(program, at) for at, each in code if each.extent == Extent.TENSOR)
    yield "uints index = positions(first);"
    yield "for (long at = 0; at < blocks * BLOCK; at += BLOCK, index += BLOCK) {"
    for position, operand in enumerate(program.inputs, len(program.numbers)):
        if operand.extent == Extent.ELEMENT and not (operand.is_packed or operand.axes):
            yield f"prefetch(a{position} + at);"
    yield from (_statement(program, at) for at, each in code if each.extent != Extent.TENSOR)
    # Every load comes before every store, so an output may be its input's own memory.
    for position, output, result in program.stores():
        if output.extent == Extent.BLOCK:
            yield f"a{position}[at / BLOCK] = v{result}[0];"
            continue
        yield f"{program.instructions[result].register}s out{position}[PARTS];"
        yield f"EACH_PART out{position}[k] = {variable(program, result)};"
        if output.reduction:
            yield f"a{position}.add(out{position}, {_REMAINING});"
        elif output.is_packed:
            yield f"store_nibbles(a{position} + at / 2, out{position}, {_REMAINING});"
        else:
            yield f"store(a{position} + at, out{position});"
    yield "}"
    yield from (f"a{position}.finish();" for position, operand in operands if operand.reduction)
    yield "}"


def _declaration(position: int, operand: Operand) -> str:
    pointer = f"auto* const a{position} = ({_STORED[operand.dtype]}*)arrays[{position}];"
    if operand.axes is None:
        return pointer
    by_row, cursor = str(operand.axes.inner == 1).lower(), f"{{axes[{position}], first}}"
    if not operand.reduction:
        return f"{pointer} Cursor<{by_row}> cursor{position}{cursor};"
    kind = f"Reduction<{by_row}, {operand.reduction.title()}>"
    return f"{kind} a{position}{{{cursor}, (double*)arrays[{position}]}};"


def _statement(program: Program, at: int) -> str:
    each = program.instructions[at]
    if each.operation == "load" and program.operands[int(each.literal)].axes:
        fill = f"cursor{each.literal}.fill(v{at}, a{each.literal}, {_REMAINING})"
        return f"{each.register}s v{at}[PARTS]; {fill};"
    if each.operation == "load":
        value = _load(f"a{each.literal}", program.operands[int(each.literal)])
    elif each.operation == "block_max":
        value = f"block_max(v{each.arguments[0]}, {_REMAINING})"
    else:
        value = expression(each, [variable(program, x) for x in each.arguments], _SPELLINGS)
    if each.extent == Extent.ELEMENT:
        return f"{each.register}s v{at}[PARTS]; EACH_PART v{at}[k] = {value};"
    return f"const {each.register}s v{at} = {value};"


def _load(array: str, operand: Operand) -> str:
    register = "int" if operand.dtype == mx.bool_ else REGISTERS[operand.dtype]
    if operand.extent != Extent.ELEMENT:
        place = "at / BLOCK" if operand.extent == Extent.BLOCK else 0
        shift = " << 16" if operand.dtype == mx.bfloat16 else ""
        value = f"repeated({register}({array}[{place}]){shift})"
    elif operand.is_packed:
        value = f"load_nibbles<{register}s>({array} + at / 2, k)"
    elif operand.dtype == mx.bfloat16:
        value = f"load_bfloat16({array} + at + k * WIDTH)"
    else:
        value = f"load<{register}s>({array} + at + k * WIDTH)"
    return f"{value} != 0" if operand.dtype == mx.bool_ else value
