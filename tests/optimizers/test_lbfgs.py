"""L-BFGS, which the table of properties cannot drive. `test_pytorch.py` checks its path."""

import math
import pickle

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import mlx_optim as optim
from mlx_optim.optimizers.quasi_newton import StrongWolfe, Trial
from support import as_numpy, assert_close, assert_identical, tensors

DATA = tensors(3, {"x": (20, 4), "y": (20, 2)})


def rosenbrock(weights):
    x, y = weights["x"].astype(mx.float32), weights["y"][0].astype(mx.float32)
    return (1 - x) ** 2 + 100 * (y - x**2) ** 2


def valley(dtype=mx.float32):
    return {"x": mx.array(-1.2, dtype), "y": [mx.array(1.0, dtype)]}


def descend(optimizer, model, steps=1, loss=rosenbrock):
    for _ in range(steps):
        optimizer.minimize(model, lambda: mx.value_and_grad(loss)(model))
    return model


def fit(optimizer, model):
    closure = nn.value_and_grad(model, lambda: nn.losses.mse_loss(model(DATA["x"]), DATA["y"]))
    return optimizer.minimize(model, closure)


def test_finds_the_minimum_of_rosenbrocks_function_and_returns_the_first_loss():
    model, optimizer = valley(), optim.LBFGS(max_iter=100)
    loss = optimizer.minimize(model, lambda: mx.value_and_grad(rosenbrock)(model))
    assert loss.item() == pytest.approx(24.2)
    assert_close(model, {"x": 1.0, "y": [1.0]}, atol=1e-3)
    assert optimizer.step.item() == 1


def test_one_iteration_in_each_call_still_finds_the_minimum():
    assert_close(descend(optim.LBFGS(max_iter=1), valley(), 80), {"x": 1.0, "y": [1.0]}, atol=1e-3)


@pytest.mark.parametrize("first", [1e-4, 0.3, 2.0, 1e4])
def test_the_line_search_ends_on_the_strong_wolfe_conditions(first):
    def probe(length):
        if length > 50:
            return Trial(length, math.inf, math.nan, None)
        return Trial(
            length, -length / (length**2 + 2), (length**2 - 2) / (length**2 + 2) ** 2, None
        )

    found = StrongWolfe(probe, probe(0.0), 1e-9).search(first, retries=25)
    assert found.loss <= -0.5e-4 * found.length
    assert abs(found.slope) <= 0.45


def test_frozen_elements_stay_and_the_rest_solve_least_squares():
    model, optimizer = nn.Linear(4, 2), optim.LBFGS(max_iter=50)
    fit(optim.LBFGS(max_iter=1), model)
    mask = np.tile([True, False, False, False], (2, 1))
    optim.parameters.freeze_weights(model, "weight", {"weight": mask})
    model.freeze(keys="bias")
    start, (x, y) = as_numpy(model.parameters()), as_numpy(DATA).values()
    fit(optimizer, model)
    rest = y - start["bias"] - x[:, :1] * start["weight"][:, 0]
    assert_close(model.weight[:, 1:], np.linalg.lstsq(x[:, 1:], rest)[0].T, atol=1e-3)
    assert_identical([model.weight[:, 0], model.bias], [start["weight"][:, 0], start["bias"]])


def test_the_history_starts_again_when_the_parameters_change():
    model, optimizer = nn.Linear(4, 2).freeze(keys="bias"), optim.LBFGS(max_iter=2)
    fit(optimizer, model)
    twin = nn.Linear(4, 2).update(model.unfreeze().parameters())
    fit(optimizer, model)
    fit(optim.LBFGS(max_iter=2), twin)
    assert_identical(model.parameters(), twin.parameters())


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
@pytest.mark.parametrize("way", ["clone", "pickle", "file", "state"])
def test_resumes_exactly(way, dtype, tmp_path):
    def quartic(weights):
        return weights["x"].astype(mx.float32) ** 4 + 3 * weights["y"][0].astype(mx.float32) ** 4

    options = {"max_iter": 2, "max_eval": 10, "history_size": 3}
    original, resumed = optim.LBFGS(**options), optim.LBFGS(**options)
    model = descend(original, valley(dtype), 3, quartic)
    if way == "file":
        original.save(tmp_path / "lbfgs")
        resumed.load(tmp_path / "lbfgs")
    elif way == "state":
        resumed.state = original.state
    else:
        resumed = original.clone() if way == "clone" else pickle.loads(pickle.dumps(original))
    twin, midway = {"x": model["x"], "y": list(model["y"])}, quartic(model)
    assert_identical(descend(original, model, 3, quartic), descend(resumed, twin, 3, quartic))
    assert_identical(original.state, resumed.state)
    assert quartic(model) < midway
    assert model["x"].dtype == dtype


def test_small_steps_add_up_in_half_precision():
    model = {"w": mx.array(1.0, mx.bfloat16)}
    descend(optim.LBFGS(1e-3, max_iter=1, line_search_fn=None), model, 32, lambda m: m["w"] * 1.0)
    assert model["w"].item() == pytest.approx(1 - 0.032, abs=2e-3)


def test_follows_a_schedule_and_knows_its_memory():
    optimizer = optim.LBFGS(optim.schedules.piecewise([1.0, 0.0], [1]), history_size=4)
    planned = optimizer.memory(valley())
    model = descend(optimizer, valley())
    assert planned == sum(array.nbytes for array in optimizer.updatable_states())
    before = as_numpy(model)
    assert_identical(as_numpy(descend(optimizer, model)), before)


def failing(model, at, failure):
    calls = []

    def closure():
        calls.append(None)
        loss, gradients = mx.value_and_grad(rosenbrock)(model)
        return failure(loss, gradients) if len(calls) == at else (loss, gradients)

    return closure


@pytest.mark.parametrize("at", [1, 3])
@pytest.mark.parametrize(
    ("failure", "error", "message"),
    [
        (lambda loss, g: 1 / 0, ZeroDivisionError, "division"),
        (lambda loss, g: (loss * mx.nan, g), optim.GradientError, "not finite"),
        (lambda loss, g: (loss, g | {"x": mx.array(mx.inf)}), optim.GradientError, "not finite"),
        (lambda loss, g: loss, optim.GradientError, r"\(loss, gradients\)"),
        (lambda loss, g: (mx.ones(2), g), optim.GradientError, "one number"),
        (lambda loss, g: (loss, {"z": loss}), optim.GradientError, "no parameter 'z'"),
    ],
)
def test_a_failed_closure_changes_nothing(at, failure, error, message):
    optimizer = optim.LBFGS(0.1, max_iter=4, history_size=2, line_search_fn=None)
    model = descend(optimizer, valley())
    before = as_numpy([model, optimizer.state])
    with pytest.raises(error, match=message):
        optimizer.minimize(model, failing(model, at, failure))
    assert_identical(as_numpy([model, optimizer.state]), before)


def test_the_guard_skips_a_step_that_is_not_finite():
    model, optimizer = valley(), optim.LBFGS(skip_nonfinite=True, history_size=2)
    optimizer.minimize(model, failing(model, 1, lambda loss, g: (loss * mx.nan, g)))
    assert_identical(model, valley())
    descend(optimizer, model)
    assert (optimizer.step.item(), optimizer.metrics["skipped_steps"].item()) == (1, 1)
    assert optimizer.metrics["grad_norm"].item() == pytest.approx(math.hypot(215.6, 88))


def test_the_line_search_backs_away_from_where_the_loss_is_nan():
    model = descend(optim.LBFGS(50.0), {"w": mx.array(3.0)}, 2, lambda m: m["w"] - mx.log(m["w"]))
    assert model["w"].item() == pytest.approx(1, abs=1e-3)


def test_says_what_it_cannot_do(compiled):
    model, optimizer = valley(), optim.LBFGS()
    for updater in (optimizer, optim.training.Ema(optimizer)):
        with pytest.raises(optim.GradientError, match="minimize"):
            updater.update(model, valley())
    with pytest.raises(RuntimeError, match=r"cannot run inside mx\.compile"):
        mx.compile(lambda weights: descend(optimizer, weights))(valley())
    for option in ({"transforms": [abs]}, {"groups": {"x": {"lr": 2}}}, {"precision": "int8"}):
        with pytest.raises(optim.BuildError, match=f"cannot take {next(iter(option))}"):
            optim.LBFGS(**option)
    descend(optimizer, {"x": mx.array(0.0)}, loss=lambda m: m["x"] * 0)
    with pytest.raises(ValueError, match="does not fit 'x'"):
        descend(optimizer, {"x": mx.ones(2)}, loss=lambda m: m["x"].sum())
