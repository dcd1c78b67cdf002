"""Turns a step's stages into a `Program`, or finds that they are not elementwise.

`mx.export_function` hands over the primitives. MLX calls it experimental, so whatever is not
understood here is `Unsupported`.
"""

import math
from collections.abc import Mapping
from typing import Any

import mlx.core as mx

from mlx_optim.kernels.lowering import Lowering, Value
from mlx_optim.kernels.program import (
    REGISTERS,
    Extent,
    Instruction,
    Operand,
    Program,
    Unsupported,
)
from mlx_optim.kernels.step import FACTOR, INDEX, SEED, Stage
from mlx_optim.options.values import Numbers
from mlx_optim.precision.blocks import BLOCK, block_count
from mlx_optim.precision.residual import HALF
from mlx_optim.precision.slots import Layout, Shape, is_packed, is_scale
from mlx_optim.quirks.tracing import arguments_of, records_of
from mlx_optim.tree.paths import flatten, replace_leaves

# These primitives leave each element at its index in row-major order.
_RESHAPES = ("Reshape", "Flatten", "Unflatten", "Squeeze", "ExpandDims")
# Blockwise stages are traced on two whole blocks, so that they have no padding to do.
_TWO_BLOCKS = (2, BLOCK)

_Known = dict[str, Value]


def _extent_of(name: str) -> Extent:
    if name in (SEED, FACTOR):
        return Extent.TENSOR
    return Extent.BLOCK if is_scale(name) else Extent.ELEMENT


def shape_of(name: str, tensor: Shape) -> Shape:
    """The shape of one of a tensor's arrays."""
    if name in (SEED, FACTOR):
        return ()
    if is_scale(name) or is_packed(name):
        return block_count(math.prod(tensor)), 1 if is_scale(name) else BLOCK // 2
    return tensor


def _operand(name: str, dtype: mx.Dtype) -> Operand:
    return Operand(name, dtype, _extent_of(name), is_packed(name))


def trace(stages: tuple[Stage, ...], shape: Shape, arrays: Layout, numbers: Numbers) -> Program:
    """Trace the stages for one tensor's `arrays`. The values of arrays in `numbers` are unused."""
    tracer = _Tracer(shape, numbers)
    index = tracer.lowering.add(Instruction("index", "uint", Extent.ELEMENT))
    known = {INDEX: Value(index, mx.uint32)}
    for name, (own_shape, dtype) in arrays.items():
        if dtype not in REGISTERS or own_shape != shape_of(name, shape):
            raise Unsupported(f"{name} is {dtype} of shape {own_shape}")
        known[name] = Value(tracer.lowering.load(_operand(name, dtype)), dtype)
    for stage in stages:
        known |= (results := tracer.lower_stage(stage, known))
    stored = tracer.lowering.stored_bits
    return tracer.lowering.program({_operand(n, x.dtype): stored(x) for n, x in results.items()})


class _Tracer:
    def __init__(self, shape: Shape, numbers: Numbers) -> None:
        self.lowering = Lowering()
        self._shape, self._numbers = shape, numbers
        self._leaves = [leaf for _, leaf in flatten(numbers)]
        self._arrays = {i: x for i, x in enumerate(self._leaves) if isinstance(x, mx.array)}
        self._scalars = [
            Value(self.lowering.load(Operand(i, x.dtype, Extent.TENSOR)), x.dtype)
            if x.size == 1 and x.dtype in REGISTERS
            else None
            for i, x in self._arrays.items()
        ]

    def lower_stage(self, stage: Stage, known: _Known) -> _Known:
        """Turn a stage into instructions on the `known` values, and return its results."""
        shape = _TWO_BLOCKS if stage.is_blockwise else self._shape
        given = {n: x for n, x in known.items() if stage.is_blockwise or not is_scale(n)}
        examples = {
            name: mx.zeros(shape if is_packed(name) else shape_of(name, shape), value.dtype)
            for name, value in given.items()
        }
        names, records = self._export(stage, examples)
        if not names:
            return {}

        sections = {record["type"]: record for record in records}
        values = [*given.values(), *self._scalars]
        by_id = {each[0]: x for each, x in zip(sections["inputs"]["inputs"], values) if x}
        for key, array in sections["constants"]["constants"]:
            if array.size == 1 and array.dtype in REGISTERS:
                by_id[key] = self._constant(array)
        for record in records:
            if record["type"] == "primitive":
                inputs = [_look_up(by_id, key) for key, _, _ in record["inputs"]]
                by_id[record["outputs"][0][0]] = self._primitive(record, inputs, stage.is_blockwise)
        outputs = zip(names, sections["outputs"]["outputs"], strict=True)
        return {name: _look_up(by_id, key) for name, (key, _, _) in outputs}

    def _export(self, stage: Stage, examples: dict[str, mx.array]) -> tuple[list[str], list[Any]]:
        names: list[str] = []

        def flat(*arrays: mx.array) -> list[mx.array]:
            leaves = dict(enumerate(self._leaves)) | dict(
                zip(self._arrays, arrays[len(examples) :])
            )
            numbers = replace_leaves(self._numbers, leaves.values())
            results = stage.function(dict(zip(examples, arrays)), numbers)
            names.extend(results)
            return list(results.values())

        scalars = (mx.zeros(array.shape, array.dtype) for array in self._arrays.values())
        try:
            records = records_of(flat, *examples.values(), *scalars)
        except (ValueError, RuntimeError) as error:  # a rule's own error recurs on the fallback
            raise Unsupported(str(error)) from error
        return names, records

    def _constant(self, array: mx.array) -> Value:
        number: Any = array.item()
        dtype = mx.float32 if array.dtype in HALF else array.dtype
        exact = Value(self.lowering.constant(REGISTERS[dtype], number), dtype)
        return self.lowering.cast(exact, array.dtype)

    def _primitive(self, record: Mapping[str, Any], inputs: list[Value], blockwise: bool) -> Value:
        name, state = record["name"], record["arguments"]
        if len(record["outputs"]) != 1 or not inputs:
            raise Unsupported(f"it uses {name}")
        (_, shape, dtype), source = record["outputs"][0], inputs[0]
        extent = self.lowering.instructions[source.position].extent
        if name in _RESHAPES or (name == "Transpose" and state[0] == sorted(state[0])):
            return source
        if name == "Broadcast":
            if extent == Extent.ELEMENT and math.prod(shape) != math.prod(record["inputs"][0][1]):
                raise Unsupported("it repeats elements")
            return source
        if (
            name == "Reduce"
            and blockwise
            and dtype == mx.int32
            and state == arguments_of(_row_max, dtype)
        ):
            if extent != Extent.ELEMENT:
                return source
            largest = Instruction("block_max", "int", Extent.BLOCK, (source.position,))
            return Value(self.lowering.add(largest), dtype)
        return self.lowering.lower(name, state, inputs, dtype)


def _row_max(blocks: mx.array) -> mx.array:
    return mx.max(blocks, axis=1, keepdims=True)


def _look_up(values: Mapping[str, Value], key: str) -> Value:
    if key not in values:
        raise Unsupported("it reads an array that is neither a scalar nor the tensor's own")
    return values[key]
