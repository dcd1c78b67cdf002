"""A program as a GPU kernel. Four threads share a block of 32 elements, and each takes eight.

A thread has four neighbours from each half of the block. Those are two vector loads, and they are
also the elements whose four-bit values share four bytes. What a whole block or tensor has in
common is worked out once for all eight.
"""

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

THREADGROUP, SIMDGROUP = 256, 32
PER_THREAD, VECTOR = 8, 4
FEW = 8
"""MLX puts an input with fewer elements in another address space, which makes another kernel."""

_HALF, _SHARING = BLOCK // 2, BLOCK // PER_THREAD
_SCALAR = {"constant": "{0}", "flag": "bool({0})", "convert": "{type}({0})", "index": "uint(index)"}
_EACH = (
    f"\n#pragma unroll\nfor (uint k = 0; k < {PER_THREAD}; k++) {{ "
    f"const auto index = first + (k / {VECTOR} * {_HALF} + k % {VECTOR});"
)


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

    def type_of(self, dtype: mx.Dtype) -> str:
        """The type that MLX gives an array's elements."""
        name = str(dtype).rpartition(".")[2]
        return {"float32": "float", "bool": "bool"}.get(name) or self.spellings.get(
            name, f"{name}_t"
        )

    def element(self, text: str, dtype: mx.Dtype) -> str:
        """An element of an array, as its register holds it."""
        if dtype not in HALF:
            return f"{REGISTERS[dtype]}({text})"
        return self.spell("half_bits", text) + " << 16" * (dtype == mx.bfloat16)

    def kernel(
        self, inputs: Sequence[str], outputs: Sequence[str], lines: Sequence[str]
    ) -> Callable[..., Any]:
        """Build the kernel. Its source may use its `column` in the grid, and its row, `tensor`."""
        if len(inputs) + len(outputs) > self.most_buffers:
            raise Unsupported(f"it needs more than {self.name}'s {self.most_buffers} buffers")
        place = f"const uint column = {self.spell('column')}, tensor = {self.spell('row')};"
        source = "\n".join([self.spell("prologue"), place, *lines])
        name = "mlx_optim_" + hashlib.sha256(source.encode()).hexdigest()[:16]
        arguments = (name, list(inputs), list(outputs), source)
        # Create the kernel on its first call. That call is the trial, which catches any failure.
        made = cache(lambda: getattr(mx.fast, self.constructor)(*arguments, header=self.header))
        return lambda **call: made()(**call)


def filler(like: mx.array) -> mx.array:
    """A dummy for a buffer that the kernel never reads. MLX declares it with the type of `like`."""
    return _filler(like.dtype, like.ndim and min(like.size, FEW))


@cache
def _filler(dtype: mx.Dtype, size: int) -> mx.array:
    return mx.array([0] * size if size else 0, dtype)


def of_this_tensor(choices: Sequence[str]) -> str:
    """An expression for the choice that belongs to this row of the grid."""
    return "".join(f"tensor == {n} ? {x} : " for n, x in enumerate(choices[:-1])) + choices[-1]


def packs_numbers(program: Program, tensors: int, dialect: Dialect) -> bool:
    """Whether to pack the scalars into one buffer.

    Packing costs a launch per scalar, so a kernel for one tensor avoids it if it has enough
    buffers.
    """
    is_crowded = tensors > 1 or 1 + len(program.operands) > dialect.most_buffers
    return is_crowded and bool(program.numbers)


def kernel_for(program: Program, tensors: int, index: str, dialect: Dialect) -> Callable[..., Any]:
    """Build the kernel for this many tensors of one size, with `index` as the type of an index.

    Its arguments are the element count, the scalars (packed or not) and each tensor's inputs. Each
    output holds all the tensors' results, one after the other.
    """
    first_output = len(program.numbers) + len(program.inputs)
    own = dict(enumerate(program.inputs, len(program.numbers)))
    lines = [f"const {index} size = {index}({dialect.spell('scalar', 'elements')});"]
    is_packed = packs_numbers(program, tensors, dialect)
    lines += [_number(at, x.dtype, is_packed, dialect) for at, x in enumerate(program.numbers)]
    for at, operand in own.items():
        form = dialect.spellings["scalar"] if operand.extent == Extent.TENSOR else "{0}"
        choices = [form.format(f"in{at}_{tensor}") for tensor in range(tensors)]
        lines.append(f"const auto a{at} = {of_this_tensor(choices)};")
    lines += [
        # A simdgroup returns early only as a whole, since its threads exchange values.
        f"if ({index}(column / {SIMDGROUP}) * {SIMDGROUP * PER_THREAD} >= size) return;",
        f"const {index} blocks = (size + {BLOCK - 1}) / {BLOCK}, block = column / {_SHARING};",
        f"const {index} first = block * {BLOCK} + column % {_SHARING} * {VECTOR};",
        f"const {index} safe_block = block < blocks ? block : blocks - 1;",
        f"const {index} byte = safe_block * {_HALF} + column % {_SHARING} * {VECTOR};",
        f"const bool is_whole = block < size / {BLOCK};",
    ]
    for at, output, _ in program.stores():
        length = "size" if output.extent == Extent.ELEMENT else "blocks"
        length = f"blocks * {_HALF}" if output.is_packed else length
        lines.append(f"const auto a{at} = out{at}" + f" + tensor * {length}" * (tensors > 1) + ";")
    inputs = [f"in{at}_{tensor}" for tensor in range(tensors) for at in own]
    numbers = ["numbers"] if is_packed else [f"in{at}" for at in range(len(program.numbers))]
    return dialect.kernel(
        ["elements", *numbers, *inputs],
        [f"out{at}" for at in range(first_output, len(program.operands))],
        [*lines, *_loads(program, dialect), *_body(program, dialect), *_stores(program, dialect)],
    )


def _number(at: int, dtype: mx.Dtype, is_packed: bool, dialect: Dialect) -> str:
    register = REGISTERS[dtype]
    if not is_packed:
        value = dialect.element(dialect.spell("scalar", f"in{at}"), dtype)
    elif register == "float":
        value = dialect.spell("bits_as", f"numbers[{at}]", type=register)
    else:
        value = f"{register}(numbers[{at}])" + " << 16" * (dtype == mx.bfloat16)
    return f"const {register} a{at} = {value};"


def _loads(program: Program, dialect: Dialect) -> Iterator[str]:
    """Each input's eight elements as memory holds them. Past the end, they repeat the last."""
    whole, partial = [], []
    for at, operand in enumerate(program.inputs, len(program.numbers)):
        if operand.extent == Extent.ELEMENT:
            yield f"{dialect.type_of(operand.dtype)} x{at}[{PER_THREAD}];"
        if operand.is_packed:
            yield dialect.spell("load", f"x{at}", f"(a{at} + byte)")
        elif operand.extent == Extent.ELEMENT:
            whole += [dialect.spell("load", *pair) for pair in _halves(f"x{at}", f"a{at}")]
            partial.append(f"x{at}[k] = a{at}[index < size ? index : size - 1];")
    yield from ["if (is_whole) {", *whole, "} else {", _EACH, *partial, "}}"]


def _halves(values: str, array: str) -> list[tuple[str, str]]:
    return [(f"({values} + {n * VECTOR})", f"({array} + first + {n * _HALF})") for n in (0, 1)]


def _name(program: Program, at: int) -> str:
    return f"v{at}[k]" if program.instructions[at].extent == Extent.ELEMENT else f"v{at}"


def _body(program: Program, dialect: Dialect) -> Iterator[str]:
    """The kernel's arithmetic. The loop over a thread's elements is split at each block maximum."""
    spellings = {**_SCALAR, **dialect.spellings}
    rounds: list[int] = []
    once: dict[int, list[str]] = {}
    looped: dict[int, list[str]] = {}
    for at, each in enumerate(program.instructions):
        arguments = [_name(program, argument) for argument in each.arguments]
        rounds.append(max((rounds[argument] for argument in each.arguments), default=0))
        if each.operation == "block_max":
            rounds[at] += 1
            once.setdefault(rounds[at], []).extend(_block_max(f"v{at}", arguments[0], dialect))
            continue
        if each.operation == "load":
            value = _load(int(each.literal), program.operands[int(each.literal)], dialect)
        else:
            value = expression(each, arguments, spellings)
        if each.extent == Extent.ELEMENT:
            yield f"{each.register} v{at}[{PER_THREAD}];"
            looped.setdefault(rounds[at], []).append(f"v{at}[k] = {value};")
        else:
            once.setdefault(rounds[at], []).append(f"const {each.register} v{at} = {value};")
    for number in range(max(rounds) + 1):
        yield from [*once.get(number, ()), _EACH, *looped.get(number, ()), "}"]


def _block_max(name: str, value: str, dialect: Dialect) -> Iterator[str]:
    yield f"int {name} = 0;"
    yield f"if (is_whole) {{ {_EACH} {name} = {value} > {name} ? {value} : {name}; }} }}"
    yield f"else {{ {_EACH} if (index < size && {value} > {name}) {name} = {value}; }} }}"
    for distance in ("1", "2"):
        other = dialect.spell("exchange", name, distance)
        yield f"{{ const int other = {other}; {name} = other > {name} ? other : {name}; }}"


def _load(position: int, operand: Operand, dialect: Dialect) -> str:
    register = REGISTERS[operand.dtype]
    if isinstance(operand.name, int):
        return f"a{position}"
    if operand.is_packed:
        return f"{register}(uint(x{position}[k % {VECTOR}]) << (k < {VECTOR} ? 28 : 24)) >> 28"
    place = (f"a{position}", f"a{position}[safe_block]", f"x{position}[k]")[operand.extent]
    return dialect.element(place, operand.dtype)


def _stores(program: Program, dialect: Dialect) -> Iterator[str]:
    yield "if (block >= blocks) return;"
    whole, partial = [], []
    for at, output, result in program.stores():
        value = _name(program, result)
        if output.dtype in HALF:
            value = dialect.spell(
                "as_float16" if output.dtype == mx.float16 else "as_bfloat16", value
            )
        if output.extent == Extent.BLOCK:
            yield f"if (column % {_SHARING} == 0) a{at}[block] = {value};"
            continue
        yield f"{dialect.type_of(output.dtype)} y{at}[{PER_THREAD}];"
        yield f"{_EACH} y{at}[k] = {value}; }}"
        if output.is_packed:
            yield f"if (!is_whole) {{ {_EACH} if (index >= size) y{at}[k] = 0; }} }}"
            for k in range(VECTOR):
                yield f"y{at}[{k}] = (uint(y{at}[{k}]) & 15u) | uint(y{at}[{k + VECTOR}]) << 4;"
            yield dialect.spell("store", f"y{at}", f"(a{at} + byte)")
        else:
            whole += [dialect.spell("store", *pair) for pair in _halves(f"y{at}", f"a{at}")]
            partial.append(f"a{at}[index] = y{at}[k];")
    yield from [
        "if (is_whole) {",
        *whole,
        "} else {",
        _EACH,
        "if (index < size) {",
        *partial,
        "}}}",
    ]
