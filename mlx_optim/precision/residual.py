"""The part of a weight that half precision rounds away, kept in 16 more bits.

The residual is an int16 count of a unit proportional to the weight, so the pair is about as
precise as float32 at every magnitude, and a weight that is set to zero from outside is zero.
"""

import mlx.core as mx

from mlx_optim.precision.rounding import Dither, round_stochastically

RESIDUAL = "residual"
HALF = (mx.bfloat16, mx.float16)

# Half an ulp of the weight is just under 2¹⁵ units, in float16's subnormal range too. The smallest
# unit stays normal even when `remainder` scales it down, since a GPU flushes subnormals to zero.
_UNIT = {mx.bfloat16: 1.001 * 2.0**-23, mx.float16: 1.001 * 2.0**-26}
_SMALLEST_UNIT = {mx.bfloat16: 2.0**-109, mx.float16: 1.001 * 2.0**-40}
_MISSING_BITS = {mx.bfloat16: 16, mx.float16: 13}


def _unit(weight: mx.array, dtype: mx.Dtype) -> mx.array:
    return mx.abs(weight) * _UNIT[dtype] + _SMALLEST_UNIT[dtype]


def remainder(parameter: mx.array, residual: mx.array) -> mx.array:
    """The residual in the weight's own units."""
    weight = parameter.astype(mx.float32)
    units, unit = residual.astype(mx.float32), _unit(weight, parameter.dtype)
    # A residual large enough to change the rounded weight is stale: the weight was overwritten. To
    # detect that in float32, scale the residual down by the bits that half precision lacks.
    belongs = weight + 0.9995 * 2.0 ** -_MISSING_BITS[parameter.dtype] * units * unit == weight
    if parameter.dtype == mx.float16:  # whose last place is never under 2⁻²⁴
        belongs = belongs | (mx.abs(units) * unit < 1.0005 * 2.0**-25)
    return mx.where(belongs, units * unit, 0.0)


def exact_weight(parameter: mx.array, residual: mx.array | None) -> mx.array:
    weight = parameter.astype(mx.float32)
    return weight if residual is None else weight + remainder(parameter, residual)


def finite_part(weight: mx.array) -> mx.array:
    """An infinite weight, as in an attention mask, counts as 0, so that no step of it is NaN."""
    return mx.where(mx.abs(weight) == mx.inf, 0.0, weight)


def add_to_weight(
    parameter: mx.array, change: mx.array, dither: Dither | None = None
) -> tuple[mx.array, mx.array | None]:
    """`parameter + change` in the parameter's dtype. Every writer of weights comes through here.

    Half precision is rounded at random if there is a dither, and else leaves a residual.
    """
    if parameter.dtype not in HALF:
        return parameter + change, None
    weight = parameter.astype(mx.float32)
    if dither is not None:
        return round_stochastically(weight + change, parameter.dtype, dither), None
    rounded = (weight + change).astype(parameter.dtype)
    kept = rounded.astype(mx.float32)
    lost = weight - kept + change
    return rounded, mx.round(lost / _unit(kept, parameter.dtype)).astype(mx.int16)
