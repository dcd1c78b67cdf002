import mlx.core as mx

from mlx_optim.rules import *


class ASGD(AveragingOptimizer):
    """SGD with an average of its iterates (Polyak and Juditsky 1992).

        η = lr / (1 + lambd·lr·(t − 1))^alpha
        p = p·(1 − lambd·η) − η·g
        average = average + (p − average) / max(1, t − 1 − t0)

    Evaluate and export the average, from `averaged` or `averaged_parameters`.

    Args:
        lambd: Decays both the learning rate and the weights.
        t0: The updates before averaging begins. Until then the average is the weight.
        weight_decay: An L2 penalty, added to the gradient.
    """

    ELEMENTWISE = True
    EXACT_WEIGHTS = True

    lr: NonNegative = 1e-2
    lambd: NonNegative = 1e-4
    alpha: NonNegative = 0.75
    t0: NonNegative = 1e6
    weight_decay: Strength = 0.0

    @classmethod
    def slots(cls, shape: Shape, o: Values) -> dict[str, Slot]:
        return {"average": Slot.exact(shape)}

    @classmethod
    def coefficients(cls, t: mx.array, o: Values) -> dict[str, mx.array]:
        eta = o.lr / (1 + o.lambd * o.lr * (t - 1)) ** o.alpha
        return {"eta": eta, "decay": o.lambd * eta, "share": 1 / mx.maximum(1, t - 1 - o.t0)}

    @classmethod
    def rule(cls, g: mx.array, p: mx.array, s: Slots, o: Values) -> Outcome:
        change = -(o.decay * p + o.eta * with_l2(g, p, o))
        return change, {"average": s["average"] + o.share * (p - s["average"] + change)}

    @classmethod
    def average(cls, p: mx.array, s: Slots, o: Values) -> mx.array:
        return mx.where(s["count"] > 0, s["average"], p)
