import numpy as np

from reference import CAUTIOUS_DECAY, careful, decaying, reference
from reference.classic import LR

POLAR_EXPRESS = [
    (8.156554525, -22.483292926, 15.878769915),
    (4.042929935, -2.808917466, 0.500017845),
    (3.891667802, -2.772484153, 0.506064818),
    (3.285753658, -2.368129493, 0.464490242),
    (2.346541326, -1.709782838, 0.423235512),
]


def orthogonalised(u, ns_steps=5, ns_coefficients=(3.4445, -4.7750, 2.0315), eps=0):
    """The iteration acts on each singular value alone."""
    left, sigma, right = np.linalg.svd(u, full_matrices=False)
    norm = np.linalg.norm(sigma)
    if ns_coefficients == "polar_express":
        ns_coefficients, norm = POLAR_EXPRESS, 1.01 * norm
    sigma, table = sigma / (max(norm, eps) or 1), list(np.reshape(ns_coefficients, (-1, 3)))
    for a, b, c in (table + table[-1:] * ns_steps)[:ns_steps]:
        sigma = a * sigma + b * sigma**3 + c * sigma**5
    return left * sigma @ right


def muon_step(
    p, g, s, lr, adjust, momentum=0.95, weight_decay=0.01, nesterov=True,
    decoupled_weight_decay=True, scale_by="matrix", batch_axes=0, cautious=False,
    cautious_decay=False, **iteration,
):  # fmt: skip
    if not decoupled_weight_decay:
        g, weight_decay = g + weight_decay * p, 0
    s["v"] = momentum * s["v"] + (1 - momentum) * g
    u = np.array(momentum * s["v"] + (1 - momentum) * g if nesterov else s["v"])
    if p.ndim < 2:
        u = careful(u, g, cautious)
    for index in np.ndindex(p.shape[:-2][:batch_axes]) if p.ndim >= 2 else ():
        matrix = u[index].reshape(len(u[index]), -1)
        rows, columns = p.shape[-2:] if scale_by == "last_axes" else matrix.shape
        squared = 0.04 * max(rows, columns) if scale_by == "adamw_rms" else max(1, rows / columns)
        matrix = adjust(orthogonalised(matrix, **iteration), index)
        u[index] = squared**0.5 * careful(matrix.reshape(u[index].shape), g[index], cautious)
    return p - lr * (u + weight_decay * decaying(p, u, cautious_decay))


@reference(
    LR,
    LR | {"momentum": 0.8, "nesterov": False, "ns_steps": 3, "weight_decay": 0.2},
    LR | {"decoupled_weight_decay": False, "scale_by": "last_axes"},
    LR | {"batch_axes": 1, "scale_by": "adamw_rms", "cautious": True} | CAUTIOUS_DECAY,
    LR | {"batch_axes": 2, "ns_coefficients": "polar_express", "ns_steps": 7},
    LR | {"ns_coefficients": [(3, -3.2, 1.2), (1.5, -0.5, 0)], "ns_steps": 3, "eps": 2.0},
)
def Muon(p, g, s, t, lr, **options):
    return muon_step(p, g, s, lr, lambda matrix, _: matrix, **options)


# The first settings meet every precision, the guard, sharding and resume, so they hold the most.
@reference(
    LR
    | {"batch_axes": 1, "scale_by": "adamw_rms", "ns_coefficients": "polar_express", "eps": 1e-7}
    | CAUTIOUS_DECAY,
    LR,
    LR | {"beta2": 0.6, "nesterov": False, "batch_axes": 2, "cautious": True},
)
def NorMuon(p, g, s, t, lr, beta2=0.95, **options):
    def evened_out(matrix, index):
        latest = np.mean(matrix**2, axis=int(len(matrix) >= len(matrix.T)), keepdims=True)
        s[index] = beta2 * s[index] + (1 - beta2) * latest
        even = matrix / np.sqrt(np.maximum(s[index], 1e-10))
        return even * np.linalg.norm(matrix) / (np.linalg.norm(even) or 1)

    return muon_step(p, g, s, lr, evened_out, **options)
