"""Turns a step's stages into a `Program` and its kernel, or finds that none can express them.

`mx.export_function` hands over the primitives. MLX calls it experimental, so whatever is not
understood here is `Unsupported`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import mlx.core as mx

from mlx_optim.kernels.backend import Backend, Blueprint, KernelFailure, Scalars
from mlx_optim.kernels.lowering import Lowering, Value
from mlx_optim.kernels.program import REGISTERS, Extent, Instruction, Operand, Program, Unsupported
from mlx_optim.kernels.step import FACTOR, INDEX, NEW, SEED, Columns, Stage, is_stored, run_stages
from mlx_optim.options.values import Numbers
from mlx_optim.precision.blocks import BLOCK, block_count
from mlx_optim.precision.residual import HALF, RESIDUAL
from mlx_optim.precision.slots import Layout, Shape, is_packed, is_scale, slot_of
from mlx_optim.quirks.fusion import boundary
from mlx_optim.quirks.tracing import arguments_of, records_of
from mlx_optim.tree.paths import flatten, replace_leaves

Kernel = Callable[[Columns, Scalars], Columns | None]
"""A kernel returns None if an array's shape or dtype is not the one that it was built for."""
# These primitives leave each element at its index in row-major order.
_RESHAPES = ("Reshape", "Flatten", "Unflatten", "Squeeze", "ExpandDims")
# Blockwise stages are traced on two whole blocks, so that they have no padding to do.
_TWO_BLOCKS = (2, BLOCK)

_Known = dict[str, Value]


def generate(
    backend: Backend, stages: tuple[Stage, ...], shape: Shape, forms: Layout, example: Scalars
) -> Kernel:
    """Raises `Unsupported` or `KernelFailure`."""
    blueprint = make_blueprint(stages, shape, forms, example.numbers)
    launch, program = backend.build(blueprint), blueprint.program
    inputs, outputs = [str(x.name) for x in program.inputs], [str(x.name) for x in program.outputs]

    def kernel(columns: Columns, scalars: Scalars) -> Columns | None:
        results = launch(scalars, [columns[name] for name in inputs])
        return None if results is None else dict(zip(outputs, results))

    return kernel


def make_blueprint(
    stages: tuple[Stage, ...], shape: Shape, forms: Layout, numbers: Numbers
) -> Blueprint:
    program = trace(stages, shape, forms, numbers)
    # Zeros stand in for what the program does not read, so that no array of a step is kept.
    named = flatten(numbers)
    blanks = [mx.zeros(x.shape, x.dtype) if isinstance(x, mx.array) else x for _, x in named]
    skeleton = replace_leaves(numbers, blanks)

    def on_fallback(arrays: Sequence[mx.array]) -> list[mx.array]:
        shared, each = len(program.numbers), len(program.inputs)
        rows = (arrays[at : at + each] for at in range(shared, len(arrays), each))
        return [new for row in rows for new in of_one_tensor([*arrays[:shared], *row])]

    def of_one_tensor(arrays: Sequence[mx.array]) -> list[mx.array]:
        given = {operand.name: array for operand, array in zip(program.operands, arrays)}
        own = {name: given.get(name, mx.zeros(*form)) for name, form in forms.items()}
        leaves = (given.get(position, blank) for position, blank in enumerate(blanks))
        results = run_stages(stages, own, replace_leaves(skeleton, leaves))
        # A kernel is differentiated as a whole, and quantization has no derivative.
        rounded = [n for n in results if slot_of(n) != n or n == RESIDUAL]
        # Without the boundary, `mx.vjp` would skip a stopped result and misalign the cotangents.
        results |= {name: boundary(mx.stop_gradient(results[name])) for name in rounded}
        return [results[str(operand.name)] for operand in program.outputs]

    def reshaped(change: Callable[[Shape], Shape]) -> Blueprint:
        slots = slot_shapes(forms)
        changed = {
            name: (shape_of(name, change(slots.get(slot_of(name), shape))), dtype)
            for name, (_, dtype) in forms.items()
        }
        return make_blueprint(stages, change(shape), changed, skeleton)

    if not program.inputs:
        raise Unsupported("it reads nothing of the tensor")
    made = {str(x.name): (shape, x.dtype) for x in program.outputs if x.name not in forms}
    if any(x.name in forms and forms[str(x.name)][1] != x.dtype for x in program.outputs):
        raise Unsupported("an array would change its dtype")
    names = tuple(str(named[int(x.name)][0][0]) for x in program.numbers)
    return Blueprint(program, shape, forms | made, names, on_fallback, reshaped)


def shape_of(name: str, tensor: Shape) -> Shape:
    """The shape of one of a tensor's arrays."""
    if name in (SEED, FACTOR):
        return ()
    if is_scale(name) or is_packed(name):
        return block_count(math.prod(tensor)), 1 if is_scale(name) else BLOCK // 2
    return tensor


def slot_shapes(arrays: Layout) -> dict[str, Shape]:
    """The shape of each slot's values. Packed slots are left out: theirs must be the tensor's."""
    return {
        slot_of(name): shape
        for name, (shape, _) in arrays.items()
        if is_stored(name) and not (is_scale(name) or is_packed(name))
    }


def trace(stages: tuple[Stage, ...], shape: Shape, arrays: Layout, numbers: Numbers) -> Program:
    """Trace the stages for one tensor's `arrays`. The values of arrays in `numbers` are unused."""
    tracer = _Tracer(shape, slot_shapes(arrays), numbers)
    index = tracer.lowering.add(Instruction("index", "uint", Extent.ELEMENT))
    known = {INDEX: Value(index, mx.uint32)}
    for name, (own_shape, dtype) in arrays.items():
        fits = own_shape == shape_of(name, tracer.shape_in_rule(name))
        if dtype not in REGISTERS or not fits or not 0 < math.prod(own_shape) <= math.prod(shape):
            raise Unsupported(f"{name} is {dtype} of shape {own_shape}")
        known[name] = Value(tracer.lowering.load(tracer.operand(name, dtype)), dtype)
    for stage in stages:
        known |= (results := tracer.lower_stage(stage, known))
    outputs = {tracer.operand(name, x.dtype, is_output=True): x for name, x in results.items()}
    return tracer.lowering.program({k: tracer.lowering.stored_bits(x) for k, x in outputs.items()})


class _Tracer:
    def __init__(self, shape: Shape, slots: Mapping[str, Shape], numbers: Numbers) -> None:
        self.lowering = Lowering()
        self._shape, self._slots, self._numbers = shape, slots, numbers
        self._leaves = [leaf for _, leaf in flatten(numbers)]
        self._arrays = {i: x for i, x in enumerate(self._leaves) if isinstance(x, mx.array)}
        self._scalars = [
            Value(self.lowering.load(Operand(i, x.dtype, Extent.TENSOR)), x.dtype)
            if x.size == 1 and x.dtype in REGISTERS
            else None
            for i, x in self._arrays.items()
        ]

    def shape_in_rule(self, name: str) -> Shape:
        return self._slots.get(slot_of(name.removeprefix(NEW)), self._shape)

    def operand(self, name: str, dtype: mx.Dtype, is_output: bool = False) -> Operand:
        is_scalar = math.prod(self.shape_in_rule(name)) == 1 < math.prod(self._shape)
        if name in (SEED, FACTOR) or (is_scalar and not is_output):
            return Operand(name, dtype, Extent.TENSOR)
        extent = Extent.BLOCK if is_scale(name) else Extent.ELEMENT
        return Operand(name, dtype, extent, is_packed(name))

    def lower_stage(self, stage: Stage, known: _Known) -> _Known:
        """Turn a stage into instructions on the `known` values, and return its results."""
        given = {n: x for n, x in known.items() if stage.is_blockwise or not is_scale(n)}
        examples = {}
        for name, x in given.items():
            shape = _TWO_BLOCKS if stage.is_blockwise else self.shape_in_rule(name)
            examples[name] = mx.zeros(shape if is_packed(name) else shape_of(name, shape), x.dtype)
        names, records = self._export(stage, examples)
        try:
            return self._lower(names, records, given, stage.is_blockwise) if names else {}
        except (LookupError, TypeError, ValueError) as error:
            raise KernelFailure(f"this MLX records a function in a new way ({error!r}).") from error

    def _lower(self, names: list[str], records: Any, given: _Known, blockwise: bool) -> _Known:
        sections = {record["type"]: record for record in records}
        values = [*given.values(), *self._scalars]
        by_id = {each[0]: x for each, x in zip(sections["inputs"]["inputs"], values) if x}
        reduces = not blockwise and any(record.get("name") == "Reduce" for record in records)
        for key, array in sections["constants"]["constants"]:
            if array.size == 1 and array.dtype in REGISTERS:
                by_id[key] = self._constant(array, may_follow_shape=reduces)
        for record in records:
            if record["type"] == "primitive":
                inputs = [_look_up(by_id, key) for key, _, _ in record["inputs"]]
                by_id[record["outputs"][0][0]] = self._primitive(record, inputs, blockwise)
        outputs = zip(names, sections["outputs"]["outputs"], strict=True)
        return {name: _look_up(by_id, key) for name, (key, _, _) in outputs}

    def _export(self, stage: Stage, examples: dict[str, mx.array]) -> tuple[list[str], list[Any]]:
        names: list[str] = []

        def flat(*arrays: mx.array) -> list[mx.array]:
            traced = dict(zip(self._arrays, arrays[len(examples) :]))
            leaves = (traced.get(at, leaf) for at, leaf in enumerate(self._leaves))
            numbers = replace_leaves(self._numbers, leaves)
            results = stage.function(dict(zip(examples, arrays)), numbers)
            names.extend(results)
            return list(results.values())

        scalars = (mx.zeros(array.shape, array.dtype) for array in self._arrays.values())
        try:
            records = records_of(flat, *examples.values(), *scalars)
        except (ValueError, RuntimeError) as error:  # a rule's own error recurs on the fallback
            raise Unsupported(str(error)) from error
        return names, records

    def _constant(self, array: mx.array, may_follow_shape: bool) -> Value:
        """A mean's divisor becomes data, so that shapes share kernels. An exponent of 2 is code."""
        number: Any = array.item()
        if may_follow_shape and array.dtype == mx.float32 and number != 2:
            parameter = Instruction("parameter", "float", Extent.TENSOR, literal=repr(number))
            return Value(self.lowering.add(parameter), mx.float32)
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
        if name not in ("Broadcast", "Reduce"):
            return self.lowering.lower(name, state, inputs, dtype)
        source_shape = record["inputs"][0][1]
        if name == "Broadcast" and (blockwise or extent == Extent.TENSOR):
            return source
        if blockwise:
            if dtype != mx.int32 or state != arguments_of(_row_max, dtype):
                raise Unsupported("it reduces over a block")
            largest = Instruction("block_max", "int", Extent.BLOCK, (source.position,))
            return Value(self.lowering.add(largest), dtype) if extent == Extent.ELEMENT else source
        if not 0 < max(math.prod(shape), math.prod(source_shape)) <= math.prod(self._shape):
            raise Unsupported("it makes an array that is larger than the tensor")
        if name == "Broadcast":
            return self.lowering.broadcast(source, source_shape, shape)
        return self.lowering.reduce(state, source, source_shape, shape, dtype)


def _row_max(blocks: mx.array) -> mx.array:
    return mx.max(blocks, axis=1, keepdims=True)


def _look_up(values: Mapping[str, Value], key: str) -> Value:
    if key not in values:
        raise Unsupported("it reads an array that is neither a scalar nor the tensor's own")
    return values[key]
