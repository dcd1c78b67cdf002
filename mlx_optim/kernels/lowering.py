"""MLX's primitives as instructions, with MLX's own rounding and handling of NaN."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_optim.kernels.program import REGISTERS, Assembler, Axes, Extent, Instruction, Unsupported
from mlx_optim.precision.residual import HALF
from mlx_optim.precision.slots import Shape
from mlx_optim.quirks.tracing import arguments_of


class Value(NamedTuple):
    position: int
    dtype: mx.Dtype


_ARITHMETIC = {"Add": "add", "Subtract": "subtract", "Multiply": "multiply", "Negative": "negate"}
_ON_FLOATS = {
    "Divide": "divide", "Abs": "fabs", "Round": "rint", "Floor": "floor", "Ceil": "ceil",
    "Exp": "exp", "Expm1": "expm1", "Log1p": "log1p", "Power": "pow", "Erf": "erf",
    "Sin": "sin", "Cos": "cos", "Tan": "tan", "Sinh": "sinh", "Cosh": "cosh", "Tanh": "tanh",
    "ArcSin": "asin", "ArcCos": "acos", "ArcTan": "atan", "ArcTan2": "atan2",
    "ArcSinh": "asinh", "ArcCosh": "acosh", "ArcTanh": "atanh",
}  # fmt: skip
_TESTS = {
    "Less": "less", "LessEqual": "less_equal", "Greater": "greater",
    "GreaterEqual": "greater_equal", "Equal": "equal", "NotEqual": "unequal",
    "LogicalAnd": "and", "LogicalOr": "or", "LogicalNot": "not",
}  # fmt: skip
_BITWISE = {
    "and": mx.bitwise_and, "or": mx.bitwise_or, "xor": mx.bitwise_xor,
    "shift_left": mx.left_shift, "shift_right": mx.right_shift,
}  # fmt: skip
_LOGARITHMS = {"log": mx.log, "log2": mx.log2, "log10": mx.log10}
_ROOTS = {"sqrt": mx.sqrt, "rsqrt": mx.rsqrt}
_FOLDS = {mx.sum: "sum", mx.max: "max", mx.any: "max", mx.min: "min", mx.all: "min"}
_REDUCTIONS = [(name, partial(function, keepdims=True)) for function, name in _FOLDS.items()]


def _which(operations: Mapping[str, Any], state: list[Any], *dtypes: mx.Dtype) -> str:
    for name, operation in operations.items():
        if arguments_of(operation, *dtypes) == state:
            return name
    raise Unsupported(f"it uses an unknown variant of {', '.join(operations)}")


def _steps(shape: Shape, reduced: Shape) -> list[Axes]:
    """The reductions from one shape to the other: one for adjacent axes, the longest first."""
    reduced = (1,) * (len(shape) - len(reduced)) + reduced
    axes = [(length, length != rest) for length, rest in zip(shape, reduced) if length > 1]
    lengths, removed = list[int](), list[int]()
    for is_removed, adjacent in groupby(axes, key=lambda axis: axis[1]):
        if is_removed:
            removed.append(len(lengths))
        lengths.append(math.prod(length for length, _ in adjacent))
    steps = []
    for at in sorted(removed, key=lengths.__getitem__, reverse=True):
        steps.append(Axes(math.prod(lengths[:at]), lengths[at], math.prod(lengths[at + 1 :])))
        lengths[at] = 1
    return steps


class Lowering(Assembler):
    def __init__(self) -> None:
        super().__init__()
        self._before_wrapping: dict[int, int] = {}

    def lower(self, name: str, state: list[Any], inputs: Sequence[Value], dtype: mx.Dtype) -> Value:
        if dtype not in REGISTERS:
            raise Unsupported(f"it computes in {dtype}")
        if name in ("AsType", "Full"):
            return self.cast(inputs[0], dtype)
        if name == "View":
            return self._view(inputs[0], dtype)
        if name == "Select":
            return Value(self._select(*(value.position for value in inputs)), dtype)
        widened = [self.cast(x, mx.float32) if x.dtype in HALF else x for x in inputs]
        result = self._compute(name, state, [value.position for value in widened])
        if dtype in HALF:
            return self.cast(Value(result, mx.float32), dtype)
        return self._wrapped(result, dtype)

    def reduce(self, state: list[Any], x: Value, old: Shape, new: Shape, dtype: mx.Dtype) -> Value:
        """Booleans are reduced as 0 and 1."""
        names = [name for name, f in _REDUCTIONS if arguments_of(f, mx.bool_)[0] == state[0]]
        if not names or x.dtype not in (mx.float32, mx.bool_):
            raise Unsupported(f"it takes a product, or reduces {x.dtype}")
        x = self.cast(x, dtype) if dtype == mx.bool_ else x  # `mx.any` and `mx.all` take numbers
        position = self.cast(x, mx.float32).position
        for axes in _steps(old, new):
            extent = Extent.TENSOR if axes.reduced_size == 1 else Extent.ELEMENT
            position = self.add(Instruction(names[0], "float", extent, (position,), axes=axes))
        return self.cast(Value(position, mx.float32), dtype)

    def broadcast(self, x: Value, old: Shape, new: Shape) -> Value:
        """Broadcast values pass through memory, as 32 bits each."""
        if x.dtype == mx.bool_:
            return self.cast(self.broadcast(self.cast(x, mx.int32), old, new), mx.bool_)
        position, register = x.position, self.register(x.position)
        for axes in reversed(_steps(new, old)):
            wider = Instruction("broadcast", register, Extent.ELEMENT, (position,), axes=axes)
            position = self.add(wider)
        return Value(position, x.dtype)

    def _compute(self, name: str, state: list[Any], arguments: list[int]) -> int:
        x, register = arguments[0], self.register(arguments[0])
        zero, one = self.constant(register, 0), self.constant(register, 1)
        if register == "bool" and not name.startswith(("Logical", "Bitwise")):
            return self._compute_on_booleans(name, state, arguments)
        if name in _TESTS and not any(state):  # `Equal` may be told to equate NaNs
            return self.emit(_TESTS[name], "bool", *arguments)
        if name == "BitwiseBinary":
            return self.emit(_which(_BITWISE, state, mx.int32, mx.int32), register, *arguments)
        if name in ("Maximum", "Minimum"):
            if register != "float":
                return self.emit(name.lower(), register, *arguments)
            wins = self.emit("greater" if name == "Maximum" else "less", "bool", *arguments)
            wins = self.emit("or", "bool", wins, self.emit("unequal", "bool", x, x))
            return self._select(wins, *arguments)
        if name in _ARITHMETIC:
            return self.emit(_ARITHMETIC[name], register, *arguments)
        if name == "Square":
            return self.emit("multiply", register, x, x)
        if name == "Abs" and register == "int":
            return self.emit("abs", register, x)
        if name == "Sign" and register != "uint":
            above = self._select(self.emit("greater", "bool", x, zero), one, zero)
            below = self.emit("less", "bool", x, zero)
            return self._select(below, self.constant(register, -1), above)
        if register == "float":
            return self._compute_on_floats(name, state, arguments)
        raise Unsupported(f"it uses {name} on integers")

    def _compute_on_booleans(self, name: str, state: list[Any], arguments: list[int]) -> int:
        numbers = [self.cast(Value(x, mx.bool_), mx.int32).position for x in arguments]
        result = self._compute(name, state, numbers)
        return result if name in _TESTS else self.cast(Value(result, mx.int32), mx.bool_).position

    def _compute_on_floats(self, name: str, state: list[Any], arguments: list[int]) -> int:
        x, one = arguments[0], self.constant("float", 1)
        if name == "Power" and arguments[1] == self.constant("float", 2):
            return self.emit("multiply", "float", x, x)
        if name in _ON_FLOATS:
            return self.emit(_ON_FLOATS[name], "float", *arguments)
        if name == "Log":
            return self.emit(_which(_LOGARITHMS, state, mx.float32), "float", x)
        if name == "Sqrt":
            root = self.emit("sqrt", "float", x)
            is_inverse = _which(_ROOTS, state, mx.float32) == "rsqrt"
            return self.emit("divide", "float", one, root) if is_inverse else root
        if name == "Sigmoid":
            odds = self.emit("exp", "float", self.emit("negate", "float", x))
            return self.emit("divide", "float", one, self.emit("add", "float", one, odds))
        raise Unsupported(f"it uses {name}")

    def _select(self, condition: int, first: int, second: int) -> int:
        test = self.instructions[condition]
        if test.operation == "constant":  # as in the hints for mx.compile
            return first if int(test.literal) else second
        return self.emit("select", self.register(first), condition, first, second)

    def _with(self, operation: str, x: int, constant: int) -> int:
        register = self.register(x)
        return self.emit(operation, register, x, self.constant(register, constant))

    def cast(self, value: Value, dtype: mx.Dtype) -> Value:
        x = value.position
        if value.dtype == dtype:
            return value
        if value.dtype in HALF:
            return self.cast(Value(self._from_half(x, value.dtype), mx.float32), dtype)
        if dtype in HALF:
            return Value(self._to_half(self.cast(value, mx.float32).position, dtype), dtype)
        source, target = self.register(x), REGISTERS[dtype]
        if target == "bool":
            return Value(self.emit("unequal", "bool", x, self.constant(source, 0)), dtype)
        if source == "bool":
            return Value(self._select(x, self.constant(target, 1), self.constant(target, 0)), dtype)
        if source != target:
            x = self.emit("convert" if "float" in (source, target) else "bits_as", target, x)
        return self._wrapped(x, dtype)

    def _wrapped(self, x: int, dtype: mx.Dtype) -> Value:
        """A narrow integer overflows as it would in memory."""
        spare, wide = 32 - 8 * dtype.size, x
        if spare and REGISTERS[dtype] == "uint" and self._width(x) > 32 - spare:
            x = self._with("and", x, 2 ** (32 - spare) - 1)
        elif spare and REGISTERS[dtype] == "int":
            x = self._with("shift_right", self._with("shift_left", x, spare), spare)
        if x != wide:
            self._before_wrapping[x] = wide
        return Value(x, dtype)

    def _width(self, x: int) -> int:
        """At most how many bits an unsigned value has."""
        operation, _, _, arguments, literal, _ = self.instructions[x]
        if operation == "constant":
            return int(literal).bit_length()
        if operation == "select":
            return max(map(self._width, arguments[1:]))
        if operation == "shift_right" and self.instructions[arguments[1]].operation == "constant":
            return 32 - int(self.instructions[arguments[1]].literal)
        return 32

    def _view(self, value: Value, dtype: mx.Dtype) -> Value:
        if value.dtype.size != dtype.size or mx.bool_ in (value.dtype, dtype):
            raise Unsupported(f"it views {value.dtype} as {dtype}")
        x, target = value.position, REGISTERS[dtype]
        if value.dtype == mx.bfloat16:
            x = self.stored_bits(value)
        if target != self.register(x):
            x = self._wrapped(self.emit("bits_as", target, x), dtype).position
        return Value(self._with("shift_left", x, 16) if dtype == mx.bfloat16 else x, dtype)

    def stored_bits(self, value: Value) -> int:
        """The value as memory holds it."""
        operation, _, _, arguments, _, _ = self.instructions[value.position]
        if value.dtype in (mx.int8, mx.uint8):  # only quantized values, which are in range
            if operation != "select":
                return self._before_wrapping.get(value.position, value.position)
            choices = (self.stored_bits(Value(x, value.dtype)) for x in arguments[1:])
            return self._select(arguments[0], *choices)
        if value.dtype != mx.bfloat16:
            return value.position
        if operation == "shift_left":  # it is a view of these bits
            return arguments[0]
        return self._with("shift_right", value.position, 16)

    def _from_half(self, bits: int, dtype: mx.Dtype) -> int:
        if dtype == mx.float16:
            return self.emit("from_float16", "float", bits)
        return self.emit("bits_as", "float", bits)

    def _to_half(self, x: int, dtype: mx.Dtype) -> int:
        """Round to half precision: to nearest, with ties to even."""
        if dtype == mx.float16:
            return self.emit("to_float16", "uint", x)
        bits = self.emit("bits_as", "uint", x)
        is_odd = self._with("and", self._with("shift_right", bits, 16), 1)
        rounded = self.emit("add", "uint", self._with("add", bits, 0x7FFF), is_odd)
        is_nan = self.emit("unequal", "bool", x, x)
        nearest = self._with("and", rounded, 0xFFFF0000)
        return self._select(is_nan, self.constant("uint", 0x7FC00000), nearest)
