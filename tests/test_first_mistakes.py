"""What newcomers from PyTorch and Rust type first gets a message that says what to type."""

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
ONES = {"weight": mx.ones((2, 2)), "bias": mx.ones(2)}


@pytest.mark.parametrize("make", OPTIMIZERS)
@pytest.mark.parametrize("is_kept", [False, True])
def test_updating_a_copy_of_the_parameters_is_noticed(make, is_kept):
    model, optimizer = nn.Linear(2, 2), make()
    kept = model.parameters()
    optimizer.update(kept if is_kept else model.parameters(), ONES)
    with pytest.warns(UserWarning, match="give `update` the model itself") as caught:
        optimizer.update(kept if is_kept else model.parameters(), ONES)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_a_copy_that_is_written_back_trains_the_model_without_a_warning(make):
    model, optimizer = nn.Linear(2, 2), make()
    first = model.parameters()
    for _ in range(3):
        optimizer.update(parameters := model.parameters(), ONES)
        model.update(parameters)
    assert mx.allclose(model.bias, first["bias"] - 1.5)
