from dataclasses import KW_ONLY
from typing import ClassVar

import mlx.core as mx

from mlx_optim.core.terms import DecoupledDecay
from mlx_optim.rules import *


class ScheduleFree(DecoupledDecay, AveragingOptimizer):
    """The averaging that `ScheduleFreeSgd` describes. A subclass supplies the step direction."""

    ELEMENTWISE = True
    RUNNING: ClassVar = {"lr_max": 0.0, "weight_sum": 0.0}

    _: KW_ONLY
    warmup_steps: int = 0
    r: NonNegative = 0.0
    weight_lr_power: NonNegative = 2.0

    @classmethod
    def slots(cls, shape: Shape, o: Values) -> dict[str, Slot]:
        # Always float32: the slot sums over the whole run, so rounding errors would add up.
        return {"lead": Slot.exact(shape)}

    @classmethod
    def coefficients(cls, t: mx.array, o: Values) -> dict[str, mx.array]:
        lr = o.lr * mx.minimum(t / o.warmup_steps, 1) if o.warmup_steps else o.lr
        lr_max = mx.maximum(o.lr_max, lr)
        weight = t**o.r * lr_max**o.weight_lr_power
        weight_sum = o.weight_sum + weight
        c, beta = mx.where(weight_sum > 0, weight / weight_sum, 0.0), _beta(o)
        return {
            "step_size": lr,
            "decay": lr * o.weight_decay,
            # Δx = c·(lead + Δz) is multiplied out, so that the graph fuses into one kernel.
            "z_gain": beta.complement + beta.value * c,
            "lead_gain": beta.value * c,
            "lead_decay": 1 - c,
            "lr_max": lr_max,
            "weight_sum": weight_sum,
        }

    @classmethod
    def _step_from_descent(cls, descent: mx.array, p: mx.array, s: Slots, o: Values) -> Outcome:
        """The change of `y` and the new lead, for `z = z − descent − decay·y`."""
        z_change = with_decay(descent, p, o)
        change = o.z_gain * z_change + o.lead_gain * s["lead"]
        return change, {"lead": o.lead_decay * (s["lead"] + z_change)}

    @classmethod
    def average(cls, p: mx.array, s: Slots, o: Values) -> mx.array:
        return p - _beta(o).complement * s["lead"]


class ScheduleFreeSgd(ScheduleFree):
    """SGD with averaging instead of learning rate decay (Defazio et al. 2024, arXiv 2405.15682).

        z = z − lr·(g + weight_decay·y)
        x = x + c·(z − x)
        y = (1 − β)·z + β·x

    β is `momentum`, and `c` is this update's share of all the weights
    `tʳ·(largest lr so far)^weight_lr_power`. The model holds `y`, where gradients are taken.
    Evaluate and export the average `x`, from `averaged` or `averaged_parameters`.

    Only `lead = z − x` is stored, so changing the weights from outside also shifts `x` and `z`.

    Args:
        warmup_steps: Multiply `lr` by `min(1, t / warmup_steps)`.
        r: Above 0, later updates weigh more in the average.
        weight_lr_power: Above 0, the warm-up weighs less in the average.
    """

    lr: NonNegative = 1.0
    momentum: Beta = 0.9
    weight_decay: Strength = 0.0

    @classmethod
    def rule(cls, g: mx.array, p: mx.array, s: Slots, o: Values) -> Outcome:
        return cls._step_from_descent(o.step_size * g, p, s, o)


class ScheduleFreeAdamW(ScheduleFree):
    """AdamW with averaging instead of learning rate decay.

        v = β₂·v + (1 − β₂)·g²
        u = g / (√(v / (1 − β₂ᵗ)) + ε)

    The rest, and the other options, are `ScheduleFreeSgd`'s, with `u` for `g` and β₁ for β.
    """

    lr: NonNegative = 0.0025
    betas: Betas = (0.9, 0.999)
    eps: NonNegative = 1e-8
    weight_decay: Strength = 0.0

    @classmethod
    def slots(cls, shape: Shape, o: Values) -> dict[str, Slot]:
        return super().slots(shape, o) | {"v": Slot.non_negative(shape)}

    @classmethod
    def coefficients(cls, t: mx.array, o: Values) -> dict[str, mx.array]:
        shared, root = super().coefficients(t, o), mx.sqrt(o.betas[1].bias(t))
        return shared | {"step_size": shared["step_size"] * root, "eps": o.eps * root}

    @classmethod
    def rule(cls, g: mx.array, p: mx.array, s: Slots, o: Values) -> Outcome:
        v = o.betas[1].average(s["v"], mx.square(g))
        change, slots = cls._step_from_descent(o.step_size * g / (mx.sqrt(v) + o.eps), p, s, o)
        return change, {"v": v} | slots


def _beta(o: Values) -> Decay:
    beta: Decay = o.momentum if hasattr(o, "momentum") else o.betas[0]
    return beta
