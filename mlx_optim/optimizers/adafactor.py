from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import mlx.core as mx

from mlx_optim.core.terms import DecoupledDecay, where_decaying
from mlx_optim.errors import AdafactorBuildError
from mlx_optim.options.types import NonNegativePair, NonPositive
from mlx_optim.rules import *
from mlx_optim.state.store import Commit
from mlx_optim.storage.snapshot import Snapshot

_FACTORS = ("exp_avg_sq_row", "exp_avg_sq_col")


class Adafactor(DecoupledDecay):
    """Keeps a matrix's second moment as one row and one column (Shazeer and Stern 2018,
    arXiv 1804.04235).

        β = 1 − t^decay_rate;  row, col = β-averages of the means of g² + eps[0]
        u = g / √(row ⊗ col / mean(row))
        u = a·u / max(1, rms(u) / clip_threshold)
        p = p·(1 − a·weight_decay) − u

    A tensor of more axes is factored over its two largest.

    Args:
        lr: The step size `a`. It needs `relative_step=False`.
        beta1: If given, `u` is replaced by its own running average.
        scale_parameter: Multiply `a` by `max(eps[1], rms(p))`.
        relative_step: Use `a = min(0.01, 1/√t)`.
        warmup_init: With `relative_step`, use `1e-6·t` in place of 0.01.
    """

    BUILD_ERROR = AdafactorBuildError

    lr: NonNegative | None = None
    eps: NonNegativePair = (1e-30, 1e-3)
    clip_threshold: Positive = 1.0
    decay_rate: NonPositive = -0.8
    beta1: Beta | None = None
    weight_decay: Strength = 0.0
    scale_parameter: bool = True
    relative_step: bool = True
    warmup_init: bool = False

    @classmethod
    def validate(cls, options: Mapping[str, Any]) -> None:
        if options["lr"] is None and not options["relative_step"]:
            raise AdafactorBuildError("lr is None, but relative_step=False needs one in [0, inf).")
        if options["lr"] is not None and options["relative_step"]:
            raise AdafactorBuildError(
                "Adafactor computes its own step size, and would ignore a learning rate. To give "
                "it one, pass relative_step=False, and usually scale_parameter=False too."
            )
        if options["warmup_init"] and not options["relative_step"]:
            raise AdafactorBuildError(
                "warmup_init needs relative_step=True. To warm up your own lr, make it a schedule."
            )

    def _prepare(self, snapshot: Snapshot) -> list[Commit]:
        """A file may hold an option that its run ignored, and that `validate` would refuse."""
        ignored = "lr" if snapshot.options.get("relative_step") else "warmup_init"
        options = {name: value for name, value in snapshot.options.items() if name != ignored}
        return super()._prepare(replace(snapshot, options=options))

    @classmethod
    def _factored_axes(cls, shape: Shape) -> tuple[int, int]:
        """The two largest axes, in order. Among equal ones, the last."""
        first, second = sorted(sorted(range(len(shape)), key=shape.__getitem__)[-2:])
        return first, second

    @classmethod
    def _axes(cls, shape: Shape, o: Values) -> tuple[int, int]:
        return last_axes(shape) if hasattr(o, "has_last_axes") else cls._factored_axes(shape)

    @classmethod
    def _flags_for(cls, shape: Shape, stored: Slots) -> dict[str, Any]:
        """Factors over the last two axes, as other libraries and version 0.1 save, are kept."""
        shapes = [stored[name].shape for name in _FACTORS if name in stored]
        is_last = len(shape) > 2 and shapes == _factor_shapes(shape, last_axes(shape))
        return {"has_last_axes": True} if is_last else {}

    @classmethod
    def slots(cls, shape: Shape, o: Values) -> dict[str, Slot]:
        slots = {"exp_avg_sq": Slot.non_negative(shape)}
        if len(shape) >= 2:
            slots = dict(zip(_FACTORS, map(Slot.exact, _factor_shapes(shape, cls._axes(shape, o)))))
        return slots | ({"exp_avg": Slot.signed(shape)} if o.uses("beta1") else {})

    @classmethod
    def coefficients(cls, t: mx.array, o: Values) -> dict[str, Any]:
        newest = t**o.decay_rate
        coefficients: dict[str, Any] = {"beta2": Decay(1 - newest, newest)}
        if o.relative_step:
            ceiling = 1e-6 * t if o.warmup_init else 1e-2
            coefficients["lr"] = mx.minimum(ceiling, mx.rsqrt(t)) * o.lr_scale
        return coefficients

    @classmethod
    def rule(cls, g: mx.array, p: mx.array, s: Slots, o: Values) -> Outcome:
        squares = mx.square(g)
        new: Slots = {}
        if g.ndim >= 2:
            down, across = cls._axes(g.shape, o)
            row = o.beta2.average(s["exp_avg_sq_row"], mx.mean(squares, across) + o.eps[0])
            col = o.beta2.average(s["exp_avg_sq_col"], mx.mean(squares, down) + o.eps[0])
            new |= {"exp_avg_sq_row": row, "exp_avg_sq_col": col}
            # Roots first: row / mean(row) itself can underflow to zero.
            by_row = mx.rsqrt(row) * mx.sqrt(mx.mean(row, down, keepdims=True))
            u = g * mx.expand_dims(by_row, across) * mx.expand_dims(mx.rsqrt(col), down)
        else:
            new["exp_avg_sq"] = o.beta2.average(s["exp_avg_sq"], squares + o.eps[0])
            u = g * mx.rsqrt(new["exp_avg_sq"])

        a = o.lr * mx.maximum(o.eps[1], _rms(p)) if o.scale_parameter else o.lr
        u = u * boundary(a / mx.maximum(1.0, _rms(u) / o.clip_threshold))
        if o.uses("beta1"):
            u = new["exp_avg"] = o.beta1.average(s["exp_avg"], u)
        if o.uses("weight_decay"):
            u = u + boundary(a * o.weight_decay) * where_decaying(p, u, p, o)
        return -u, new


def last_axes(shape: Shape) -> tuple[int, int]:
    return len(shape) - 2, len(shape) - 1


def _factor_shapes(shape: Shape, axes: tuple[int, int]) -> list[Shape]:
    return [shape[:axis] + shape[axis + 1 :] for axis in reversed(axes)]


def _rms(x: mx.array) -> mx.array:
    return mx.sqrt(mx.mean(mx.square(x)))
