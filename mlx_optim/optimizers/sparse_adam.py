import mlx.core as mx

from mlx_optim.rules import *


class SparseAdam(Optimizer):
    """Adam for embeddings, which leaves the rows that a batch did not use alone.

        p = p − lr·√(1 − β₂ᵗ)/(1 − β₁ᵗ) · m / (√v + ε)

    A row is one index of axis 0. MLX's gradients are dense, so a row whose gradient is all zero
    counts as absent: its weights and its moments stay as they are. All rows share one `t`.
    """

    lr: NonNegative = 1e-3
    betas: Betas = (0.9, 0.999)
    eps: NonNegative = 1e-8

    @classmethod
    def slots(cls, shape: Shape, o: Values) -> dict[str, Slot]:
        return {"m": Slot.signed(shape), "v": Slot.non_negative(shape)}

    @classmethod
    def coefficients(cls, t: mx.array, o: Values) -> dict[str, mx.array]:
        return {"step_size": o.lr * mx.sqrt(o.betas[1].bias(t)) / o.betas[0].bias(t)}

    @classmethod
    def rule(cls, g: mx.array, p: mx.array, s: Slots, o: Values) -> Outcome:
        present = mx.any(g, tuple(range(1, g.ndim)), keepdims=True) if g.ndim > 1 else g != 0
        m = mx.where(present, o.betas[0].average(s["m"], g), s["m"])
        v = mx.where(present, o.betas[1].average(s["v"], mx.square(g)), s["v"])
        return -mx.where(present, o.step_size * m / (mx.sqrt(v) + o.eps), 0.0), {"m": m, "v": v}
