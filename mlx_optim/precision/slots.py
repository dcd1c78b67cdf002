"""What a slot declares about itself, and how each `precision` therefore stores it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Self

import mlx.core as mx

from mlx_optim.precision.blocks import block_count, dequantize, quantize
from mlx_optim.precision.rounding import Dither, round_stochastically

__all__ = ["Precision", "Slot"]

Precision = Literal["float32", "bfloat16", "int8"]
Shape = tuple[int, ...]
Layout = dict[str, tuple[Shape, mx.Dtype]]
"""The shape and dtype of each array that is stored for one parameter."""

# Codes have a name of their own, so that another library cannot take them for a moment.
_CODES, _SCALE = "_codes", "_scale"
# Biases and norm gains are too small for int8 to save anything that matters.
_SMALLEST_INT8 = 1024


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
        """The same for a divisor, such as a second moment. int8 never rounds it to zero."""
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
    return key.removesuffix(_CODES).removesuffix(_SCALE)


def is_scale(key: str) -> bool:
    return key.endswith(_SCALE)


def scales_of(stored: Mapping[str, mx.array], name: str) -> mx.array:
    return stored[name + _SCALE]


def needs_format_2(stored: Mapping[str, mx.array]) -> bool:
    """Whether any slot has codes that format 1 lacks."""
    return any(is_scale(key) and array.ndim == 2 for key, array in stored.items())


def layout_of(slot: Slot, name: str, precision: Precision) -> Layout:
    dtype = stored_dtype(slot, precision)
    if dtype.size > 1:
        return {name: (slot.shape, dtype)}
    scales = (block_count(math.prod(slot.shape)), 1)
    return {name + _CODES: (slot.shape, dtype), name + _SCALE: (scales, mx.bfloat16)}


def misfit_of(stored: Mapping[str, mx.array], name: str, shape: Shape) -> str | None:
    """What is wrong with a stored slot that should have this shape, if anything."""
    expected = {name: shape}
    if name not in stored:
        scales: Shape = (block_count(math.prod(shape)), 1)
        if name + _SCALE in stored and stored[name + _SCALE].ndim == 1:  # format 1
            scales = scales[:1]
        expected = {name + _CODES: shape, name + _SCALE: scales}
    for key, wanted in expected.items():
        if key not in stored:
            return f"{key} is missing"
        if stored[key].shape != wanted:
            return f"{key} has shape {stored[key].shape}, not {wanted}"
        if key.endswith(_CODES) and stored[key].dtype not in (mx.int8, mx.uint8):
            return f"{key} is not eight-bit"
    return None


def stored_dtype(slot: Slot, precision: Precision) -> mx.Dtype:
    if slot.kind == "random_key":
        return mx.uint32
    if precision == "float32" or slot.kind in ("exact", "factorized", "unused"):
        return mx.float32
    if precision == "bfloat16" or math.prod(slot.shape) < _SMALLEST_INT8:
        return mx.bfloat16
    return mx.int8 if slot.kind == "signed" else mx.uint8


def decode(stored: Mapping[str, mx.array], name: str) -> mx.array:
    """A slot's value, whichever precision stored it."""
    if name not in stored:
        return dequantize(stored[name + _CODES], stored[name + _SCALE])
    array = stored[name]
    return array if array.dtype == mx.uint32 else array.astype(mx.float32)


def encode(value: mx.array, name: str, dtype: mx.Dtype, dither: Dither) -> dict[str, mx.array]:
    """The arrays that store a slot's value as `dtype`."""
    if dtype.size == 1:
        codes, scales = quantize(value, dtype, dither)
        return {name + _CODES: codes, name + _SCALE: scales}
    if dtype == mx.bfloat16:
        return {name: round_stochastically(value, dtype, dither.draw(value.shape))}
    return {name: value.astype(dtype)}
