"""A whole step under `mx.compile(shapeless=True)`, which holds only some of MLX's operations."""

import mlx.core as mx
import mlx.nn as nn
import pytest

import mlx_optim as optim
from support import assert_close

CLIP = [optim.transforms.clip_by_norm(1.0)]
OPTIMIZERS = {
    "compat": lambda: optim.compat.SGD(0.1, 0.5),
    "guarded": lambda: optim.Sgd(0.1, transforms=CLIP, skip_nonfinite="per_tensor"),
    "Muon": lambda: optim.Muon(0.1),
    "Accumulate": lambda: optim.training.Accumulate(optim.Sgd(0.1), 2),
}


def trained(optimizer, is_shapeless, dtype=mx.float32):
    mx.random.seed(0)
    model = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(3)))
    model.set_dtype(dtype)
    optimizer.init(model)
    state = [model.state, optimizer.state]

    def step(x):
        optimizer.update(model, nn.value_and_grad(model, lambda: model(x).square().sum())()[1])

    if is_shapeless:
        mx.enable_compile()
        step = mx.compile(step, state, state, shapeless=True)
    for rows in (2, 3):
        step(mx.random.normal((rows, 8)).astype(dtype))
        mx.eval(state)
    return model.parameters()


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name != "compat")) for name in OPTIMIZERS],
)
def test_it_gives_the_numbers_of_a_plain_step(name):
    expected = trained(OPTIMIZERS[name](), is_shapeless=False)
    assert_close(trained(OPTIMIZERS[name](), is_shapeless=True), expected)


def test_half_precision_weights_work_and_rounded_state_says_why_not():
    expected = trained(optim.Sgd(0.01, precision="float32"), False, mx.bfloat16)
    assert_close(
        trained(optim.Sgd(0.01, precision="float32"), True, mx.bfloat16), expected, atol=2**-8
    )
    with pytest.raises(optim.BuildError, match="Leave out shapeless=True"):
        trained(optim.Sgd(0.1, 0.5, precision="int8"), is_shapeless=True)
