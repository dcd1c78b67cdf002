"""Saves a run with bfloat16 weights and default options, and the weights that it goes on to.

Run it with a release on the path, and give it a name for that release's two fixtures.
"""

import sys
from pathlib import Path

import mlx.core as mx

import mlx_optim as optim

DATA = Path(__file__).parent.parent / "tests" / "data" / "default_runs"
SHAPES = {"adam": (8, 6), "sgd": (7,), "convolution": (6, 2, 2, 5)}


def new_run():
    parts = [optim.AdamW(1e-3), optim.Sgd(1e-3), optim.Adafactor()]
    optimizer = optim.training.Accumulate(optim.MultiOptimizer(parts, ["adam", "sgd"]), 2)
    model = {name: mx.ones(shape, mx.bfloat16) for name, shape in SHAPES.items()}
    return model, optimizer


def advance(model, optimizer, steps):
    for step in steps:
        waves = {n: mx.cos(step + mx.arange(p.size)).reshape(p.shape) for n, p in model.items()}
        optimizer.update(model, {n: (x + 0.5).astype(mx.bfloat16) for n, x in waves.items()})


if __name__ == "__main__":
    run = new_run()
    advance(*run, range(7))  # it ends within a batch
    optim.checkpoint.save(DATA / f"{sys.argv[1]}.safetensors", *run)
    advance(*run, range(7, 40))
    mx.save_safetensors(DATA / f"{sys.argv[1]}-finished.safetensors", run[0])
