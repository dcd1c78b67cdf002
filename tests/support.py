"""The table of optimizers, and small tools that many tests share."""

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map

import mlx_optim as optim
from reference import SETTINGS

NAMES = list(optim.optimizers.__all__)
"""Every optimizer. One without an entry in `tests/reference/` fails the table."""

CLOSURE_ONLY = {"LBFGS"}
"""These work through `minimize` alone, and have tests of their own."""

RULES = [name for name in NAMES if name not in CLOSURE_ONLY]
every_rule = pytest.mark.parametrize("name", RULES)

REDUCING = {
    "Adafactor": {},
    "AdamP": {"weight_decay": 0.1},
    "LAMB": {},
    "Novograd": {"amsgrad": True},
    "AdamW": {"cautious": True},
}
"""The rules that reduce, with options."""

SHAPES = {"scalar": (), "vector": (5,), "matrix": (4, 3), "cube": (2, 3, 4), "conv": (3, 2, 2, 2)}


def build(name, **options):
    """The optimizer with its first test settings. Samplers get the same noise each time."""
    mx.random.seed(1)
    return getattr(optim, name)(**(SETTINGS[name][0] | options))


def tensors(seed, shapes=SHAPES, dtype=mx.float32):
    random = np.random.default_rng(seed)
    return {k: mx.array(np.float32(random.normal(size=s))).astype(dtype) for k, s in shapes.items()}


def gradient_stream(steps, shapes=SHAPES, dtype=mx.float32):
    """Noise around a steady pull, so that weights travel."""
    pull = tensors(99, shapes)
    noises = (tensors(100 + step, shapes) for step in range(steps))
    return [{k: (0.5 * pull[k] + n[k]).astype(dtype) for k in shapes} for n in noises]


def stepper(optimizer, model, compile_it=False):
    """`gradients -> None`, plain or inside the user's own `mx.compile`."""

    def step(gradients):
        optimizer.update(model, gradients)

    if compile_it:
        captured = [model, optimizer.state]
        step = mx.compile(step, inputs=captured, outputs=captured)

    def evaluated_step(gradients):
        step(gradients)
        mx.eval(model, optimizer.state)

    return evaluated_step


def train(optimizer, model, gradients, compile_it=False):
    step = stepper(optimizer, model, compile_it)
    for each in gradients:
        step(each)
    return model


def as_numpy(tree):
    """`{dotted path: float64 array}`."""

    def convert(x):
        half = isinstance(x, mx.array) and x.dtype == mx.bfloat16
        return np.array(x.astype(mx.float32) if half else x, np.float64)

    return dict(tree_flatten(tree_map(convert, tree)))


def assert_close(actual, expected, rtol=1e-4, atol=1e-5):
    actual, expected = as_numpy(actual), as_numpy(expected)
    assert actual.keys() == expected.keys()
    for key in expected:
        assert actual[key].shape == expected[key].shape, key
        np.testing.assert_allclose(
            actual[key], expected[key], rtol, atol, equal_nan=False, err_msg=key
        )


def assert_identical(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)
