"""What a slot declares about itself, and how each `precision` therefore stores it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import mlx.core as mx

from mlx_optim.old_checkpoints import is_format_1
from mlx_optim.precision import blocks
from mlx_optim.precision.residual import HALF, RESIDUAL
from mlx_optim.precision.rounding import Dither, round_stochastically
from mlx_optim.quirks.tracing import is_traced

Precision = Literal["float32", "bfloat16", "int8", "int4"]
Shape = tuple[int, ...]
Stored = Mapping[str, mx.array]
Layout = dict[str, tuple[Shape, mx.Dtype]]
"""The shape and dtype of each array that is stored for one parameter."""

# Quantized values have their own key, so that another library cannot mistake them for a moment.
_CODES, _SCALE = "_codes", "_scale"
# Packed 4-bit values lose the slot's shape, so it is stored too. No slot's name has a colon.
_NIBBLES, _SHAPE = ":nibbles", ":shape"
# Biases and norm gains are too small for quantization to save much memory.
_MIN_QUANTIZED_SIZE = 1024


class Storage(NamedTuple):
    dtype: mx.Dtype
    quantized_bits: int = 0
    """8 or 4 for quantized values, which are signed if `dtype` is. Otherwise 0."""


@dataclass(frozen=True)
class Slot:
    """An array that a rule keeps for each parameter. It starts at zero, and reads as float32."""

    shape: Shape
    kind: Literal["signed", "non_negative", "exact", "factorized", "random_key", "unused"]

    @classmethod
    def signed(cls, shape: Shape) -> Self:
        """A running average, such as a first moment, that tolerates unbiased rounding."""
        return cls(shape, "signed")

    @classmethod
    def non_negative(cls, shape: Shape) -> Self:
        """An average that divides, such as a second moment. Quantization never rounds it to 0."""
        return cls(shape, "non_negative")

    @classmethod
    def exact(cls, shape: Shape) -> Self:
        """Kept in float32 at every precision: copies of weights, bases, small statistics."""
        return cls(shape, "exact")

    @classmethod
    def factorized(cls, shape: Shape) -> Self:
        """An exact slot that the rule computes on the CPU stream, and the GPU must not wait for."""
        return cls(shape, "factorized")

    @classmethod
    def random_key(cls) -> Self:
        """A key for `mx.random` that starts different for each parameter."""
        return cls((2,), "random_key")

    @classmethod
    def unused(cls, shape: Shape) -> Self:
        """Zeros that take no memory, and only keep another library's state layout."""
        return cls(shape, "unused")


def slot_of(key: str) -> str:
    """The name of the slot that a stored array belongs to."""
    return key.removesuffix(_CODES).removesuffix(_SCALE).removesuffix(_NIBBLES).removesuffix(_SHAPE)


def is_scale(key: str) -> bool:
    return key.endswith(_SCALE)


def is_packed(key: str) -> bool:
    return key.endswith(_NIBBLES)


def is_shape_record(key: str) -> bool:
    """Whether the array only describes a slot, and no update reads or changes it."""
    return key.endswith(_SHAPE)


def precision_for(weights: mx.Dtype, loaded: Stored, slots: Mapping[str, Slot]) -> Precision:
    """What an unset `precision` means: that of the loaded state if any, or else the weights'."""
    for name in (name for name, slot in slots.items() if slot.kind in ("signed", "non_negative")):
        if name + _SCALE in loaded:
            return "int4" if name + _NIBBLES in loaded else "int8"
        if name in loaded and loaded[name].dtype in (mx.bfloat16, mx.float32):
            return "bfloat16" if loaded[name].dtype == mx.bfloat16 else "float32"
    return "bfloat16" if weights in HALF and RESIDUAL not in loaded else "float32"


def storage_of(slot: Slot, precision: Precision) -> Storage:
    if slot.kind == "random_key":
        return Storage(mx.uint32)
    if precision == "float32" or slot.kind in ("exact", "factorized", "unused"):
        return Storage(mx.float32)
    if precision == "bfloat16" or math.prod(slot.shape) < _MIN_QUANTIZED_SIZE:
        return Storage(mx.bfloat16)
    return Storage(mx.int8 if slot.kind == "signed" else mx.uint8, 4 if precision == "int4" else 8)


def layout_of(name: str, shape: Shape, storage: Storage) -> Layout:
    if not storage.quantized_bits:
        return {name: (shape, storage.dtype)}
    count = blocks.block_count(math.prod(shape))
    scales: Layout = {name + _SCALE: ((count, 1), mx.bfloat16)}
    if storage.quantized_bits == 8:
        return {name + _CODES: (shape, storage.dtype)} | scales
    nibbles: Layout = {name + _NIBBLES: ((count, blocks.BLOCK // 2), storage.dtype)}
    return nibbles | scales | {name + _SHAPE: ((len(shape),), mx.int32)}


def blank(key: str, layout: Layout, shape: Shape) -> mx.array:
    """One of the arrays that store a slot of zeros."""
    return mx.array(shape, mx.int32) if is_shape_record(key) else mx.zeros(*layout[key])


def has_layout(stored: Stored, layout: Layout) -> bool:
    return all(k in stored and (stored[k].shape, stored[k].dtype) == x for k, x in layout.items())


def mismatch_of(stored: Stored, name: str, shape: Shape) -> str | None:
    """What is wrong with a stored slot that should have this shape, if anything."""
    quantized_bits = 0 if name in stored else 4 if name + _NIBBLES in stored else 8
    for key, (wanted, _) in layout_of(name, shape, Storage(mx.int8, quantized_bits)).items():
        if key not in stored:
            return f"{key} is missing"
        if quantized_bits == 8 and is_scale(key) and is_format_1(stored[key]):
            wanted = wanted[:1]
        if stored[key].shape != wanted:
            return f"{key} has shape {stored[key].shape}, not {wanted}"
        if key.endswith((_CODES, _NIBBLES)) and stored[key].dtype not in (mx.int8, mx.uint8):
            return f"{key} is not eight-bit"
        if is_scale(key) and stored[key].dtype != mx.bfloat16:
            return f"{key} is not bfloat16"
        is_readable = is_shape_record(key) and not is_traced(stored[key])
        if is_readable and stored[key].tolist() != list(shape):
            return f"{name} has shape {tuple(stored[key].tolist())}, not {shape}"  # type: ignore[arg-type]
    return None


def decode(stored: Stored, name: str, shape: Shape | None = None) -> mx.array:
    """A slot's value, at any precision. Without `shape`, int4 reads the shape on the host."""
    if name in stored:
        array = stored[name]
        return array if array.dtype == mx.uint32 else array.astype(mx.float32)
    if name + _CODES in stored:
        return blocks.dequantize(stored[name + _CODES], stored[name + _SCALE])
    if shape is None:
        shape = tuple(stored[name + _SHAPE].tolist())  # type: ignore[arg-type]
    codes = blocks.unpack(stored[name + _NIBBLES])
    return blocks.from_blocks(blocks.dequantize(codes, stored[name + _SCALE], bits=4), shape)


def encode(
    value: mx.array, name: str, storage: Storage, dither: Dither, packs: bool = True
) -> dict[str, mx.array]:
    """The arrays that store a slot's value. A generated kernel does its own packing."""
    if storage.quantized_bits:
        codes, scales = blocks.quantize(value, storage.dtype, dither, storage.quantized_bits)
        if storage.quantized_bits == 8:
            return {name + _CODES: codes, name + _SCALE: scales}
        return {name + _NIBBLES: blocks.pack(codes) if packs else codes, name + _SCALE: scales}
    if storage.dtype == mx.bfloat16:
        return {name: round_stochastically(value, mx.bfloat16, dither)}
    return {name: value.astype(storage.dtype)}


def converted(value: mx.array, name: str, storage: Storage) -> dict[str, mx.array]:
    """All the arrays that store a slot's value after a change of precision."""
    layout = layout_of(name, value.shape, storage)
    fixed = {key: blank(key, layout, value.shape) for key in layout if is_shape_record(key)}
    return encode(value, name, storage, Dither(mx.array(0))) | fixed


def quantization_step(stored: Stored, name: str, sizes: mx.array) -> mx.array:
    """A bound on the distance between a quantized slot's adjacent levels, at these magnitudes."""
    return blocks.largest_step(sizes, stored[name + _SCALE], 4 if name + _NIBBLES in stored else 8)
