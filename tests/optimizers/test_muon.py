"""Muon's options and NorMuon, against what `tools/record_muon.py` recorded and against float64."""

import json
from pathlib import Path

import mlx.core as mx
import mlx.optimizers
import numpy as np
import pytest

import mlx_optim as optim
from benchmarks.launches import launches
from reference import run_reference
from reference.muon import POLAR_EXPRESS
from support import as_numpy, assert_close, assert_identical, gradient_stream, tensors, train

RECORDED = json.loads((Path(__file__).parents[1] / "data" / "muon.json").read_text())
both = pytest.mark.parametrize("kind", [optim.Muon, optim.NorMuon])


def arrays(lists):
    return {key: mx.array(values) for key, values in lists.items()}


def cases(in_half_precision):
    chosen = [c for c in RECORDED["cases"] if ("ns_dtype" in c["options"]) == in_half_precision]
    return pytest.mark.parametrize("case", chosen, ids=lambda c: f"{c['name']}-{c['oracle']}")


def replay(case):
    """Our weights and the oracle's, at each recorded step."""
    optimizer, model = getattr(optim, case["name"])(**case["options"]), arrays(RECORDED["start"])
    for step, target in enumerate(map(arrays, RECORDED["targets"]), start=1):
        train(optimizer, model, [{key: p - target[key] for key, p in model.items()}])
        if expected := case["weights"].get(str(step)):
            yield model, arrays(expected)


def first_step(optimizer, gradient):
    return as_numpy(train(optimizer, {"w": mx.zeros(gradient.shape)}, [{"w": gradient}]))["w"]


def exact_first_step(gradient, **options):
    start = {"w": np.zeros(gradient.shape)}
    return run_reference("Muon", {"lr": 1.0} | options, start, [{"w": gradient}])["w"]


def distance(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@cases(in_half_precision=False)
def test_an_option_matches_its_oracle(case):
    for model, expected in replay(case):
        assert_close(model, expected, rtol=1e-5, atol=2e-6)


@cases(in_half_precision=True)
def test_bfloat16_iterations_follow_pytorchs(case):
    start = arrays(RECORDED["start"])
    for model, expected in replay(case):
        for key, p in start.items():
            assert distance(model[key] - p, expected[key] - p) < 0.05


@pytest.mark.parametrize("coefficients", [optim.Muon.DEFAULT_NS_COEFFICIENTS, "polar_express"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_iterations_are_off_by_their_rounding(dtype, coefficients):
    gradient = 1e-9 * mx.random.normal((24, 64))
    step = first_step(optim.Muon(1.0, ns_dtype=dtype, ns_coefficients=coefficients), gradient)
    error = distance(step, exact_first_step(gradient, ns_coefficients=coefficients))
    assert 0.25 < error / mx.finfo(getattr(mx, dtype)).eps < 10


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8", "int4"])
def test_half_precision_iterations_skip_and_resume_exactly(precision, either_path, tmp_path):
    def build():
        return optim.NorMuon(0.02, ns_dtype="bfloat16", precision=precision, skip_nonfinite=True)

    shapes = {f"w{i}": (33, 35) for i in range(3)}
    steps, start = gradient_stream(4, shapes), tensors(0, shapes, mx.bfloat16)
    first, second, model = build(), build(), dict(start)
    first.save(tmp_path / "start")
    train(first, model, [*steps[:2], steps[2] | {"w0": mx.nan * steps[2]["w0"]}])
    first.save(tmp_path / "middle")
    second.load(tmp_path / "middle")
    first.load(tmp_path / "start")
    assert_identical(train(second, model, steps[2:]), train(first, dict(start), steps))


@both
@pytest.mark.parametrize("coefficients", [optim.Muon.DEFAULT_NS_COEFFICIENTS, "polar_express"])
@pytest.mark.parametrize("scale", [1e-25, 1e-9, 1e25])
def test_the_gradients_scale_does_not_matter(kind, coefficients, scale):
    gradient = mx.random.normal((16, 16)) / 16
    small, usual = (
        first_step(kind(1.0, ns_coefficients=coefficients), factor * gradient)
        for factor in (scale, 1)
    )
    assert distance(small, usual) < 1e-4
    assert 3 < np.linalg.norm(usual) < 4.5


@both
def test_a_momentum_that_has_died_away_moves_nothing(kind):
    assert np.abs(first_step(kind(1.0), 1e-42 * mx.ones((4, 4)))).max() < 1e-8


def test_the_drop_in_keeps_mlxs_step_for_a_tiny_gradient():
    gradient = 1e-7 * mx.random.normal((8, 8))
    ours, theirs = (first_step(m.Muon(1.0), gradient) for m in (optim.compat, mlx.optimizers))
    assert distance(ours, theirs) < 1e-4


@both
@pytest.mark.parametrize("tensors_alike", [1, 3])
def test_each_matrix_of_a_stack_moves_as_it_would_alone(kind, tensors_alike, either_mode):
    shapes = {f"w{i}": (3, 2, 8) for i in range(tensors_alike)}
    sizes = mx.array([1.0, 1e-6, 0.0])[:, None, None]  # the last expert gets no tokens
    steps = [{k: sizes * g for k, g in step.items()} for step in gradient_stream(3, shapes)]
    stacked = train(kind(0.1, batch_axes=1), tensors(0, shapes), steps)["w0"]
    mx.disable_compile()
    alone = train(kind(0.1), list(tensors(0, shapes)["w0"]), [list(step["w0"]) for step in steps])
    assert_close([stacked], [mx.stack(alone)])


@pytest.mark.parametrize("coefficients", [optim.Muon.DEFAULT_NS_COEFFICIENTS, "polar_express"])
@pytest.mark.parametrize("rank", [1, 3, 8])
def test_the_shortcut_for_long_matrices_is_accurate(coefficients, rank):
    factors = tensors(5, {"left": (576, rank), "right": (rank, 8)})
    gradient = factors["left"] * 0.2 ** mx.arange(rank) @ factors["right"]
    step = first_step(optim.Muon(1.0, ns_coefficients=coefficients), gradient)
    assert distance(step, exact_first_step(gradient, ns_coefficients=coefficients)) < 1e-3


@pytest.mark.parametrize(("columns", "long_products"), [(12, 10), (16, 4)])
def test_the_shortcut_spares_most_long_products(columns, long_products, monkeypatch, uncompiled):
    sizes, matmul, addmm = [], mx.matmul, mx.addmm

    def noted(a, b):
        sizes.append((*a.shape, b.shape[-1]))
        return a, b

    monkeypatch.setattr(mx.array, "__matmul__", lambda a, b: matmul(*noted(a, b)))
    monkeypatch.setattr(mx, "addmm", lambda c, a, b, **k: addmm(c, *noted(a, b), **k))
    first_step(optim.Muon(1.0), mx.ones((8, columns)))
    assert sum(columns in size for size in sizes) == long_products


def test_large_matrices_of_one_shape_share_their_products():
    def products(count):
        model, optimizer = [mx.ones((8, 8200))] * count, optim.Muon(0.1)
        optimizer.update(model, list(model))
        return launches(model)["Matmul"]

    assert products(6) == products(1) > 0


def test_normuon_gives_every_neuron_the_same_first_step():
    gradient = mx.random.normal((32, 4)) * mx.arange(1, 33)[:, None]
    even, plain = (first_step(kind(1.0), gradient) for kind in (optim.NorMuon, optim.Muon))
    expected = np.linalg.norm(plain) / 32**0.5
    np.testing.assert_allclose(np.linalg.norm(even, axis=1), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        (" Polar-Express ", "polar_express"),
        ("(3, -4, 2.0)", (3, -4, 2)),
        (["3", "-4e0", 2], (3, -4, 2)),
        ([[3, -4, 2]], (3, -4, 2)),
        (np.array([3.0, -4, 2]), (3, -4, 2)),
        (np.array(POLAR_EXPRESS), POLAR_EXPRESS),
        (str(POLAR_EXPRESS), POLAR_EXPRESS),
        (["3, -4, 2", ["2", -1.5, 0.5]], [(3, -4, 2), (2, -1.5, 0.5)]),
    ],
)
def test_coefficients_as_typed_are_cleaned_and_saved(typed, clean, tmp_path):
    first, second = (optim.Muon(0.1, ns_coefficients=value) for value in (typed, clean))
    assert repr(first) == repr(second)
    first.save(tmp_path / "state")
    second.load(tmp_path / "state")
    with pytest.raises(optim.CheckpointError, match="ns_coefficients"):
        optim.Muon(0.1).load(tmp_path / "state")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ns_coefficients": "polar"}, "ns_coefficients must be one of polar_express"),
        ({"ns_coefficients": (3, -4)}, "ns_coefficients must be 3 numbers"),
        ({"ns_coefficients": []}, "ns_coefficients must be 3 numbers"),
        ({"ns_coefficients": 3.0}, "ns_coefficients must be a list"),
        ({"ns_coefficients": [(3, -4, 2), (1, 2)]}, r"ns_coefficients\[1\] must be 3 numbers"),
        ({"ns_coefficients": (3, "nan", 2)}, r"ns_coefficients\[1\] must be a number"),
        ({"ns_coefficients": POLAR_EXPRESS, "ns_steps": 3}, "5 triples, but ns_steps is 3"),
        ({"batch_axes": -1}, r"batch_axes must be an integer in \[0"),
        ({"ns_dtype": "int8"}, "ns_dtype must be one of"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(optim.BuildError, match=message):
        optim.Muon(0.1, **options)


@pytest.mark.parametrize("dtype", ["bfloat16", mx.bfloat16], ids=repr)
def test_the_iterations_dtype_may_be_mlxs_own(dtype):
    assert optim.Muon(0.1, ns_dtype=dtype).ns_dtype == "bfloat16"
