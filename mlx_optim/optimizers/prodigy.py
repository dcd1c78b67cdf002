from collections.abc import Mapping
from typing import Any, ClassVar

import mlx.core as mx

from mlx_optim.core.terms import DecoupledDecay
from mlx_optim.options.types import AtLeastOne
from mlx_optim.rules import *


class Prodigy(DecoupledDecay):
    """Adam that finds its own learning rate, from an estimate `d` of the distance to the solution
    (Mishchenko and Defazio 2023, arXiv 2306.06101).

        m = β₁·m + (1 − β₁)·d·g
        v = β₂·v + (1 − β₂)·d²·g²
        s = β₃·s + lr·d²·g
        numerator = β₃·numerator + lr·d²·⟨g, p₀ − p⟩
        d′ = max(d, d_coef·numerator / ‖s‖₁)
        p = p·(1 − lr·d·weight_decay) − lr·d·m / (√v + d′·ε)

    The inner product and the norm run over all parameters, so there is no `update_single`. Leave
    `lr` at 1, or give it a schedule that peaks there. `d` is in `state`, beside the slots.

    Args:
        beta3: β₃, or None for √β₂.
        decoupled_weight_decay: If false, the decay is an L2 penalty in the gradient.
        bias_correction: Multiply `lr` by `√(1 − β₂ᵗ) / (1 − β₁ᵗ)`.
        safeguard_warmup: Leave `lr` out of `s`, so that a warm-up does not inflate `d`.
        d0: The first estimate.
        d_coef: Scales the estimate. Tune this rather than `lr`.
        growth_rate: The largest growth factor of `d` per update once it exceeds `d0`, or None.
    """

    ELEMENTWISE = True
    EXACT_WEIGHTS = True
    RUNNING: ClassVar = {"d": 0.0, "d_max": 0.0, "numerator": 0.0}
    TOTALS = ("progress", "denominator")

    lr: NonNegative = 1.0
    betas: Betas = (0.9, 0.999)
    beta3: Beta | None = None
    eps: NonNegative = 1e-8
    weight_decay: Strength = 0.0
    decoupled_weight_decay: bool = True
    bias_correction: bool = False
    safeguard_warmup: bool = False
    d0: Positive = 1e-6
    d_coef: Positive = 1.0
    growth_rate: AtLeastOne | None = None

    @classmethod
    def slots(cls, shape: Shape, o: Values) -> dict[str, Slot]:
        signed = Slot.signed(shape)
        return {"m": signed, "v": Slot.non_negative(shape), "s": signed, "p0": Slot.exact(shape)}

    @classmethod
    def coefficients(cls, t: mx.array, o: Values) -> dict[str, Any]:
        beta1, beta2 = o.betas
        d = mx.maximum(o.d, o.d0)
        step_size = d * o.lr * (mx.sqrt(beta2.bias(t)) / beta1.bias(t) if o.bias_correction else 1)
        return {
            "d": d,
            "step_size": step_size,
            "decay": step_size * o.weight_decay,
            "m_gain": beta1.complement * d,
            "v_gain": beta2.complement * d * d,
            "s_gain": d * (d if o.safeguard_warmup else step_size),
            "progress_gain": d * step_size,
            "memory": o.beta3.value if o.uses("beta3") else mx.sqrt(beta2.value),
            "first": o.count == 1,
        }

    @staticmethod
    def _estimator_inputs(g: mx.array, p: mx.array, s: Slots, o: Values) -> tuple[mx.array, Slots]:
        """The gradient, and the new slots that `d` is estimated from."""
        g = g if o.decoupled_weight_decay else with_l2(g, p, o)
        return g, {"s": o.memory * s["s"] + o.s_gain * g, "p0": mx.where(o.first, p, s["p0"])}

    @classmethod
    def measure(cls, g: mx.array, p: mx.array, s: Slots, o: Values) -> dict[str, mx.array]:
        g, new = cls._estimator_inputs(g, p, s, o)
        return {
            "progress": mx.sum(o.progress_gain * g * (new["p0"] - p)),
            "denominator": mx.sum(mx.abs(new["s"])),
        }

    @classmethod
    def conclude(cls, totals: Mapping[str, mx.array], o: Values) -> dict[str, Any]:
        numerator = o.memory * o.numerator + totals["progress"]
        denominator = totals["denominator"]
        estimate = mx.where(denominator > 0, o.d_coef * numerator / denominator, 0.0)
        d = d_max = mx.maximum(mx.maximum(o.d_max, o.d), estimate)
        if o.uses("growth_rate"):
            d = mx.where(o.d == o.d0, d_max, mx.minimum(d_max, o.d * o.growth_rate))
        return {"d": d, "d_max": d_max, "numerator": numerator, "eps": d * o.eps}

    @classmethod
    def rule(cls, g: mx.array, p: mx.array, s: Slots, o: Values) -> Outcome:
        g, new = cls._estimator_inputs(g, p, s, o)
        m = new["m"] = o.betas[0].value * s["m"] + o.m_gain * g
        v = new["v"] = o.betas[1].value * s["v"] + o.v_gain * mx.square(g)
        descent = o.step_size * m / (mx.sqrt(v) + o.eps)
        return with_decay(descent, p, o) if o.decoupled_weight_decay else -descent, new
