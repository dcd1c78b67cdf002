import numpy as np

from reference import CAUTIOUS_DECAY, careful, decaying, reference


@reference(
    {"lr": 0.01},
    {},
    {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1, "momentum_decay": 0.5},
    {"lr": 0.01, "weight_decay": 0.1, "decoupled_weight_decay": True, "cautious": True},
    {"lr": 0.01, "decoupled_weight_decay": True} | CAUTIOUS_DECAY,
)
def NAdam(
    p,
    g,
    s,
    t,
    lr=2e-3,
    betas=(0.9, 0.999),
    eps=1e-8,
    weight_decay=0,
    momentum_decay=4e-3,
    decoupled_weight_decay=False,
    cautious=False,
    cautious_decay=False,
):
    if not decoupled_weight_decay:
        g, weight_decay = g + weight_decay * p, 0
    mu = betas[0] * (1 - 0.5 * 0.96 ** (np.arange(1, t + 2) * momentum_decay))
    s["m"] = betas[0] * s["m"] + (1 - betas[0]) * g
    s["v"] = betas[1] * s["v"] + (1 - betas[1]) * g**2
    u = mu[-1] * s["m"] / (1 - mu.prod()) + (1 - mu[-2]) * g / (1 - mu[:-1].prod())
    u = careful(u, g, cautious) / (np.sqrt(s["v"] / (1 - betas[1] ** t)) + eps)
    return p - lr * (u + weight_decay * decaying(p, u, cautious_decay))


@reference({"lr": 0.01, "t0": 4}, {}, {"lr": 0.1, "lambd": 0.2, "alpha": 0.5, "weight_decay": 0.1})
def ASGD(p, g, s, t, lr=1e-2, lambd=1e-4, alpha=0.75, t0=1e6, weight_decay=0):
    eta = lr / (1 + lambd * lr * (t - 1)) ** alpha
    return p * (1 - lambd * eta) - eta * (g + weight_decay * p)


@reference({"lr": 0.01}, {"lr": 0.02, "etas": (0.3, 1.5), "step_sizes": (0.005, 0.04)})
def Rprop(p, g, s, t, lr=1e-2, etas=(0.5, 1.2), step_sizes=(1e-6, 50)):
    product = g * s["g"]
    factor = np.select([product < 0, product > 0], etas, 1.0)
    s["size"] = np.clip((lr if t == 1 else s["size"]) * factor, *step_sizes)
    s["g"] = g * (product >= 0)
    return p - s["size"] * np.sign(s["g"])


@reference({"lr": 0.01}, {"betas": (0.8, 0.9), "eps": 0.1})
def SparseAdam(p, g, s, t, lr=1e-3, betas=(0.9, 0.999), eps=1e-8):
    rows, g = np.atleast_1d(p).copy(), np.atleast_1d(g)
    for i in range(len(rows)):
        if g[i].any():
            m = s["m", i] = betas[0] * s["m", i] + (1 - betas[0]) * g[i]
            v = s["v", i] = betas[1] * s["v", i] + (1 - betas[1]) * g[i] ** 2
            rows[i] -= lr * np.sqrt(1 - betas[1] ** t) / (1 - betas[0] ** t) * m / (v**0.5 + eps)
    return rows.reshape(np.shape(p))
