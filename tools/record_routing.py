"""Writes the fixture of a `muon_with_adamw` run from release 0.1.0, which routed by rank.

Run it with that release on `PYTHONPATH`. It never replaces a fixture that exists.
"""

import json
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map

import mlx_optim as optim

FILE = Path(__file__).parent.parent / "tests" / "data" / "routed_by_rank.safetensors"


class SwitchLinear(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = mx.random.normal((2, 4, 3)), mx.random.normal((2, 4))


def new_run():
    """Apart from `tokens` and `linear`, every tensor here would now be treated differently."""
    model = nn.Module()
    model.tokens, model.linear = nn.Embedding(5, 3), nn.Linear(3, 3)
    model.experts, model.depthwise = SwitchLinear(), nn.Conv1d(3, 3, 2, groups=3)
    model.A_log, model.decoder = mx.random.normal((3, 2)), {"output": nn.Linear(3, 5)}
    groups = {"*.bias": {"weight_decay": 0.0}}
    return {"model": model, "optimizer": optim.muon_with_adamw(model, 0.02, 0.01, groups=groups)}


def advance(model, optimizer):
    for _ in range(3):
        optimizer.update(model, tree_map(mx.cos, model.trainable_parameters()))


def main():
    if FILE.exists():
        raise SystemExit(f"{FILE.name} exists, and must stay as it is.")
    mx.random.seed(0)
    run = new_run()
    advance(**run)
    optim.checkpoint.save(FILE, **run)
    advance(**run)
    weights = {name: x.tolist() for name, x in tree_flatten(run["model"].parameters())}
    FILE.with_suffix(".json").write_text(json.dumps(weights) + "\n")


if __name__ == "__main__":
    main()
