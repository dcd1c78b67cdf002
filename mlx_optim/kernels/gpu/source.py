"""A pass as the source of a GPU kernel, for several tensors in one launch.

Its arguments are the element count, the `words` if there are any, the step's numbers (packed or
not), the temporary arrays, and each tensor's own inputs. An output, like a temporary array, holds
all the tensors' results one after the other.
"""

import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import mlx.core as mx

from mlx_optim.kernels.gpu.dialect import SIMDGROUP, VECTOR, Dialect, of_this_tensor
from mlx_optim.kernels.passes import Pass, is_temporary
from mlx_optim.kernels.program import REGISTERS, Axes, Extent, Instruction, Operand, Program
from mlx_optim.kernels.render import Spellings, expression, variable
from mlx_optim.precision.blocks import BLOCK
from mlx_optim.precision.residual import HALF

Kernel = Callable[..., Any]

PER_THREAD = 8

_HALF, _SHARING = BLOCK // 2, BLOCK // PER_THREAD
_EACH = (
    f"\n#pragma unroll\nfor (uint k = 0; k < {PER_THREAD}; k++) {{ "
    f"const auto index = first + (k / {VECTOR} * {_HALF} + k % {VECTOR});"
)
# A thread's float32 sum is accurate only while it is short. Longer ones save memory.
_FEWEST_STEPS, _MOST_STEPS, _BUSY_THREADS = 32, 256, 1 << 16
_FOLDS = {  # Metal's own `max` and `min` would drop a NaN
    "sum": ("0.0", "{0} + {1}"),
    "max": ("-inf", "{0} > {1} || {0} != {0} ? {0} : {1}"),
    "min": ("inf", "{0} < {1} || {0} != {0} ? {0} : {1}"),
}
_SCALAR = {"constant": "{0}", "flag": "bool({0})", "convert": "{type}({0})", "index": "uint(index)"}


def kernel_for(part: Pass, tensors: int, index: str, dialect: Dialect) -> Kernel:
    """Build the kernel for this many tensors of one size, with `index` as the type of an index."""
    if part.program.outputs[0].reduction:
        return _reducing_kernel(part, tensors, dialect)
    return _writing_kernel(part, tensors, index, dialect)


def _writing_kernel(part: Pass, tensors: int, index: str, dialect: Dialect) -> Kernel:
    """A pass that writes. Four threads share a block of 32, and each takes eight.

    A thread has four neighbours from each half of the block. Those are two vector loads, and they
    are also the elements whose four-bit values share four bytes. What a whole block or tensor has
    in common is worked out once for all eight.
    """
    program = part.program
    lines = [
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
        offset = f" + tensor * {length}" if tensors > 1 else ""
        lines.append(f"const auto a{at} = out{at}{offset};")
    body = [*lines, *_loads(program, dialect), *_body(program, dialect), *_stores(program, dialect)]
    outputs = [f"out{at}" for at, _, _ in program.stores()]
    return _kernel_around(body, program, words_of(part), outputs, tensors, index, dialect)


def _loads(program: Program, dialect: Dialect) -> Iterator[str]:
    """Each input's eight elements as memory holds them. Past the end, they repeat the last."""
    whole, partial = [], []
    for at, operand in enumerate(program.inputs, len(program.numbers)):
        if operand.extent != Extent.ELEMENT or operand.axes:
            continue
        yield f"{dialect.type_of(operand.dtype)} x{at}[{PER_THREAD}];"
        if operand.is_packed:
            yield dialect.spell("load", f"x{at}", f"(a{at} + byte)")
        else:
            whole += [dialect.spell("load", *pair) for pair in _halves(f"x{at}", f"a{at}")]
            partial.append(f"x{at}[k] = a{at}[index < size ? index : size - 1];")
    yield from ["if (is_whole) {", *whole, "} else {", _EACH, *partial, "}}"]


def _halves(values: str, array: str) -> list[tuple[str, str]]:
    return [(f"({values} + {n * VECTOR})", f"({array} + first + {n * _HALF})") for n in (0, 1)]


def _body(program: Program, dialect: Dialect) -> Iterator[str]:
    """The kernel's arithmetic. The loop over a thread's elements is split at each block maximum."""
    spellings = _spellings_of(dialect)
    rounds: list[int] = []
    once: dict[int, list[str]] = {}
    looped: dict[int, list[str]] = {}
    for at, each in enumerate(program.instructions):
        arguments = [variable(program, argument) for argument in each.arguments]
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
    if operand.axes:
        return _broadcast_element(position, operand, "(index < size ? index : size - 1)")
    if operand.is_packed:
        return f"{register}(uint(x{position}[k % {VECTOR}]) << (k < {VECTOR} ? 28 : 24)) >> 28"
    place = (f"a{position}", f"a{position}[safe_block]", f"x{position}[k]")[operand.extent]
    return dialect.element(place, operand.dtype)


def _stores(program: Program, dialect: Dialect) -> Iterator[str]:
    yield "if (block >= blocks) return;"
    whole, partial = [], []
    for at, output, result in program.stores():
        value = variable(program, result)
        if output.dtype in HALF:
            as_half = "as_float16" if output.dtype == mx.float16 else "as_bfloat16"
            value = dialect.spell(as_half, value)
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
    yield from ["if (is_whole) {", *whole, "} else {", _EACH]
    yield from ["if (index < size) {", *partial, "}}}"]


def partial_axes(part: Pass) -> Axes:
    """The layout of one output's partial results, which have a thread each."""
    axes = part.program.outputs[0].axes
    assert axes
    steps = min(max(axes.size // _BUSY_THREADS, _FEWEST_STEPS), _MOST_STEPS)
    return axes._replace(length=-(-axes.length // steps))


def reducing_words(part: Pass) -> dict[str, int]:
    partials = partial_axes(part)
    span, stride = part.size // partials.outer, partials.size // partials.outer
    return words_of(part) | {"span": span, "stride": stride, "partials": partials.size}


def _reducing_kernel(part: Pass, tensors: int, dialect: Dialect) -> Kernel:
    """A pass that reduces. It needs no atomics, and its order is fixed by the shape.

    Several threads share each result: they take its elements in turn, so that neighbouring threads
    read neighbouring memory. Each writes a partial result, and MLX reduces those. The one output
    has the partial results of each reduction in turn.
    """
    program, spellings = part.program, _spellings_of(dialect)
    once, looped = ["if (column >= partials) return;"], list[str]()
    for at, each in enumerate(program.instructions):
        if each.operation == "load":
            value = _load_at_index(int(each.literal), program.operands[int(each.literal)], dialect)
        else:
            value = expression(each, [f"v{argument}" for argument in each.arguments], spellings)
        lines = once if each.extent == Extent.TENSOR else looped
        lines.append(f"const {each.register} v{at} = {value};")
    start, fold = _FOLDS[program.outputs[0].reduction]
    first = expression(Instruction("constant", "float", Extent.TENSOR, (), start), [], spellings)
    stores, rows = [], dialect.spell("rows")
    for n, result in enumerate(program.results):
        once.append(f"float total{n} = {first};")
        looped.append(f"total{n} = {fold.format(f'total{n}', f'v{result}')};")
        stores.append(f"out[({n} * {rows} + tensor) * partials + column] = total{n};")
    loop = [
        "const uint start = column / stride * span;",
        "for (uint index = start + column % stride; index < start + span; index += stride) {",
    ]
    body = [*once, *loop, *looped, "}", *stores]
    return _kernel_around(body, program, reducing_words(part), ["out"], tensors, "uint", dialect)


def _load_at_index(at: int, operand: Operand, dialect: Dialect) -> str:
    if isinstance(operand.name, int):
        return f"a{at}"
    if operand.axes:
        return _broadcast_element(at, operand, "index")
    if operand.is_packed:
        byte = f"uint(a{at}[index / {BLOCK} * {BLOCK // 2} + index % {BLOCK // 2}])"
        shift = f"(index % {BLOCK} < {BLOCK // 2} ? 28 : 24)"
        return f"{REGISTERS[operand.dtype]}({byte} << {shift}) >> 28"
    place = (f"a{at}", f"a{at}[index / {BLOCK}]", f"a{at}[index]")[operand.extent]
    return dialect.element(place, operand.dtype)


def _spellings_of(dialect: Dialect) -> Spellings:
    parameter = dialect.spell("bits_as", "parameter{0}", type="float")
    return {**_SCALAR, "parameter": parameter, **dialect.spellings}


def words_of(part: Pass) -> dict[str, int]:
    """The 32-bit values that depend on the shape, by their names in the source."""
    words = {
        f"parameter{at}": struct.unpack("I", struct.pack("f", value))[0]
        for at, value in enumerate(part.parameters)
    }
    for at, operand in enumerate(part.program.inputs, len(part.program.numbers)):
        if axes := operand.axes:
            words |= {f"size{at}": axes.reduced_size, f"inner{at}": axes.inner}
            divisors = {f"span{at}": axes.size // axes.outer, f"inner{at}": axes.inner}
            for name, divisor in divisors.items():
                # Apple's GPUs have no integer division. This is exact for an index below 2³¹.
                shift = 31 + (divisor - 1).bit_length()
                words |= {f"{name}_factor": -(-(1 << shift) // divisor), f"{name}_shift": shift}
    return words


def _broadcast_element(at: int, operand: Operand, index: str) -> str:
    """The element of a broadcast input that belongs to this element of the pass."""
    assert operand.axes
    outer, repeats = (
        f"uint(ulong({index}) * {name}{at}_factor >> {name}{at}_shift)"
        for name in ("span", "inner")
    )
    if operand.axes.inner == 1:
        return f"a{at}[{outer}]"
    return f"a{at}[{index} - ({repeats} - {outer}) * inner{at}]"


def packs_numbers(program: Program, tensors: int, dialect: Dialect) -> bool:
    """Packing costs a launch per number, so a kernel for one tensor avoids it if it can."""
    is_crowded = tensors > 1 or 2 + len(program.operands) > dialect.most_buffers
    return is_crowded and bool(program.numbers)


def _kernel_around(
    body: Iterable[str],
    program: Program,
    words: Mapping[str, int],
    outputs: list[str],
    tensors: int,
    index: str,
    dialect: Dialect,
) -> Kernel:
    """Build a kernel. Its body has `size`, the words, and the numbers and inputs from `a0` on."""
    lines = [f"const {index} size = {index}({dialect.spell('scalar', 'elements')});"]
    lines += [f"const uint {name} = words[{at}];" for at, name in enumerate(words)]
    is_packed = packs_numbers(program, tensors, dialect)
    lines += [_number(at, x.dtype, is_packed, dialect) for at, x in enumerate(program.numbers)]
    shared = ["elements", "words"] if words else ["elements"]
    shared += ["numbers"] if is_packed else [f"in{at}" for at in range(len(program.numbers))]
    own = []
    for at, operand in enumerate(program.inputs, len(program.numbers)):
        if is_temporary(operand):
            shared.append(f"in{at}")
            start = f"in{at} + tensor * size{at if operand.axes else ''}"
            value = f"in{at}[tensor]" if operand.extent == Extent.TENSOR else start
        else:
            own.append(at)
            form = dialect.spellings["scalar"] if operand.extent == Extent.TENSOR else "{0}"
            value = of_this_tensor([form.format(f"in{at}_{tensor}") for tensor in range(tensors)])
        lines.append(f"const auto a{at} = {value};")
    inputs = [f"in{at}_{tensor}" for tensor in range(tensors) for at in own]
    return dialect.kernel([*shared, *inputs], outputs, [*lines, *body])


def _number(at: int, dtype: mx.Dtype, is_packed: bool, dialect: Dialect) -> str:
    register = REGISTERS[dtype]
    if not is_packed:
        value = dialect.element(dialect.spell("scalar", f"in{at}"), dtype)
    elif register == "float":
        value = dialect.spell("bits_as", f"numbers[{at}]", type=register)
    else:
        value = f"{register}(numbers[{at}])" + (" << 16" if dtype == mx.bfloat16 else "")
    return f"const {register} a{at} = {value};"
