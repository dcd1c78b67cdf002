"""Writes `tests/data/pytorch.json`: what every `torch.optim` class does, in float64.

Run it with a Python that has PyTorch. `tests/registry/test_pytorch.py` replays it without.
"""

import json
from pathlib import Path

import torch

STEPS, RECORDED = 40, (1, 10, 40)
SHAPES = {"matrix": (4, 3), "vector": (3,)}
ADAM = {"lr": 0.01, "betas": [0.8, 0.9], "eps": 1e-3, "weight_decay": 0.1}
OPTIONS = {
    "Adadelta": [{"lr": 0.5, "rho": 0.8, "eps": 1e-4, "weight_decay": 0.1}],
    "Adafactor": [
        {"lr": 0.05, "beta2_decay": -0.5, "eps": [None, 2.0], "d": 1.2},
        {"lr": 0.3, "weight_decay": 0.5, "maximize": True},
        {"eps": [0.9, 1e-3]},
    ],
    "Adagrad": [
        {"lr": 0.1, "lr_decay": 0.05, "weight_decay": 0.1, "initial_accumulator_value": 2.0}
    ],
    "Adam": [
        ADAM,
        ADAM | {"amsgrad": True, "foreach": True, "maximize": True},
        ADAM | {"decoupled_weight_decay": True, "fused": False},
        {"decoupled_weight_decay": True},
    ],
    "AdamW": [ADAM | {"amsgrad": True, "capturable": False, "differentiable": False}],
    "Adamax": [ADAM | {"eps": 0.5}],
    "ASGD": [{"lr": 0.1, "lambd": 0.2, "alpha": 0.5, "t0": 5, "weight_decay": 0.1}],
    "Muon": [
        {"lr": 0.02, "momentum": 0.8, "nesterov": False, "adjust_lr_fn": "original"},
        {"lr": 0.02, "eps": 3.0, "ns_steps": 3, "adjust_lr_fn": "match_rms_adamw"},
    ],
    "NAdam": [ADAM | {"momentum_decay": 0.5}, ADAM | {"decoupled_weight_decay": True}],
    "RAdam": [ADAM, ADAM | {"decoupled_weight_decay": True}],
    "RMSprop": [
        {"alpha": 0.9, "eps": 1e-3, "weight_decay": 0.1, "momentum": 0.5, "centered": True}
    ],
    "Rprop": [{"lr": 0.02, "etas": [0.3, 1.5], "step_sizes": [0.005, 0.04], "maximize": True}],
    "SGD": [
        {"lr": 0.01, "momentum": 0.9, "weight_decay": 0.1},
        {"lr": 0.01, "momentum": 0.8, "nesterov": True, "maximize": True},
        {"lr": 0.01, "momentum": 0.8, "dampening": 0.3},
    ],
    "SparseAdam": [{"lr": 0.01, "betas": [0.8, 0.9], "eps": 0.1}],
}
WOLFE = {"line_search_fn": "strong_wolfe"}
LBFGS_OPTIONS = [
    {},
    {"lr": 0.1, "max_iter": 1, "history_size": 3},
    WOLFE,
    WOLFE | {"max_iter": 1, "max_eval": 12, "history_size": 3},
    WOLFE | {"lr": 40.0, "max_iter": 1, "max_eval": 12},
    WOLFE | {"lr": 0.1, "max_iter": 2, "max_eval": 12},
]


def listed(tensors):
    def short(value):
        return [short(x) for x in value] if isinstance(value, list) else float(f"{value:.8g}")

    return {key: short(tensor.tolist()) for key, tensor in tensors.items()}


def draw():
    return {key: torch.randn(shape).round(decimals=2) for key, shape in SHAPES.items()}


def run_reference(name, options, start, gradients, scale=1, gamma=1):
    """`scale` multiplies the gradients, and `gamma` the learning rate after each step."""
    keys = ["matrix"] if name == "Muon" else list(start)  # it takes nothing else
    dtype = torch.float32 if name == "Adafactor" else torch.float64  # its `eps` is the dtype's
    weights = {key: start[key].clone().to(dtype).requires_grad_() for key in keys}
    optimizer = getattr(torch.optim, name)(weights.values(), **options)
    case = {"name": name, "options": options, "scale": scale, "gamma": gamma, "weights": {}}
    for step, gradient in enumerate(gradients, start=1):
        for key, weight in weights.items():
            dense = (scale * gradient[key]).to(dtype)
            weight.grad = dense.to_sparse(1) if name == "SparseAdam" else dense
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= gamma
        if step in RECORDED:
            case["weights"][step] = listed(weights)
    if name == "ASGD":
        case["average"] = listed({k: optimizer.state[w]["ax"] for k, w in weights.items()})
    return case


def follow_lbfgs(options, start):
    weights = {key: value.clone().requires_grad_() for key, value in start.items()}
    optimizer = torch.optim.LBFGS(weights.values(), **options)
    case, calls = {"name": "LBFGS", "options": options, "weights": {}, "calls": []}, []

    def closure():
        optimizer.zero_grad()
        matrix, vector = weights.values()
        errors = matrix @ vector - torch.arange(4)
        loss = (1 + errors**2).sqrt().sum() + ((matrix - start["matrix"]) ** 2).sum()
        loss = loss + (vector**2).sum() / 2
        loss.backward()
        calls.append(loss)
        return loss

    for step in range(1, STEPS + 1):
        optimizer.step(closure)
        case["calls"].append(len(calls))
        if step in (*RECORDED, 2, 3, 5):
            case["weights"][step] = listed(weights)
    return case


def main():
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    start, pull = draw(), draw()
    gradients = [
        {k: (g + pull[k] / 2).round(decimals=2) for k, g in draw().items()} for _ in range(STEPS)
    ]
    for step in range(1, STEPS, 3):  # rows for SparseAdam to pass over
        gradients[step]["matrix"][step % 4] = gradients[step]["vector"][step % 2] = 0

    classes = (getattr(torch.optim, name) for name in torch.optim.__all__)
    names = [c.__name__ for c in classes if isinstance(c, type) and c is not torch.optim.Optimizer]
    cases = [
        run_reference(name, options, start, gradients, **conditions)
        for name in names
        if name != "LBFGS"
        for options, conditions in [
            *((options, {}) for options in [{}, *OPTIONS[name]]),
            ({}, {"scale": 1e-8}),  # as small as the default `eps`
            (OPTIONS[name][0], {"gamma": 0.9}),
        ]
    ]
    cases += [follow_lbfgs(options, start) for options in LBFGS_OPTIONS]
    head = {"torch": torch.__version__, "names": names, "start": listed(start)}
    head["gradients"] = [listed(gradient) for gradient in gradients]
    lines = ",\n".join(json.dumps(case) for case in cases)
    path = Path(__file__).parent.parent / "tests" / "data" / "pytorch.json"
    path.write_text(f'{json.dumps(head)[:-1]}, "cases": [\n{lines}\n]}}\n')


if __name__ == "__main__":
    main()
