"""Samplers: their iterates are draws from the density proportional to exp(−loss)."""

import mlx.core as mx

from mlx_optim.rules import *


class SGLD(Optimizer):
    """Stochastic gradient Langevin dynamics (Welling and Teh 2011).

        p = p − lr/2·g + N(0, lr)

    The loss must be the negative log density of the whole data set, not a mean over a batch.

    Args:
        weight_decay: The precision of a Gaussian prior, added to the gradient.
    """

    RANDOM = True

    lr: NonNegative
    weight_decay: Strength = 0.0

    @classmethod
    def slots(cls, shape: Shape, o: Values) -> dict[str, Slot]:
        return {"key": Slot.random_key()}

    @classmethod
    def rule(cls, g: mx.array, p: mx.array, s: Slots, o: Values) -> Outcome:
        return _diffuse(with_l2(g, p, o), o.lr, s["key"])


class PSGLD(SGLD):
    """SGLD with RMSprop's preconditioner (Li et al. 2016, arXiv 1512.07666).

        v = α·v + (1 − α)·g²;  G = 1 / (√v + ε)
        p = p − lr/2·G·g + N(0, lr·G)

    As in the paper's experiments, the drift from the change of `G` is left out, so the samples
    are most accurate when α is near 1.
    """

    alpha: Fraction = 0.99
    eps: Positive = 1e-5

    @classmethod
    def slots(cls, shape: Shape, o: Values) -> dict[str, Slot]:
        return super().slots(shape, o) | {"v": Slot.non_negative(shape)}

    @classmethod
    def rule(cls, g: mx.array, p: mx.array, s: Slots, o: Values) -> Outcome:
        g = with_l2(g, p, o)
        v = o.alpha.average(s["v"], mx.square(g))
        change, slots = _diffuse(g, o.lr / (mx.sqrt(v) + o.eps), s["key"])
        return change, slots | {"v": v}


def _diffuse(g: mx.array, lr: mx.array, key: mx.array) -> Outcome:
    keys = mx.random.split(key)
    noise = mx.random.normal(g.shape, key=keys[1])
    return mx.sqrt(lr) * noise - 0.5 * lr * g, {"key": keys[0]}
