"""Records other libraries' Muon, NorMuon and cautious decay in tests/data/muon.json.

Needs Python 3.12 and `pip install torch timm heavyball emerging-optimizers`.

The gradient of each step is `weights − target`, for a target that wanders around a fixed point.
These libraries take only matrices, so each matrix of a stack is a parameter of its own there.
"""

import json
from contextlib import nullcontext
from functools import partial
from importlib import metadata
from pathlib import Path
from unittest import mock

import heavyball
import numpy as np
import torch
from emerging_optimizers.orthogonalized_optimizers.adaptive_muon import AdaptiveMuon
from timm.optim.muon import zeropower_via_newtonschulz

FIXTURE = Path(__file__).parent.parent / "tests" / "data" / "muon.json"
STEPS, RECORDED = 40, (2, 15, 40)
SHAPES = {"tall": (4, 3), "wide": (3, 8), "square": (3, 3), "stack": (2, 4, 2)}

POLAR_EXPRESS = [
    (8.156554525, -22.483292926, 15.878769915),
    (4.042929935, -2.808917466, 0.500017845),
    (3.891667802, -2.772484153, 0.506064818),
    (3.285753658, -2.368129493, 0.464490242),
    (2.346541326, -1.709782838, 0.423235512),
]
TABLE = [(4.0, -6.0, 2.7), (2.0, -1.5, 0.5), (1.5, -0.5, 0.0)]


def unrounded():
    """PyTorch's Muon would iterate in bfloat16, and hide any fault smaller than a percent."""
    return mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone)


def iterating_with_timm(table, margin=1.0):
    def iterate(x, _, steps, eps):
        return zeropower_via_newtonschulz(x, steps, table, eps, margin, x.dtype)

    return mock.patch("torch.optim._muon._zeropower_via_newtonschulz", iterate)


def cases():
    """Our class and options, the oracle's package and optimizer, and a patch to run it under."""
    shared = {"lr": 0.02, "weight_decay": 0.1}
    ours, muon = shared | {"batch_axes": 1}, partial(torch.optim.Muon, **shared)
    yield "Muon", ours, "torch", muon, unrounded()
    yield "Muon", ours | {"ns_dtype": "bfloat16"}, "torch", muon, nullcontext()
    matched = partial(muon, adjust_lr_fn="match_rms_adamw")
    yield "Muon", ours | {"scale_by": "adamw_rms"}, "torch", matched, unrounded()
    for options in ({"ns_coefficients": (2.0, -1.5, 0.5), "ns_steps": 7}, {"eps": 2.0}):
        yield "Muon", ours | options, "torch", partial(muon, **options), unrounded()

    polar = iterating_with_timm(POLAR_EXPRESS, 1.01)
    yield "Muon", ours | {"ns_coefficients": "polar_express"}, "timm", muon, polar
    yield "Muon", ours | {"ns_coefficients": TABLE}, "timm", muon, iterating_with_timm(TABLE)

    normuon = partial(AdaptiveMuon, moment2_method="normuon", coefficient_type="simple", eps=1e-10)
    normuon = partial(normuon, fp32_matmul_prec="highest", **shared)
    usual = partial(normuon, momentum=0.95, nesterov=True, scale_mode="shape_scaling")
    yield "NorMuon", ours, "emerging_optimizers", usual, nullcontext()
    options = {"momentum": 0.8, "nesterov": False, "beta2": 0.7}
    other = partial(normuon, **options, scale_mode="spectral", extra_scale_factor=0.2)
    options |= {"scale_by": "adamw_rms"}
    yield "NorMuon", ours | options, "emerging_optimizers", other, nullcontext()

    adam = {"lr": 0.03, "betas": (0.8, 0.9), "eps": 1e-12, "weight_decay": 0.5}
    cautious = partial(heavyball.AdamW, **adam, cautious_weight_decay=True)
    options = adam | {"bias_correction": True, "cautious_decay": True}
    yield "AdamW", options, "heavyball", cautious, torch.compiler.set_stance("force_eager")


def matrices(tree):
    return [torch.tensor(m, dtype=torch.float32) for x in tree.values() for m in _stacked(x)]


def _stacked(x):
    return x.reshape(-1, *x.shape[-2:])


def rounded(tree):
    digits = np.vectorize(lambda x: float(f"{x:.8g}"))
    return {key: digits(value).tolist() for key, value in tree.items()}


def trajectory(build, start, targets):
    weights = [matrix.requires_grad_() for matrix in matrices(start)]
    optimizer, path = build(weights), {}
    for step, target in enumerate(targets, start=1):
        for weight, goal in zip(weights, matrices(target)):
            weight.grad = weight.detach() - goal
        optimizer.step()
        if step in RECORDED:
            values = (weight.tolist() for weight in weights)
            tree = {key: [next(values) for _ in _stacked(x)] for key, x in start.items()}
            path[step] = rounded({key: np.reshape(tree[key], SHAPES[key]) for key in tree})
    return path


def main():
    random, recorded = np.random.default_rng(0), []

    def noise():
        return {key: random.normal(size=shape).round(3) for key, shape in SHAPES.items()}

    start, centre = noise(), noise()
    targets = [{key: centre[key] + x for key, x in noise().items()} for _ in range(STEPS)]
    for name, options, package, build, patch in cases():
        with patch:
            weights = trajectory(build, start, targets)
        oracle = f"{package} {metadata.version(package)}"
        recorded.append({"name": name, "options": options, "oracle": oracle, "weights": weights})
    data = {
        "about": "Recorded by tools/record_muon.py.",
        "start": rounded(start),
        "targets": [rounded(target) for target in targets],
        "cases": recorded,
    }
    FIXTURE.write_text(json.dumps(data, separators=",:").replace('{"name"', '\n{"name"') + "\n")


if __name__ == "__main__":
    main()
