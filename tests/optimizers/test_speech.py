"""kospeech's optimizers against its recordings, and the samplers against a known density."""

import json
from fractions import Fraction
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

import mlx_optim as optim
from support import assert_close, stepper

CASES = json.loads((Path(__file__).parents[1] / "data/speech_optimizers.json").read_text())["cases"]


def arrays(tree):
    return {key: mx.array(value) for key, value in tree.items()}


@pytest.mark.parametrize("case", CASES, ids=[case["optimizer"] for case in CASES])
@pytest.mark.parametrize("compile_it", [False, True], ids=["plain", "inside mx.compile"])
def test_recorded_trajectories(case, compile_it, compiled):
    optimizer, model = getattr(optim, case["optimizer"])(**case["options"]), arrays(case["initial"])
    optimizer.init(model)
    step = stepper(optimizer, model, compile_it)
    for gradients, expected in zip(case["gradients"], case["after_each_step"], strict=True):
        step(arrays(gradients))
        assert_close(model, arrays(expected))


@pytest.mark.parametrize(
    "beta2", [0.5, 0.67, 0.7, 0.8, 0.9, 0.99, 0.999, 0.99999, 1 - 1e-7, 1 - 1e-12]
)
def test_radam_switches_on_the_step_of_exact_arithmetic(beta2):
    b = Fraction(beta2)
    expected = [2 / (1 - b) - 1 - 2 * t * b**t / (1 - b**t) >= 5 for t in range(1, 21)]
    optimizer = optim.RAdam(1.0, betas=(0.9, beta2), degenerated_to_sgd=False)
    moved = [
        optimizer.apply_gradients([mx.ones(1)], [mx.zeros(1)])[0].item() != 0 for _ in expected
    ]
    assert moved == expected


@pytest.mark.parametrize(
    ("name", "options"), [("SGLD", {"lr": 0.02}), ("PSGLD", {"lr": 0.03, "alpha": 0.9999})]
)
def test_samplers_find_a_gaussians_mean_and_variance(name, options, compiled):
    mean, variance = 2.0, 0.5
    optimizer, model = getattr(optim, name)(**options), {"w": mean + mx.random.normal((1000,))}
    step, samples = stepper(optimizer, model, compile_it=True), []
    for index in range(4000):
        step({"w": (model["w"] - mean) / variance})
        if index >= 3000:
            samples.append(np.array(model["w"]))
    assert np.mean(samples) == pytest.approx(mean, abs=0.03)
    assert np.var(samples) == pytest.approx(variance, rel=0.06)
