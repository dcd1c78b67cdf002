"""The newer rules against other libraries' trajectories, and what is particular to each."""

import json
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn
from mlx.utils import tree_map

import mlx_optim as optim
from benchmarks.launches import launches
from mlx_optim.parameters import freeze_weights
from support import (
    as_numpy,
    assert_close,
    assert_identical,
    build,
    gradient_stream,
    stepper,
    tensors,
    train,
)

RECORDED = json.loads((Path(__file__).parents[1] / "data" / "modern.json").read_text())
STEPS = gradient_stream(12)
MATRIX = {"matrix": (4, 3)}


def arrays(lists):
    return {key: mx.array(values) for key, values in lists.items()}


@pytest.mark.parametrize("case", RECORDED["cases"], ids=lambda case: case["name"])
def test_matches_an_outside_implementation(case):
    optimizer = getattr(optim, case["name"])(**case["options"])
    model = {key: case["scale"] * mx.array(RECORDED["start"][key]) for key in case["keys"]}
    step, path = stepper(optimizer, model), {}
    for t, target in enumerate(RECORDED["targets"], start=1):
        step({key: p - mx.array(target[key]) for key, p in model.items()})
        path[str(t)] = dict(model)
    for t, expected in case["weights"].items():
        assert_close(path[t], arrays(expected), rtol=1e-5, atol=2e-6)
    if case["averaged"]:
        averaged = optimizer.averaged_parameters(model)
        assert_close(averaged, arrays(case["averaged"]), rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize("name", ["ScheduleFreeAdamW", "ScheduleFreeSgd", "AdEMAMix"])
@pytest.mark.parametrize(("dtype", "expected"), [(mx.float32, 1), (mx.bfloat16, 2)], ids=str)
@pytest.mark.parametrize("guard", [False, True])
def test_elementwise_rules_fuse(name, dtype, expected, guard, compiled, fallback_only):
    def count(size):
        model = tensors(0, {f"w{i}": (4,) for i in range(size)}, dtype)
        optimizer = build(name, weight_decay=0.1, skip_nonfinite=guard, precision="float32")
        optimizer.init(model)
        mx.eval(model)
        optimizer.update(model, dict(model))
        return launches(model, optimizer.state).total()

    assert count(4) - count(3) == expected + guard


# Schedule-free


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
def test_the_average_is_the_mean_of_plain_sgd_iterates(dtype):
    optimizer, model = optim.ScheduleFreeSgd(0.1, precision="float32"), tensors(0, dtype=dtype)
    start = as_numpy(model)
    train(optimizer, model, STEPS)
    z = {k: p - 0.1 * np.cumsum([as_numpy(g)[k] for g in STEPS], axis=0) for k, p in start.items()}
    averaged = optimizer.averaged_parameters(model)
    assert {p.dtype for p in averaged.values()} == {dtype}
    assert_close(averaged, {k: z[k].mean(axis=0) for k in z}, rtol=mx.finfo(dtype).eps / 2)


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
def test_evaluating_the_average_leaves_no_trace_in_training(dtype):
    optimizer, model = build("ScheduleFreeAdamW"), tensors(0, dtype=dtype)
    train(optimizer, model, STEPS[:6])
    expected = optimizer.averaged_parameters(model)
    with pytest.raises(KeyError), optimizer.averaged(model):
        assert_identical(model, expected)
        with pytest.raises(optim.GradientError, match="averaged weights"):
            optimizer.update(model, STEPS[6])
        with pytest.raises(optim.GradientError, match="averaged weights"):
            optimizer.averaged_parameters(model)  # it would average them a second time
        raise KeyError
    unbroken = train(build("ScheduleFreeAdamW"), tensors(0, dtype=dtype), STEPS)
    assert_identical(train(optimizer, model, STEPS[6:]), unbroken)


def test_the_average_is_the_weights_until_they_move():
    optimizer, model = optim.ScheduleFreeAdamW(lr=0.0), tensors(0)
    assert_identical(optimizer.averaged_parameters(model), tensors(0))
    optimizer.init(model)
    assert_identical(optimizer.averaged_parameters(model), tensors(0))
    train(optimizer, model, STEPS[:2])  # as at the start of a warm-up, no update has any weight
    assert_identical(optimizer.averaged_parameters(model), tensors(0))


def test_the_average_keeps_masked_elements_and_ignores_later_freezing():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 1))
    optimizer, mask = optim.ScheduleFreeSgd(0.1), [[True, False], [False, True]]
    freeze_weights(model, "layers.0.weight", {"layers.0.weight": mask})
    for _ in range(4):
        optimizer.update(model, tree_map(mx.ones_like, model.parameters()))
    model.layers[2].freeze(keys="bias")
    training = as_numpy(model.parameters())
    model.update(optimizer.averaged_parameters(model))
    same = {key: (p == training[key]).tolist() for key, p in as_numpy(model.parameters()).items()}
    assert same == {
        "layers.0.weight": mask,
        "layers.0.bias": [False, False],
        "layers.2.weight": [[False, False]],
        "layers.2.bias": [False],
    }


def test_the_average_uses_each_groups_momentum():
    grouped, model = optim.ScheduleFreeSgd(0.1, groups={"matrix": {"momentum": 0.5}}), tensors(0)
    alone, twin = optim.ScheduleFreeSgd(0.1, momentum=0.5), tensors(0)
    ours = grouped.averaged_parameters(train(grouped, model, STEPS))
    expected = alone.averaged_parameters(train(alone, twin, STEPS))
    assert_identical(ours["matrix"], expected["matrix"])


# SOAP


def factorizations(optimizer, steps):
    """How many eigendecompositions and QR decompositions each step's graph holds."""
    model, counts = tensors(0, MATRIX), []
    for gradients in gradient_stream(steps, MATRIX):
        optimizer.update(model, gradients)
        found = launches(model, optimizer.state)
        counts.append((found["Eigh"], found["QRF"]))
        mx.eval(model, optimizer.state)
    return counts


def test_soap_factorizes_only_when_it_is_due():
    first, idle, due = (2, 0), (0, 0), (0, 2)
    counts = factorizations(optim.SOAP(precondition_frequency=3), 7)
    assert counts == [first, idle, idle, due, idle, idle, due]


def test_soap_keeps_no_basis_for_long_axes_or_vectors():
    optimizer = optim.SOAP(max_precond_dim=4)
    optimizer.init(tensors(0, {"embedding": (5, 4), "bias": (4,)}))
    assert optimizer.state["embedding"].keys() - {"clock"} == {"m", "v", "gram1", "basis1"}
    assert optimizer.state["bias"].keys() - {"clock"} == {"m", "v"}


def test_soap_skips_bad_batches_inside_a_compiled_step(compiled):
    steps, model = gradient_stream(12, MATRIX), tensors(0, MATRIX)
    bad = {"matrix": mx.full((4, 3), mx.nan)}
    optimizer = build("SOAP", skip_nonfinite=True)
    # One bad batch where the bases are first found, and one where they are refreshed.
    train(optimizer, model, [bad, *steps[:10], bad, *steps[10:]], compile_it=True)
    mx.disable_compile()
    assert_close(model, train(build("SOAP"), tensors(0, MATRIX), steps))


@pytest.mark.parametrize("bad", [mx.nan, mx.inf, 1e30])
def test_soap_gives_lapack_only_finite_matrices(bad, monkeypatch, uncompiled):
    given = []
    for name in ("eigh", "qr"):

        def watched(matrix, stream, factorize=getattr(mx.linalg, name)):  # noqa: B008
            given.append(matrix)
            return factorize(matrix, stream=stream)

        monkeypatch.setattr(mx.linalg, name, watched)
    gradients = {"matrix": mx.full((4, 3), bad)}
    train(optim.SOAP(precondition_frequency=1), tensors(0, MATRIX), [gradients] * 2)
    assert [mx.isfinite(matrix).all().item() for matrix in given] == [True] * 4


def test_soap_descends_from_a_first_gradient_of_rank_one():
    model = {"w": mx.ones((6, 9))}
    optimizer, targets = optim.SOAP(lr=0.1, precondition_frequency=3), tensors(1, {"w": (6, 9)})
    step = stepper(optimizer, model)
    step({"w": mx.ones((6, 9))})
    for _ in range(60):
        step({"w": model["w"] - targets["w"]})
    assert mx.linalg.norm(model["w"] - targets["w"]) < 0.25 * mx.linalg.norm(1 - targets["w"])


# Prodigy


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
@pytest.mark.parametrize("distance", [0.1, 100.0])
def test_prodigy_finds_its_learning_rate_at_any_distance(distance, dtype):
    shapes = {"w": (16,)}
    model = {"w": (distance * tensors(0, shapes)["w"]).astype(dtype)}
    step = stepper(optim.Prodigy(d0=1e-4), model)
    for _ in range(150):
        step({"w": model["w"]})
    assert mx.abs(model["w"]).max() < 0.02 * distance


def test_prodigy_waits_through_a_learning_rate_of_zero():
    optimizer = optim.Prodigy(lr=0.0)
    assert_identical(train(optimizer, tensors(0), STEPS[:3]), tensors(0))
    assert optimizer.state["matrix"]["d"].item() == pytest.approx(1e-6)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("Prodigy", {"growth_rate": 0.9}, r"growth_rate must be a number in \[1, inf\)"),
        ("Prodigy", {"d0": 0}, r"d0 must be a number in \(0, inf\)"),
        ("AdEMAMix", {"betas": (0.9, 0.999)}, "betas must be 3 numbers"),
        (
            "SOAP",
            {"precondition_frequency": 0},
            r"precondition_frequency must be an integer in \[1",
        ),
        ("ScheduleFreeAdamW", {"warmup_steps": -1}, r"warmup_steps must be an integer in \[0"),
    ],
)
def test_a_bad_option_is_named_with_its_range(name, options, message):
    with pytest.raises(optim.BuildError, match=message):
        getattr(optim, name)(**options)
