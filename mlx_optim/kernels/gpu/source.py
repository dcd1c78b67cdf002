"""A program as a GPU kernel: one thread for each element, and one simdgroup for each block."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import mlx.core as mx

from mlx_optim.kernels.program import REGISTERS, Extent, Operand, Program, Unsupported
from mlx_optim.kernels.render import Spellings, expression
from mlx_optim.precision.blocks import BLOCK
from mlx_optim.precision.residual import HALF

THREADGROUP = 256

_HALF = BLOCK // 2
_BYTE = f"block * {_HALF} + lane % {_HALF}"
_SCALAR = {"constant": "{0}", "flag": "bool({0})", "convert": "{type}({0})", "index": "uint(index)"}


@dataclass(frozen=True, eq=False)
class Dialect:
    name: str
    constructor: str
    """The function in `mx.fast`."""
    most_buffers: int
    spellings: Spellings
    header: str = ""

    def spell(self, operation: str, *arguments: str, type: str = "") -> str:
        return self.spellings[operation].format(*arguments, type=type)

    def element(self, text: str, dtype: mx.Dtype) -> str:
        """An element of an array, as its register holds it."""
        if dtype not in HALF:
            return f"{REGISTERS[dtype]}({text})"
        return self.spell("half_bits", text) + " << 16" * (dtype == mx.bfloat16)

    def kernel(
        self, inputs: Sequence[str], outputs: Sequence[str], lines: Sequence[str]
    ) -> Callable[..., Any]:
        """Its source may use `size`, an input that comes first, and `index`."""
        if 1 + len(inputs) + len(outputs) > self.most_buffers:
            raise Unsupported(f"it needs more than {self.name}'s {self.most_buffers} buffers")
        start = [
            self.spell("prologue"),
            f"const ulong size = {self.spell('scalar', 'elements')};",
            f"const ulong index = {self.spell('thread')};",
        ]
        source = "\n".join([*start, *lines])
        name = "mlx_optim_" + hashlib.sha256(source.encode()).hexdigest()[:16]
        arguments = (name, ["elements", *inputs], list(outputs), source)
        # It is made in its first call, which is its trial, so that a failure is caught there.
        made = cache(lambda: getattr(mx.fast, self.constructor)(*arguments, header=self.header))
        return lambda **call: made()(**call)


def kernel_for(program: Program, dialect: Dialect) -> Callable[..., Any]:
    """It takes the size, the numbers as one array of words if there are any, and the inputs."""
    names = [f"a{position}" for position in range(len(program.numbers), len(program.operands))]
    inputs = ["numbers"] * bool(program.numbers) + names[: len(program.inputs)]
    return dialect.kernel(inputs, names[len(program.inputs) :], list(_lines(program, dialect)))


def _lines(program: Program, dialect: Dialect) -> Iterator[str]:
    # Lanes past the end stay for their block's maximum. They load the last element, and count as 0.
    yield f"const ulong block = index / {BLOCK};"
    yield f"const uint lane = uint(index) % {BLOCK};"
    yield f"if (block * {BLOCK} >= size) return;"
    yield "const bool inside = index < size;"
    yield "const ulong at = inside ? index : size - 1;"
    spellings = {**_SCALAR, **dialect.spellings}
    for at, each in enumerate(program.instructions):
        arguments = [f"v{argument}" for argument in each.arguments]
        if each.operation == "load":
            value = _load(int(each.literal), program.operands[int(each.literal)], dialect)
        elif each.operation == "block_max":
            value = dialect.spell("block_max", f"inside ? {arguments[0]} : 0")
        else:
            value = expression(each, arguments, spellings)
        yield f"const {each.register} v{at} = {value};"
    for position, output, result in program.stores():
        value = f"v{result}"
        if output.dtype in HALF:
            value = dialect.spell(
                "as_bfloat16" if output.dtype == mx.bfloat16 else "as_float16", value
            )
        if output.extent == Extent.BLOCK:
            yield f"if (lane == 0) a{position}[block] = {value};"
        elif output.is_packed:
            yield f"const uint low{position} = inside ? uint({value}) & 15u : 0u;"
            yield f"const uint high{position} = {dialect.spell('other_half', f'low{position}')};"
            yield f"if (lane < {_HALF}) a{position}[{_BYTE}] = low{position} | high{position} << 4;"
        else:
            yield f"if (inside) a{position}[at] = {value};"


def _load(position: int, operand: Operand, dialect: Dialect) -> str:
    if isinstance(operand.name, int):
        word, register = f"numbers[{position}]", REGISTERS[operand.dtype]
        if register == "float":
            return dialect.spell("bits_as", word, type=register)
        return f"{register}({word})" + " << 16" * (operand.dtype == mx.bfloat16)
    if operand.extent == Extent.TENSOR:
        return dialect.element(dialect.spell("scalar", f"a{position}"), operand.dtype)
    if operand.is_packed:
        to_the_top = f"uint(a{position}[{_BYTE}]) << (lane < {_HALF} ? 28 : 24)"
        return f"{REGISTERS[operand.dtype]}({to_the_top}) >> 28"
    place = "block" if operand.extent == Extent.BLOCK else "at"
    return dialect.element(f"a{position}[{place}]", operand.dtype)
