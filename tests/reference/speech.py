import numpy as np

from reference import CAUTIOUS_DECAY, careful, decaying, reference
from reference.classic import LR, moments


@reference(
    LR,
    LR | {"betas": (0.8, 0.9), "eps": 1e-2, "weight_decay": 0.1, "degenerated_to_sgd": False},
    LR | {"betas": (0.0, 0.7), "cautious": True},
    LR | {"betas": (0.9, 0.0)},
    LR | CAUTIOUS_DECAY,
)
def RAdam(
    p,
    g,
    s,
    t,
    lr=1e-3,
    betas=(0.9, 0.999),
    eps=1e-8,
    weight_decay=0,
    degenerated_to_sgd=True,
    cautious=False,
    cautious_decay=False,
):
    m, v = moments(g, s, betas)
    m, b = careful(m, g, cautious), betas[1]
    top = 2 / (1 - b) - 1
    rho = top - 2 * t * b**t / (1 - b**t)
    if rho >= 5:
        r = np.sqrt((1 - b**t) * (rho - 4) * (rho - 2) * top / ((top - 4) * (top - 2) * rho))
        m = r * m / (np.sqrt(v) + eps)
    elif not degenerated_to_sgd:
        return p
    return p - lr * weight_decay * decaying(p, m, cautious_decay) - lr * m / (1 - betas[0] ** t)


@reference(
    LR,
    LR | {"delta": 1.2, "weight_decay": 0.3, "wd_ratio": 0.2, "nesterov": True, "cautious": True},
    LR | CAUTIOUS_DECAY | {"delta": 1.2},
)
def AdamP(
    p, g, s, t, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, delta=0.1, wd_ratio=0.1,
    nesterov=False, cautious=False, cautious_decay=False,
):  # fmt: skip
    m, v = moments(g, s, betas)
    if nesterov:
        m = betas[0] * m + (1 - betas[0]) * g
    u = careful(m, g, cautious) / (np.sqrt(v / (1 - betas[1] ** t)) + eps)
    for rows in (len(p), 1) if p.ndim >= 2 else ():
        pv, gv, uv = (x.reshape(rows, -1) for x in (p, g, u))
        p_unit, g_unit = (x / (np.linalg.norm(x, axis=1, keepdims=True) + eps) for x in (pv, gv))
        if abs((p_unit * g_unit).sum(1)).max() < delta / np.sqrt(pv.shape[1]):
            u = (uv - p_unit * (p_unit * uv).sum(1, keepdims=True)).reshape(p.shape)
            weight_decay *= wd_ratio
            break
    return p - lr * weight_decay * decaying(p, u, cautious_decay) - lr * u / (1 - betas[0] ** t)


@reference(
    LR,
    LR
    | {
        "betas": (0.8, 0.6),
        "weight_decay": 0.1,
        "grad_averaging": True,
        "amsgrad": True,
        "cautious": True,
    },
)
def Novograd(
    p, g, s, t, lr=1e-3, betas=(0.95, 0), eps=1e-8, weight_decay=0, grad_averaging=False,
    amsgrad=False, cautious=False,
):  # fmt: skip
    size = np.sum(g**2)
    s["v"] = size if s["v"] == 0 else betas[1] * s["v"] + (1 - betas[1]) * size
    s["top"] = max(s["top"], s["v"])
    u = g / (np.sqrt(s["top"] if amsgrad else s["v"]) + eps) + weight_decay * p
    s["m"] = betas[0] * s["m"] + u * (1 - betas[0] if grad_averaging else 1)
    return p - lr * careful(s["m"], g, cautious)


# The samplers' references leave the noise out, and so do the tests that compare with them.


@reference(LR, LR | {"weight_decay": 0.5})
def SGLD(p, g, s, t, lr, weight_decay=0):
    return p - lr / 2 * (g + weight_decay * p)


@reference(LR, LR | {"weight_decay": 0.5, "alpha": 0.9, "eps": 0.1})
def PSGLD(p, g, s, t, lr, weight_decay=0, alpha=0.99, eps=1e-5):
    g = g + weight_decay * p
    s["v"] = alpha * s["v"] + (1 - alpha) * g**2
    return p - lr / 2 * g / (np.sqrt(s["v"]) + eps)
