"""`precision` for the arrays that `Accumulate` and `Ema` keep."""

import mlx.core as mx
import numpy as np
import pytest

import mlx_optim as optim
from mlx_optim.training import Accumulate, Ema, Lookahead
from support import as_numpy, assert_identical, gradient_stream, tensors, train

SHAPES = {"w": (33, 35), "b": (5,)}
STEPS = gradient_stream(12, SHAPES)
# The error of one rounding, as a share of a typical value, with room for a few.
ERRORS = {"bfloat16": 0.01, "int8": 0.04, "int4": 0.4}
each_low_precision = pytest.mark.parametrize("precision", ERRORS)
WRAPPERS = {
    "Accumulate": lambda inner, precision: Accumulate(inner, 4, precision=precision),
    "Ema": lambda inner, precision: Ema(inner, 0.8, precision=precision),
}
each_wrapper = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


def error(actual, expected, start):
    return np.linalg.norm(actual["w"] - expected) / np.linalg.norm(expected - start["w"])


@each_low_precision
@pytest.mark.parametrize("on_device", [False, True], ids=["on the host", "on the device"])
def test_accumulate_hands_over_the_mean(precision, on_device, either_path):
    start, optimizer = tensors(0, SHAPES), Accumulate(optim.Sgd(0.5), 4, precision=precision)
    model = dict(start)
    for gradients in STEPS:
        optimizer.update(model, gradients, when=mx.array(True) if on_device else None)
        if on_device:
            optimizer.update(
                model, {k: g * mx.nan for k, g in gradients.items()}, when=mx.array(False)
            )
    expected = as_numpy(start)["w"] - 0.5 / 4 * sum(as_numpy(step)["w"] for step in STEPS)
    assert 0 < error(as_numpy(model), expected, as_numpy(start)) < ERRORS[precision]


@each_low_precision
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
def test_a_low_precision_average_errs_by_a_share_of_its_lag_and_not_of_the_weight(
    precision, dtype, either_path
):
    model = {key: (100 + weight).astype(dtype) for key, weight in tensors(0, SHAPES).items()}
    optimizer = Ema(
        optim.Sgd(4.0, skip_nonfinite=True, precision="float32"), 0.8, precision=precision
    )
    exact, average = as_numpy(model)["w"], 0.0
    for gradients in STEPS:
        train(optimizer, model, [gradients, {k: g * mx.nan for k, g in gradients.items()}])
        exact = exact - 4.0 * as_numpy(gradients)["w"]
        average = 0.8 * average + 0.2 * exact
    average /= 1 - 0.8 ** len(STEPS)
    averaged = as_numpy(optimizer.averaged_parameters(model))
    last_rounding = 0.03 * (dtype == mx.bfloat16)
    assert error(averaged, average, {"w": exact}) < ERRORS[precision] + last_rounding


@each_wrapper
@pytest.mark.parametrize(
    ("precision", "size"), [("float32", 4), ("bfloat16", 2), ("int8", 1.07), ("int4", 0.57)]
)
def test_the_bytes(wrap, precision, size):
    optimizer = wrap(optim.Sgd(0.1, precision="int8"), precision)
    assert optimizer.memory([mx.zeros((512, 512), mx.bfloat16)]) / 512**2 == pytest.approx(
        size, abs=0.01
    )


@each_wrapper
@pytest.mark.parametrize("precision", ["bfloat16", "int4"])
def test_a_run_resumes_exactly_also_into_a_compiled_step(wrap, precision, tmp_path, compiled):
    def new():
        return wrap(optim.Sgd(0.1, precision=precision), precision)

    first, second, model = new(), new(), tensors(0, SHAPES, mx.bfloat16)
    train(first, model, STEPS[:6]), first.save(tmp_path / "state"), second.load(tmp_path / "state")
    resumed = train(second, dict(model), STEPS[6:], compile_it=True)
    assert_identical([resumed, second.state], [train(first, model, STEPS[6:]), first.state])


@each_wrapper
@pytest.mark.parametrize(
    ("saved", "loaded"), [("float32", "int8"), ("int8", "float32"), ("int8", "bfloat16")]
)
def test_a_file_of_another_precision_is_converted(wrap, saved, loaded, tmp_path):
    def result(optimizer, model):
        return as_numpy(
            optimizer.averaged_parameters(model) if isinstance(optimizer, Ema) else model
        )

    exact, first, second = (wrap(optim.Sgd(0.1), each) for each in ("float32", saved, loaded))
    start = tensors(0, SHAPES)
    model = train(first, dict(start), STEPS[:6])
    first.save(tmp_path / "state"), second.load(tmp_path / "state")
    expected = result(exact, train(exact, dict(start), STEPS[:8]))["w"]
    assert error(result(second, train(second, model, STEPS[6:8])), expected, as_numpy(start)) < 0.04
    assert sum(x.nbytes for x in second.updatable_states()) == second.memory(model)


@each_wrapper
def test_a_bad_precision_is_named(wrap):
    with pytest.raises(optim.BuildError, match="Did you mean 'int8'"):
        wrap(optim.Sgd(0.1), "int-8")
    with pytest.raises(optim.BuildError, match="cannot be assigned"):
        wrap(optim.Sgd(0.1), "int8").precision = "int4"


def test_lookahead_refuses_to_drag_a_low_precision_average():
    with pytest.raises(optim.BuildError, match="Put the Ema outside"):
        Lookahead(Accumulate(Ema(optim.Sgd(0.1), precision="int8"), 2))
    optimizer, model = Ema(Lookahead(optim.Sgd(0.1), 2), 0.5, precision="int8"), [mx.ones(1)]
    train(optimizer, model, [[mx.ones(1)]] * 3)  # to 0.9, back there from 0.8, and on to 0.8
    assert optimizer.averaged_parameters(model)[0].item() == pytest.approx(
        (0.9 + 2 * 0.9 + 4 * 0.8) / 7, abs=1e-3
    )
