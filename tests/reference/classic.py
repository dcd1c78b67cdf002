import numpy as np

from reference import CAUTIOUS_DECAY, careful, decaying, reference

LR = {"lr": 0.01}


def rms(x):
    return np.sqrt(np.mean(x**2))


@reference(
    LR | {"momentum": 0.9},
    LR,
    LR | {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1},
    LR | {"momentum": 0.8, "dampening": 0.3, "cautious": True},
)
def Sgd(p, g, s, t, lr, momentum=0, weight_decay=0, dampening=0, nesterov=False, cautious=False):
    g = g + weight_decay * p
    if momentum == 0:
        return p - lr * g
    s["v"] = momentum * s["v"] + (1 - dampening) * g
    return p - lr * careful(g + momentum * s["v"] if nesterov else s["v"], g, cautious)


@reference(
    LR, LR | {"alpha": 0.9, "epsilon": 1e-3, "weight_decay": 0.1, "momentum": 0.5, "centered": True}
)
def RmsProp(p, g, s, t, lr, alpha=0.99, epsilon=1e-8, weight_decay=0, momentum=0, centered=False):
    g = g + weight_decay * p
    s["v"] = alpha * s["v"] + (1 - alpha) * g**2
    s["mean"] = alpha * s["mean"] + (1 - alpha) * g
    s["b"] = momentum * s["b"] + g / (np.sqrt(s["v"] - centered * s["mean"] ** 2) + epsilon)
    return p - lr * s["b"]


@reference(
    LR, LR | {"eps": 0.1, "weight_decay": 0.1, "lr_decay": 0.05, "initial_accumulator_value": 2.0}
)
def AdaGrad(p, g, s, t, lr, eps=1e-8, weight_decay=0, lr_decay=0, initial_accumulator_value=0):
    g = g + weight_decay * p
    s["v"] = (initial_accumulator_value if t == 1 else s["v"]) + g**2
    return p - lr / (1 + (t - 1) * lr_decay) * g / (np.sqrt(s["v"]) + eps)


@reference({"lr": 1.0}, {"lr": 0.5, "rho": 0.8, "eps": 1e-4, "weight_decay": 0.1})
def AdaDelta(p, g, s, t, lr, rho=0.99, eps=1e-6, weight_decay=0):
    g = g + weight_decay * p
    s["v"] = rho * s["v"] + (1 - rho) * g**2
    d = g * np.sqrt(s["u"] + eps) / np.sqrt(s["v"] + eps)
    s["u"] = rho * s["u"] + (1 - rho) * d**2
    return p - lr * d


def moments(g, s, betas):
    s["m"] = betas[0] * s["m"] + (1 - betas[0]) * g
    s["v"] = betas[1] * s["v"] + (1 - betas[1]) * g**2
    return s["m"], s["v"]


def adam_direction(
    g, s, t, betas=(0.9, 0.999), eps=1e-8, bias_correction=False, amsgrad=False, cautious=False
):
    m, v = moments(g, s, betas)
    if amsgrad:
        v = s["top"] = np.maximum(s["top"], v)
    if bias_correction:
        m, v = m / (1 - betas[0] ** t), v / (1 - betas[1] ** t)
    return careful(m, g, cautious) / (np.sqrt(v) + eps)


OTHER_ADAM = LR | {"betas": (0.8, 0.9), "eps": 1e-2, "weight_decay": 0.1, "bias_correction": True}


@reference(LR, OTHER_ADAM | {"amsgrad": True}, LR | {"cautious": True})
def Adam(p, g, s, t, lr, weight_decay=0, **options):
    return p - lr * adam_direction(g + weight_decay * p, s, t, **options)


@reference(
    LR | {"bias_correction": True},
    LR,
    OTHER_ADAM | {"amsgrad": True, "cautious": True},
    LR | CAUTIOUS_DECAY,
)
def AdamW(p, g, s, t, lr, weight_decay=0.01, cautious_decay=False, **options):
    u = adam_direction(g, s, t, **options)
    return p - lr * (u + weight_decay * decaying(p, u, cautious_decay))


@reference(LR, OTHER_ADAM | {"cautious": True})
def Adamax(
    p,
    g,
    s,
    t,
    lr,
    betas=(0.9, 0.999),
    eps=1e-8,
    weight_decay=0,
    bias_correction=False,
    cautious=False,
):
    g = g + weight_decay * p
    s["m"] = betas[0] * s["m"] + (1 - betas[0]) * g
    s["v"] = np.maximum(betas[1] * s["v"], abs(g))
    m = s["m"] / (1 - betas[0] ** t) if bias_correction else s["m"]
    return p - lr * careful(m, g, cautious) / (s["v"] + eps)


@reference(
    LR,
    LR | {"betas": (0.8, 0.9), "weight_decay": 0.3, "cautious": True},
    LR | CAUTIOUS_DECAY | {"cautious": True},
)
def Lion(p, g, s, t, lr, betas=(0.9, 0.999), weight_decay=0, cautious=False, cautious_decay=False):
    c = betas[0] * s["m"] + (1 - betas[0]) * g
    s["m"] = betas[1] * s["m"] + (1 - betas[1]) * g
    u = careful(np.sign(c), g, cautious)
    return p - lr * (u + weight_decay * decaying(p, u, cautious_decay))


@reference(
    LR | {"relative_step": False},
    {},
    {"warmup_init": True, "scale_parameter": False},
    {
        "beta1": 0.9,
        "weight_decay": 0.1,
        "clip_threshold": 0.7,
        "decay_rate": -0.5,
        "eps": (1e-2, 1.0),
    },
    CAUTIOUS_DECAY | {"beta1": 0.9},
)
def Adafactor(
    p, g, s, t, lr=None, eps=(1e-30, 1e-3), clip_threshold=1, decay_rate=-0.8, beta1=None,
    weight_decay=0, scale_parameter=True, relative_step=True, warmup_init=False,
    cautious_decay=False,
):  # fmt: skip
    a = min(1e-6 * t if warmup_init else 1e-2, t**-0.5) if relative_step else lr
    if scale_parameter:
        a *= max(eps[1], rms(p))
    beta, squares = 1 - t**decay_rate, g**2 + eps[0]
    if p.ndim >= 2:
        i, j = np.argsort(p.shape, kind="stable")[-2:]  # the formula is symmetric in them
        s["row"] = beta * s["row"] + (1 - beta) * squares.mean(j, keepdims=True)
        s["col"] = beta * s["col"] + (1 - beta) * squares.mean(i, keepdims=True)
        v = s["row"] * s["col"] / s["row"].mean(i, keepdims=True)
    else:
        v = s["v"] = beta * s["v"] + (1 - beta) * squares
    u = g / np.sqrt(v)
    u = a * u / max(1, rms(u) / clip_threshold)
    if beta1 is not None:
        u = s["m"] = beta1 * s["m"] + (1 - beta1) * u
    return p - a * weight_decay * decaying(p, u, cautious_decay) - u
