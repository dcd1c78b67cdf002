"""Records what transformers makes of a config's names. It needs transformers and PyTorch."""

import dataclasses
import json
from pathlib import Path

import torch
import transformers
from transformers.training_args import OptimizerNames

FILE = Path(__file__).parent.parent / "tests" / "data" / "huggingface.json"
PEAK, TOTAL = 3e-4, 24
OPTIONS = {
    "constant": [{}],
    "constant_with_warmup": [{}],
    "linear": [{}],
    "cosine": [{}, {"num_cycles": 1.25}],
    "cosine_with_restarts": [{}, {"num_cycles": 3}],
    "cosine_with_min_lr": [{"min_lr": 1e-5}, {"min_lr_rate": 0.1, "num_cycles": 1.25}],
    "cosine_warmup_with_min_lr": [{"min_lr": 1e-5}, {"min_lr_rate": 0.1, "warmup_lr_rate": 0.2}],
    "polynomial": [{}, {"lr_end": 1e-5, "power": 2.5}],
    "inverse_sqrt": [{}, {"timescale": 7}],
    "warmup_stable_decay": [
        {"num_decay_steps": 8},
        {"num_decay_steps": 8, "decay_type": "linear", "min_lr_ratio": 0.1},
        {"num_decay_steps": 6, "decay_type": "1-sqrt", "num_stable_steps": 4},
    ],
}
DEFAULTS = ("learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")


def rates(name, warmup, kwargs):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], PEAK)
    scheduler = transformers.get_scheduler(name, optimizer, warmup, TOTAL, kwargs)
    for _ in range(TOTAL + 1):
        yield float(f"{scheduler.get_last_lr()[0]:.9g}")
        optimizer.step()
        scheduler.step()


def main():
    cases = [
        (name, warmup, kwargs)
        for name, each in OPTIONS.items()
        for kwargs in each
        for warmup in (0, 6)
    ]
    cases += [("linear", 30, {}), ("cosine", 30, {})]  # a run that ends inside its warm-up
    fields = {field.name: field for field in dataclasses.fields(transformers.TrainingArguments)}
    record = {
        "version": transformers.__version__,
        "defaults": {name: fields[name].default for name in DEFAULTS},
        "optimizers": [name.value for name in OptimizerNames],
        "schedules": [
            {"arguments": [name, PEAK, warmup, TOTAL, kw], "rates": list(rates(name, warmup, kw))}
            for name, warmup, kw in cases
        ],
    }
    FILE.write_text(json.dumps(record) + "\n")


if __name__ == "__main__":
    main()
