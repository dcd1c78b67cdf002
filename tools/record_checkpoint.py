"""Writes the fixtures of the current checkpoint format, which every later release must open.

Run it once for each new format version. It never replaces a fixture that exists.
"""

import json
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map

import mlx_optim as optim
from mlx_optim import checkpoint, parameters, schedules, training
from mlx_optim.storage.native import FORMAT_VERSION

DATA = Path(__file__).parent.parent / "tests" / "data"


def new_run():
    """A run that uses every section of the format. Tests rebuild it to load the fixture."""
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 2))
    model.layers[0].set_dtype(mx.bfloat16)
    quantized = optim.AdamW(0.01, bias_correction=True, precision="int8")
    plain = optim.Sgd(0.1, momentum=0.9)
    optimizer = training.Ema(optim.MultiOptimizer([quantized, plain], ["layers.0.*"]), 0.9)
    scheduler = schedules.get_scheduler("exponential", plain, {"gamma": 0.5})
    return {"model": model, "optimizer": optimizer, "helpers": {"scheduler": scheduler}}


def advance(model, optimizer, helpers):
    optimizer.update(model, tree_map(mx.cos, model.trainable_parameters()))
    helpers["scheduler"].step()


def samples(model):
    return {name: array.flatten()[:8].tolist() for name, array in tree_flatten(model.parameters())}


def main():
    path = DATA / f"format{FORMAT_VERSION}.safetensors"
    if path.exists():
        raise SystemExit(f"{path.name} exists, and must stay as it is.")
    mx.random.seed(0)
    run = new_run()
    model = run["model"]
    parameters.freeze_weights(model, "layers.2.weight", {"layers.2.weight": [True, False] * 32})
    parameters.set_optimizer_id(model, "layers.2.*", 1)
    for _ in range(2):
        advance(**run)
    parameters.disable_optimization(model, "layers.0.bias")
    advance(**run)
    checkpoint.save(path, extra={"epoch": 3}, **run)
    expected = {"saved": samples(model), "next_random": mx.random.randint(0, 1000, [4]).tolist()}
    advance(**run)
    expected["after_one_step"] = samples(model)
    path.with_suffix(".json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main()
