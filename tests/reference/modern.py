import numpy as np

from reference import CAUTIOUS_DECAY, careful, decaying, reference
from reference.classic import LR, moments

AVERAGING = {"weight_decay": 0.1, "warmup_steps": 7, "r": 1.0, "weight_lr_power": 1.5}


def three_sequences(
    y, u, s, t, lr, beta, weight_decay=0, warmup_steps=0, r=0, weight_lr_power=2,
    cautious_decay=False,
):  # fmt: skip
    """As the paper writes it, with `x` and `z` both kept."""
    if t == 1:
        s["x"] = s["z"] = y
    lr *= min(1, t / max(warmup_steps, 1))
    weight = t**r * lr**weight_lr_power
    s["weights"] += weight
    s["z"] = s["z"] - lr * (u + weight_decay * decaying(y, u, cautious_decay))
    s["x"] = s["x"] + weight / s["weights"] * (s["z"] - s["x"])
    return (1 - beta) * s["z"] + beta * s["x"]


@reference(LR, LR | AVERAGING | {"momentum": 0.7}, LR | {"momentum": 0.0}, LR | CAUTIOUS_DECAY)
def ScheduleFreeSgd(p, g, s, t, lr, momentum=0.9, **averaging):
    return three_sequences(p, g, s, t, lr, momentum, **averaging)


@reference(LR, LR | AVERAGING | {"betas": (0.8, 0.9), "eps": 1e-3}, LR | CAUTIOUS_DECAY)
def ScheduleFreeAdamW(p, g, s, t, lr, betas=(0.9, 0.999), eps=1e-8, **averaging):
    v = moments(g, s, betas)[1] / (1 - betas[1] ** t)
    return three_sequences(p, g / (np.sqrt(v) + eps), s, t, lr, betas[0], **averaging)


@reference(
    LR,
    LR | {"betas": (0.8, 0.9, 0.99), "alpha": 2.0, "eps": 1e-3, "weight_decay": 0.1},
    LR | {"alpha_warmup": 20, "beta3_warmup": 30, "betas": (0.5, 0.9, 0.98), "cautious": True},
    LR | CAUTIOUS_DECAY,
)
def AdEMAMix(
    p, g, s, t, lr, betas=(0.9, 0.999, 0.9999), alpha=5, eps=1e-8, weight_decay=0,
    alpha_warmup=0, beta3_warmup=0, cautious=False, cautious_decay=False,
):  # fmt: skip
    m, v = moments(g, s, betas)
    beta3 = betas[2]
    if t < beta3_warmup:
        half_lives = np.log(0.5) / np.log([betas[0], beta3])
        beta3 = 0.5 ** (1 / np.interp(t, [0, beta3_warmup], half_lives))
    if t < alpha_warmup:
        alpha *= t / alpha_warmup
    s["slow"] = beta3 * s["slow"] + (1 - beta3) * g
    mixed = careful(m / (1 - betas[0] ** t) + alpha * s["slow"], g, cautious)
    u = mixed / (np.sqrt(v / (1 - betas[1] ** t)) + eps)
    return p - lr * (u + weight_decay * decaying(p, u, cautious_decay))


@reference(
    LR,
    LR | {"betas": (0.8, 0.9), "eps": 1e-2, "weight_decay": 0.3, "cautious": True},
    LR | {"weight_decay": 0.0, "bias_correction": False},
    LR | CAUTIOUS_DECAY,
)
def LAMB(
    p, g, s, t, lr, betas=(0.9, 0.999), eps=1e-6, weight_decay=0.01, bias_correction=True,
    cautious=False, cautious_decay=False,
):  # fmt: skip
    m, v = moments(g, s, betas)
    if bias_correction:
        m, v = m / (1 - betas[0] ** t), v / (1 - betas[1] ** t)
    u = careful(m, g, cautious) / (np.sqrt(v) + eps)
    u = u + weight_decay * decaying(p, u, cautious_decay)
    norms = np.linalg.norm(np.ravel(p)), np.linalg.norm(np.ravel(u))
    return p - lr * u * (norms[0] / norms[1] if all(norms) else 1)


# The table's gradients pull one way for ever, so only a limit keeps `d` in bounds. And a first step
# of the default `d0` is a few float32 units of these weights, which no float64 run can follow.
@reference(
    {"lr": 1.0, "d0": 3e-3, "growth_rate": 1.02},
    {"lr": 0.5, "d0": 1e-2, "d_coef": 0.1, "betas": (0.8, 0.9), "beta3": 0.8, "weight_decay": 0.1},
    {"lr": 0.5, "d0": 1e-2, "growth_rate": 1.05, "eps": 1e-2, "weight_decay": 0.1}
    | {"decoupled_weight_decay": False, "bias_correction": True, "safeguard_warmup": True},
    {"lr": 1.0, "d0": 3e-3, "growth_rate": 1.02} | CAUTIOUS_DECAY,
    whole_tree=True,
)
def Prodigy(
    ps, gs, s, t, lr, betas=(0.9, 0.999), beta3=None, eps=1e-8, weight_decay=0,
    decoupled_weight_decay=True, bias_correction=False, safeguard_warmup=False, d0=1e-6,
    d_coef=1, growth_rate=np.inf, cautious_decay=False,
):  # fmt: skip
    p, g = (np.concatenate([tree[key].ravel() for key in ps]) for tree in (ps, gs))
    if t == 1:
        s["p0"], s["d"], s["largest"] = p, d0, d0
    d, beta3 = s["d"], np.sqrt(betas[1]) if beta3 is None else beta3
    if bias_correction:
        lr *= np.sqrt(1 - betas[1] ** t) / (1 - betas[0] ** t)
    if not decoupled_weight_decay:
        g, weight_decay = g + weight_decay * p, 0
    m, v = moments(d * g, s, betas)
    s["r"] = beta3 * s["r"] + (1 - beta3) * lr * d**2 * g @ (s["p0"] - p)
    s["s"] = beta3 * s["s"] + (1 - beta3) * (1 if safeguard_warmup else lr) * d**2 * g
    s["largest"] = max(s["largest"], d_coef * s["r"] / np.abs(s["s"]).sum())
    s["d"] = s["largest"] if d == d0 else min(s["largest"], d * growth_rate)
    p = p - lr * d * (
        m / (np.sqrt(v) + s["d"] * eps) + weight_decay * decaying(p, m, cautious_decay)
    )
    parts = np.split(p, np.cumsum([old.size for old in ps.values()]))
    return {key: part.reshape(ps[key].shape) for key, part in zip(ps, parts)}


# Eigenvectors are unique, up to signs that cancel, while a Gram matrix lacks at most one rank. That
# holds for every axis of the table's tensors but the vector's, which the last limit leaves out.
@reference(
    LR,
    LR | {"betas": (0.8, 0.9), "shampoo_beta": 0.7, "eps": 1e-3, "precondition_frequency": 3},
    LR
    | {"max_precond_dim": 3, "precondition_1d": True, "precondition_frequency": 1}
    | {"weight_decay": 0.5, "bias_correction": False},
    LR | CAUTIOUS_DECAY,
)
def SOAP(
    p, g, s, t, lr, betas=(0.95, 0.95), shampoo_beta=None, eps=1e-8, weight_decay=0.01,
    precondition_frequency=10, max_precond_dim=10_000, precondition_1d=False, bias_correction=True,
    cautious_decay=False,
):  # fmt: skip
    rotates = p.ndim > 1 or precondition_1d
    axes = [axis for axis, n in enumerate(p.shape) if rotates and n <= max_precond_dim]
    k = t - 1
    if k > 0:
        rotation = np.eye(1)  # of the flattened tensor
        for axis, n in enumerate(p.shape):
            rotation = np.kron(rotation, s["Q", axis] if axis in axes else np.eye(n))
        s["m"] = betas[0] * s["m"] + (1 - betas[0]) * g.ravel()
        s["v"] = betas[1] * s["v"] + (1 - betas[1]) * (g.ravel() @ rotation).reshape(p.shape) ** 2
        u = rotation @ (s["m"] @ rotation / (np.sqrt(np.ravel(s["v"])) + eps))
        if bias_correction:
            u = u * np.sqrt(1 - betas[1] ** k) / (1 - betas[0] ** k)
        u = u.reshape(p.shape)
        p = (p - lr * u) * (1 - lr * weight_decay * (decaying(p, u, cautious_decay) == p))
    beta = betas[1] if shampoo_beta is None else shampoo_beta
    for axis in axes:
        others = [other for other in range(p.ndim) if other != axis]
        gram = s["L", axis] = beta * s["L", axis] + (1 - beta) * np.tensordot(g, g, (others,) * 2)
        if k == 0:
            s["Q", axis] = np.linalg.svd(gram)[0]
        elif k % precondition_frequency == 0:
            order = np.argsort(-np.diag(s["Q", axis].T @ gram @ s["Q", axis]))
            s["v"] = np.take(s["v"], order, axis)
            s["Q", axis] = np.linalg.qr(gram @ s["Q", axis][:, order])[0]
    return p
