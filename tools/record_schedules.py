"""Records PyTorch's learning rates in tests/data/schedules.json. Needs `pip install torch`."""

import json
from pathlib import Path

import torch
from torch.optim import lr_scheduler

FIXTURE = Path(__file__).parent.parent / "tests" / "data" / "schedules.json"
RATE = 0.1
STEPS = 30
LOSSES = [1.0, 0.9, 0.95, 0.9, 0.89999, 0.91, 0.5, 0.6, 0.6, 0.49, 0.6, 0.7, 0.6, 0.6, 0.6]
METRICS = [*LOSSES, "nan", -1.0, -0.95, -1.05, -0.5, 2.0, 2.1, 2.0, 1.9, 2.0, 2.0, 2.0, 2.0, 2.0]

ONE_CYCLE = {"max_lr": RATE, "total_steps": STEPS, "cycle_momentum": False}
CYCLIC = {"base_lr": 0.01, "max_lr": RATE, "step_size_up": 4, "cycle_momentum": False}

# Our function and its arguments, then PyTorch's class and its arguments.
SCHEDULES = [
    ("exponential_decay", [RATE, 0.9], "ExponentialLR", {"gamma": 0.9}),
    ("step_decay", [RATE, 0.5, 7], "StepLR", {"step_size": 7, "gamma": 0.5}),
    ("cosine_decay", [RATE, STEPS, 0.01], "CosineAnnealingLR", {"T_max": STEPS, "eta_min": 0.01}),
    ("linear_schedule", [0.025, RATE, 20], "LinearLR", {"start_factor": 0.25, "total_iters": 20}),
    ("polynomial", [RATE, 0, 20, 2.5], "PolynomialLR", {"total_iters": 20, "power": 2.5}),
    ("piecewise", [[RATE, 0.01, 0.001], [5, 12]], "MultiStepLR", {"milestones": [5, 12]}),
    ("cosine_restarts", [RATE, 7], "CosineAnnealingWarmRestarts", {"T_0": 7}),
    (
        "cosine_restarts",
        [RATE, 2, 0.01, 3],
        "CosineAnnealingWarmRestarts",
        {"T_0": 2, "T_mult": 3, "eta_min": 0.01},
    ),
    ("one_cycle", [RATE, STEPS], "OneCycleLR", ONE_CYCLE),
    ("one_cycle", [RATE, STEPS, 0.01], "OneCycleLR", {**ONE_CYCLE, "pct_start": 0.01}),
    (
        "one_cycle",
        [RATE, STEPS, 0.25, 10, 1e4, "linear"],
        "OneCycleLR",
        {**ONE_CYCLE, "pct_start": 0.25, "div_factor": 10, "anneal_strategy": "linear"},
    ),
    ("cyclic", [0.01, RATE, 4], "CyclicLR", CYCLIC),
    (
        "cyclic",
        [0.01, RATE, 4, 7, "triangular2"],
        "CyclicLR",
        {**CYCLIC, "step_size_down": 7, "mode": "triangular2"},
    ),
    (
        "cyclic",
        [0.01, RATE, 4, None, "exp_range", 0.95],
        "CyclicLR",
        {**CYCLIC, "mode": "exp_range", "gamma": 0.95},
    ),
]

PLATEAUS = [
    {},
    {"mode": "min", "factor": 0.5, "patience": 2},
    {"mode": "max", "factor": 0.5, "patience": 1},
    {"factor": 0.5, "patience": 0, "cooldown": 2, "min_lr": 0.004},
    {"factor": 0.7, "patience": 1, "threshold": 0.1},
    {"mode": "max", "factor": 0.7, "patience": 1, "threshold": 0.15, "threshold_mode": "abs"},
    {"factor": 0.5, "patience": 0, "eps": 0.01},
]

# A name and a config for `get_scheduler`, then PyTorch's class and its arguments.
SCHEDULERS = [
    ("none", {}, "ConstantLR", {"factor": 1.0}),
    (
        "linear",
        {"max_epochs": 20},
        "LinearLR",
        {"start_factor": 1.0, "end_factor": 0.0, "total_iters": 20},
    ),
    ("cosine", {"max_epochs": 20}, "CosineAnnealingLR", {"T_max": 20}),
    ("exponential", {"gamma": 0.9}, "ExponentialLR", {"gamma": 0.9}),
    ("step", {"step_size": 8}, "StepLR", {"step_size": 8}),
    ("step", {"step_size": 3, "gamma": 0.5}, "StepLR", {"step_size": 3, "gamma": 0.5}),
    *[("plateau", config, "ReduceLROnPlateau", config) for config in PLATEAUS],
]


def record(class_name, options, assignments=()):
    """The rate at the start and after each step. `assignments` holds (epoch, rate) pairs."""
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=RATE)
    scheduler = getattr(lr_scheduler, class_name)(optimizer, **options)
    group = optimizer.param_groups[0]
    rates = [group["lr"]]
    for epoch, metric in enumerate(METRICS):
        group["lr"] = dict(assignments).get(epoch, group["lr"])
        optimizer.step()
        scheduler.step(*[float(metric)] * (class_name == "ReduceLROnPlateau"))
        rates.append(group["lr"])
    return [float(f"{rate:.9g}") for rate in rates]


def main():
    schedules = [
        {"name": name, "arguments": arguments, "rates": record(*theirs)}
        for name, arguments, *theirs in SCHEDULES
    ]
    schedulers = [
        {"name": name, "config": config, "assignments": by_hand, "rates": record(*theirs, by_hand)}
        for name, config, *theirs in SCHEDULERS
        for by_hand in ([], [(5, 0.3)])
    ]
    about = f"Recorded by tools/record_schedules.py from PyTorch {torch.__version__}."
    data = {"about": about, "metrics": METRICS, "schedules": schedules, "schedulers": schedulers}
    FIXTURE.write_text(json.dumps(data).replace('{"name"', '\n{"name"').replace(" \n", "\n") + "\n")


if __name__ == "__main__":
    main()
