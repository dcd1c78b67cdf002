from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import mlx.core as mx

from mlx_optim.errors import BuildError
from mlx_optim.options import checks
from mlx_optim.options.scalars import Scalar
from mlx_optim.options.types import NonNegativePair, Numeric, Several
from mlx_optim.rules import *

_BELOW_ONE, _ABOVE_ONE = Numeric(checks.Number(0, 1)), Numeric(checks.Number(1))
_Etas = Annotated[Sequence[Scalar], Several((_BELOW_ONE, _ABOVE_ONE))]


class Rprop(Optimizer):
    """Resilient backpropagation, for full batches (Riedmiller and Braun 1993).

        Δ = Δ·etas[1] if g kept its sign;  Δ·etas[0], and g = 0, if the sign flipped
        p = p − Δ·sign(g)

    Args:
        lr: Each element's first Δ. As in PyTorch, a later change of `lr` has no effect.
        step_sizes: The smallest and the largest Δ.
    """

    ELEMENTWISE = True

    lr: NonNegative = 1e-2
    etas: _Etas = (0.5, 1.2)
    step_sizes: NonNegativePair = (1e-6, 50.0)

    @classmethod
    def validate(cls, options: Mapping[str, Any]) -> None:
        low, high = bounds = options["step_sizes"]
        if not any(map(callable, bounds)) and low > high:
            raise BuildError(f"step_sizes must be (smallest, largest), but is {bounds}.")

    @classmethod
    def slots(cls, shape: Shape, o: Values) -> dict[str, Slot]:
        # Neighbouring step sizes differ by more orders of magnitude than a quantized block holds.
        return {"sign": Slot.signed(shape), "step_size": Slot.exact(shape)}

    @classmethod
    def coefficients(cls, t: mx.array, o: Values) -> dict[str, Any]:
        return {"is_first": t == 1}

    @classmethod
    def rule(cls, g: mx.array, p: mx.array, s: Slots, o: Values) -> Outcome:
        sign = mx.sign(g)
        agreement = sign * s["sign"]
        factor = mx.where(agreement > 0, o.etas[1], mx.where(agreement < 0, o.etas[0], 1.0))
        size = mx.clip(factor * mx.where(o.is_first, o.lr, s["step_size"]), *o.step_sizes)
        sign = mx.where(agreement < 0, 0.0, sign)
        return -(size * sign), {"sign": sign, "step_size": size}
