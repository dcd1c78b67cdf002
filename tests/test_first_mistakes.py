"""What newcomers from PyTorch and Rust type first gets a message that says what to type."""

import itertools

import mlx.core as mx
import mlx.nn as nn
import pytest

import mlx_optim as optim

MISTAKES = {
    r"order is update\(model, gradients\)": lambda m: optim.Sgd(0.1).update(m.parameters(), m),
    "Unpack it": lambda m: optim.Sgd(0.1).update(m, optim.clip_grad_norm(m.parameters(), 1.0)),
    "takes no parameters": lambda m: optim.AdamW(m.parameters(), lr=1e-3),
    r"Write betas\(\(0.9, 0.99\)\)": lambda _: optim.AdamBuilder(0.1).betas(0.9, 0.99),
    r"Call `build\(\)` first": lambda m: optim.AdamBuilder(0.1).update(m, m.parameters()),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_the_message_gives_the_fix(message):
    with pytest.raises((ValueError, TypeError, AttributeError), match=message):
        MISTAKES[message](nn.Linear(2, 2))


OPTIMIZERS = [lambda: optim.Sgd(0.5), lambda: optim.training.Ema(optim.Sgd(0.5))]


@pytest.fixture(autouse=True)
def _as_in_a_new_process(monkeypatch):
    monkeypatch.setattr("mlx_optim.engine.copies._SEARCHES", itertools.count())


def gradients_of(model):
    return nn.value_and_grad(model, lambda: model(mx.ones(2)).sum())()[1]


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_updating_a_copy_of_the_parameters_is_noticed(make):
    model, optimizer = nn.Linear(2, 2), make()
    gradients = gradients_of(model)
    optimizer.update(model.parameters(), gradients)
    gradients = gradients_of(model)
    with pytest.warns(UserWarning, match="give `update` the model itself") as caught:
        optimizer.update(model.parameters(), gradients)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("lr", [0.5, 0.0])
def test_a_copy_that_is_written_back_trains_the_model_without_a_warning(lr):
    model, optimizer = nn.Linear(2, 2), optim.Sgd(lr)
    first = model.bias
    for _ in range(3):
        gradients = gradients_of(model)
        optimizer.update(parameters := model.parameters(), gradients)
        model.update(parameters)
    assert mx.allclose(model.bias, first - 3 * lr)
