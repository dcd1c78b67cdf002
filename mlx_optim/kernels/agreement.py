"""Compares two paths' results, allowing for fused multiply-adds and flushed subnormals."""

from collections.abc import Mapping

import mlx.core as mx

from mlx_optim.kernels.step import PARAMETER
from mlx_optim.precision.residual import HALF, RESIDUAL, exact_weight
from mlx_optim.precision.slots import Shape, decode, quantization_step, slot_of

Stored = Mapping[str, mx.array]

ELEMENTWISE_ERROR, _FLUSHED = 1e-5, 1e-35
SUM_ERROR = 1e-4
"""The paths add in different orders, and the fallback in float32."""


def disagreement(
    actual: Stored, expected: Stored, old: Stored, shape: Shape, rtol: float = ELEMENTWISE_ERROR
) -> str | None:
    """What differs between two results for one tensor of this shape, if anything.

    A difference in the last bit may change a rounding. So every element must be within one step of
    its storage format, and all but a few within float32's own error.
    """
    for name in sorted(set(map(slot_of, expected)) - {RESIDUAL}):
        ours, theirs = _value(actual, name, shape), _value(expected, name, shape)
        size = mx.abs(theirs)
        if name in map(slot_of, old):  # cancellation keeps the error of the larger old value
            size = mx.maximum(size, mx.nan_to_num(mx.abs(_value(old, name, shape))))
        error = mx.abs(ours - theirs) - _FLUSHED
        is_same = (ours == theirs) | (mx.isnan(ours) & mx.isnan(theirs))
        is_finite = mx.isfinite(theirs)
        is_close = is_same | (is_finite & (error <= rtol * size))
        is_near = is_close | (is_finite & (error <= _one_step(expected, name, size)))
        far, loose = int(mx.sum(~is_near)), int(mx.sum(~is_close))
        if far or loose > 1 + 0.02 * theirs.size:
            label = "the weight" if name == PARAMETER else name
            return f"{label} differs in {loose} of {theirs.size} elements"
    return None


def _value(stored: Stored, name: str, shape: Shape) -> mx.array:
    if name == PARAMETER:
        return exact_weight(stored[name], stored.get(RESIDUAL))
    return decode(stored, name, shape).astype(mx.float32)


def _one_step(stored: Stored, name: str, size: mx.array) -> mx.array:
    if name not in stored:
        return quantization_step(stored, name, size)
    dtype = stored[name].dtype
    if dtype not in HALF:
        return 100 * ELEMENTWISE_ERROR * size
    return mx.finfo(dtype).eps * size + (2.0**-24 if dtype == mx.float16 else 0)
