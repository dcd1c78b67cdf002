"""A program's instructions as C++ expressions. Each device adds its own table of templates."""

import math
import struct
from collections.abc import Mapping, Sequence

from mlx_optim.kernels.program import Extent, Instruction, Program, Unsupported

Spellings = Mapping[str, str]
"""For each operation a template: `{0}` is its first argument, and `{type}` its result's type."""

FUNCTIONS = (
    "fabs", "rint", "floor", "ceil", "sqrt", "exp", "expm1", "log", "log2", "log10", "log1p", "pow",
    "sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan", "atan2", "asinh", "acosh",
    "atanh", "erf",
)  # fmt: skip

_OPERATORS = {
    "add": "+", "subtract": "-", "multiply": "*", "divide": "/",
    "and": "&", "or": "|", "xor": "^", "shift_left": "<<", "shift_right": ">>",
    "less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">=",
    "equal": "==", "unequal": "!=",
}  # fmt: skip

_COMMON = {name: f"{{0}} {symbol} {{1}}" for name, symbol in _OPERATORS.items()} | {
    "negate": "-{0}",
    "abs": "{0} < 0 ? -{0} : {0}",
    "not": "!{0}",
    "select": "{0} ? {1} : {2}",
    "maximum": "{0} > {1} ? {0} : {1}",
    "minimum": "{0} < {1} ? {0} : {1}",
}


def calls(template: str, names: Sequence[str] = FUNCTIONS) -> dict[str, str]:
    """Spellings for the C library's functions, whose names go into the template."""
    arguments = {"pow": "{0}, {1}", "atan2": "{0}, {1}"}
    return {name: f"{template.format(name)}({arguments.get(name, '{0}')})" for name in names}


def variable(program: Program, at: int) -> str:
    return f"v{at}[k]" if program.instructions[at].extent == Extent.ELEMENT else f"v{at}"


def expression(instruction: Instruction, arguments: Sequence[str], spellings: Spellings) -> str:
    """Render an instruction. Loads and block maxima are left to the device's own generator."""
    operation, register = instruction.operation, instruction.register
    if operation == "constant":
        return _constant(instruction, spellings)
    if operation == "parameter":
        return spellings[operation].format(instruction.literal)
    template = spellings.get(operation, _COMMON.get(operation))
    if template is None:
        raise Unsupported(f"this device has no {operation}")
    return template.format(*arguments, type=register)


def _constant(instruction: Instruction, spellings: Spellings) -> str:
    digits, register = instruction.literal, instruction.register
    if register == "bool":
        return spellings["flag"].format(digits)
    if register != "float":
        return spellings["constant"].format(f"{register}({int(digits) % 2**32}u)")
    if math.isfinite(float(digits)):
        return spellings["constant"].format(f"{digits}f")
    (bits,) = struct.unpack("I", struct.pack("f", float(digits)))
    return spellings["bits_as"].format(spellings["constant"].format(f"{bits}u"), type="float")
