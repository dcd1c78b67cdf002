import math
from collections.abc import Mapping
from dataclasses import KW_ONLY
from functools import partial
from typing import Annotated, Any, Literal

import mlx.core as mx

from mlx_optim.core.terms import DecoupledDecay
from mlx_optim.errors import BuildError
from mlx_optim.optimizers import newton_schulz
from mlx_optim.optimizers.newton_schulz import MATRIX, ORIGINAL, Coefficients, is_table, margin
from mlx_optim.options import checks
from mlx_optim.rules import *


def _dtype_name(name: str, value: Any) -> str:
    return checks.Choice(("float32", "bfloat16", "float16"))(name, str(value).rpartition(".")[2])


class Muon(DecoupledDecay, MomentumOptimizer):
    """Momentum, orthogonalised by Newton-Schulz iterations (Jordan et al. 2024).

        v = μ·v + (1 − μ)·g
        u = μ·v + (1 − μ)·g with Nesterov, else v
        p = p·(1 − lr·weight_decay) − lr·√max(1, rows/columns)·orthogonalise(u / ‖u‖)

    A tensor is viewed as a matrix with one row for each index of axis 0. Vectors get the plain
    momentum step; `muon_with_adamw` gives them, and the embeddings, to AdamW instead.

    Args:
        ns_steps: The number of iterations.
        decoupled_weight_decay: If false, the decay is an L2 penalty in the gradient, as in MLX.
        scale_by: Whether rows and columns are those of the "matrix", or as in MLX the
            "last_axes" of the tensor; they differ for convolutions. With "adamw_rms" the factor
            is `0.2·√max(rows, columns)` instead, so that AdamW's learning rate carries over.
        batch_axes: The number of leading axes that index separate matrices, as in stacked experts.
            Two axes are always left for the matrix.
        ns_coefficients: The iteration's `(a, b, c)`, a list with one for each step, or
            "polar_express".
        ns_dtype: The dtype of the iterations: "float32", or for a GPU "bfloat16" or "float16".
        eps: The smallest divisor of `u`. At 0 the gradient's scale does not matter.
    """

    _MULTIPLIES_MATRICES = True

    lr: NonNegative
    momentum: Beta = 0.95
    weight_decay: Strength = 0.01
    nesterov: bool = True
    ns_steps: int = 5
    decoupled_weight_decay: bool = True
    scale_by: Literal["matrix", "last_axes", "adamw_rms"] = "matrix"
    _: KW_ONLY
    batch_axes: int = 0
    ns_coefficients: Coefficients = ORIGINAL
    ns_dtype: Annotated[str | mx.Dtype, _dtype_name] = "float32"
    eps: Strength = 0.0

    @classmethod
    def validate(cls, options: Mapping[str, Any]) -> None:
        super().validate(options)
        table, steps = options["ns_coefficients"], options["ns_steps"]
        if is_table(table) and len(table) > steps:
            raise BuildError(f"ns_coefficients has {len(table)} triples, but ns_steps is {steps}.")

    @classmethod
    def slots(cls, shape: Shape, o: Values) -> dict[str, Slot]:
        return {"v": Slot.signed(shape)}

    @classmethod
    def rule(cls, g: mx.array, p: mx.array, s: Slots, o: Values) -> Outcome:
        g = g if o.decoupled_weight_decay else with_l2(g, p, o)
        v = o.momentum.average(s["v"], g)
        u = o.momentum.average(v, g) if o.nesterov else v
        slots: Slots = {}
        if u.ndim < 2:
            descent = o.lr * cautious(u, g, o)
        else:
            view = _as_matrices(p.shape, o)
            u, slots = cls._direction(u.reshape(view), s, o)
            if o.cautious:
                in_one, g = partial(cautious, o=o), g.reshape(view)
                u = in_one(u, g) if u.ndim == 2 else mx.vmap(in_one)(u, g)
            descent = boundary(o.lr * boundary(mx.array(_scale(p.shape, o)))) * u.reshape(p.shape)
        change = with_decay(descent, p, o) if o.decoupled_weight_decay else -descent
        return change, {"v": v} | slots

    @classmethod
    def _direction(cls, u: mx.array, s: Slots, o: Values) -> Outcome:
        x = cls._normalised(u, o).astype(getattr(mx, o.ns_dtype))
        steps = newton_schulz.for_each_step(o.ns_coefficients, o.ns_steps)
        return newton_schulz.iterate(x, steps).astype(mx.float32), {}

    @classmethod
    def _normalised(cls, u: mx.array, o: Values) -> mx.array:
        floor = o.eps if o.uses("eps") else None
        return newton_schulz.normalise(u, margin(o.ns_coefficients), floor)


class NorMuon(Muon):
    """Muon with its step evened out over the neurons (Li et al. 2025, arXiv 2510.05491).

        O = orthogonalise(u / ‖u‖), as in `Muon`
        mean_square = β₂·mean_square + (1 − β₂)·mean(O²), for each row
        O = O / √max(mean_square, 1e-10), rescaled to the norm that it had

    A wide matrix has a `mean_square` for each column instead. The other options are `Muon`'s.
    """

    _: KW_ONLY
    beta2: Beta = 0.95

    @classmethod
    def slots(cls, shape: Shape, o: Values) -> dict[str, Slot]:
        if len(shape) < 2:
            return super().slots(shape, o)
        *stack, rows, columns = _as_matrices(shape, o)
        return super().slots(shape, o) | {"mean_square": Slot.exact((*stack, max(rows, columns)))}

    @classmethod
    def _direction(cls, u: mx.array, s: Slots, o: Values) -> Outcome:
        u, _ = super()._direction(u, s, o)
        axis = -1 if u.shape[-2] >= u.shape[-1] else -2
        latest = mx.mean(mx.square(u), axis, keepdims=True)
        mean_square = o.beta2.average(mx.expand_dims(s["mean_square"], axis), latest)
        floored = mx.maximum(mean_square, 1e-10)
        # Both norms follow from the means, with no further pass over the matrix.
        before, after = (mx.sum(x, MATRIX, keepdims=True) for x in (latest, latest / floored))
        gain = mx.sqrt(mx.where(after > 0, before / after, 0.0) / floored)
        return u * boundary(gain), {"mean_square": mean_square.squeeze(axis)}


def _as_matrices(shape: Shape, o: Values) -> Shape:
    """`(rows, columns)`, or `(matrices, rows, columns)` for a stack."""
    axes = min(o.batch_axes, len(shape) - 2)
    matrix = (shape[axes], math.prod(shape[axes + 1 :]))
    return (math.prod(shape[:axes]), *matrix) if axes else matrix


def _scale(shape: Shape, o: Values) -> float:
    rows, columns = (shape if o.scale_by == "last_axes" else _as_matrices(shape, o))[-2:]
    if o.scale_by == "adamw_rms":
        return 0.2 * math.sqrt(max(rows, columns))
    return math.sqrt(max(1, rows / columns))
