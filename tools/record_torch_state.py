"""Writes `tests/data/torch_state.json`: each `torch.optim` class's state dict and weights, twice.

Run it with a Python that has PyTorch. `tests/registry/test_torch_state.py` replays it without.
"""

import json
from pathlib import Path

import torch

LEG = 4
"""The steps between two records."""
ADAM = {"lr": 0.02, "betas": (0.8, 0.9), "eps": 1e-6, "weight_decay": 0.1}
OPTIONS = {
    "Adadelta": {"lr": 0.5, "rho": 0.8, "eps": 1e-4, "weight_decay": 0.1},
    "Adafactor": {"lr": 0.05, "beta2_decay": -0.5, "d": 1.2},
    "Adagrad": {"lr": 0.1, "lr_decay": 0.05, "initial_accumulator_value": 0.5},
    "Adam": ADAM | {"amsgrad": True, "maximize": True},
    "AdamW": ADAM,
    "Adamax": ADAM | {"eps": 1e-8},
    "ASGD": {"lr": 0.1, "lambd": 0.2, "alpha": 0.5, "t0": 1},
    "LBFGS": {"lr": 0.1, "max_iter": 1, "history_size": 4},
    "Muon": {"lr": 0.02, "momentum": 0.8, "adjust_lr_fn": "match_rms_adamw"},
    "NAdam": ADAM | {"momentum_decay": 0.5},
    "RAdam": ADAM | {"decoupled_weight_decay": True},
    "RMSprop": {"alpha": 0.9, "eps": 1e-3, "momentum": 0.5, "centered": True},
    "Rprop": {"lr": 0.02, "etas": (0.3, 1.5), "step_sizes": (0.005, 0.04)},
    "SGD": {"lr": 0.05, "momentum": 0.8, "nesterov": True},
    "SparseAdam": {"lr": 0.02, "betas": (0.8, 0.9)},
}


def build(name):
    """A model and its optimizer. All axes have one length, so no shape betrays a wrong order."""
    torch.manual_seed(0)
    layers = {"linear": torch.nn.Linear(2, 2, bias=name != "Muon")}
    if name not in ("Adafactor", "Muon"):
        layers["conv"] = torch.nn.Conv1d(2, 2, 2, bias=False)
        layers["transposed"] = torch.nn.ConvTranspose1d(2, 2, 2, bias=False)
    model = torch.nn.ModuleDict(layers)
    first, *others = model.named_parameters()
    groups = [{"params": [first, *others]}]
    if others and name != "LBFGS":
        groups = [{"params": others}, {"params": [first], "lr": 0.03}]
    return model, getattr(torch.optim, name)(groups, **OPTIONS[name])


def train(model, optimizer, start, steps=LEG):
    for step in range(start, start + steps):

        def closure(step=step):
            optimizer.zero_grad()
            x = torch.sin(torch.arange(12.0) ** 2).reshape(2, 3, 2)
            y = model["linear"](x)
            if "conv" in model:
                y = model["transposed"](model["conv"](y.mT).tanh()).mT
            (loss := (y - x.cos()).square().mean()).backward()
            if step == 1 and "conv" in model and not isinstance(optimizer, torch.optim.LBFGS):
                model["conv"].weight.grad = None  # so that its step count falls behind
            if isinstance(optimizer, torch.optim.SparseAdam):
                for p in model.parameters():
                    p.grad = None if p.grad is None else p.grad.to_sparse()
            return loss

        optimizer.step(closure)


def plain(value):
    if isinstance(value, torch.Tensor):
        return plain(value.tolist())
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return float(f"{value:.8g}") if isinstance(value, float) else value


def main():
    lines = [f'"torch": "{torch.__version__}"']
    for name in OPTIONS:
        (model, optimizer), records = build(name), []
        for start in (0, LEG):
            train(model, optimizer, start)
            records.append(plain({"weights": model.state_dict()} | optimizer.state_dict()))
        lines.append(f'"{name}": {json.dumps(records)}')
    path = Path(__file__).parent.parent / "tests" / "data" / "torch_state.json"
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
