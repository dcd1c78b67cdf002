"""What newcomers from PyTorch and Rust type first gets a message that says what to type."""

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
