"""A user's rule gets a kernel if its trace has one, and the fallback's result always."""

import mlx.core as mx
import numpy as np
import pytest

import mlx_optim as optim
from kernel_support import fallback_path, kernel_count, on_cpu_kernels
from mlx_optim.kernels import backend, trace
from mlx_optim.kernels.cpu import runtime
from mlx_optim.quirks.tracing import records_of

pytestmark = [on_cpu_kernels, pytest.mark.usefixtures("kernels", "uncompiled")]


def integers(x, dtype=mx.int32):
    return (20 * mx.abs(x) + 1).astype(dtype)


UNARY = "exp expm1 sin cos tan sinh cosh tanh arctan arcsinh erf sigmoid floor ceil round sign"
POSITIVE = "log log2 log10 log1p sqrt rsqrt reciprocal"

ELEMENTWISE = {
    "functions": lambda g, p: sum(i * getattr(mx, f)(g) for i, f in enumerate(UNARY.split(), 1)),
    "roots and logarithms": lambda g, p: sum(
        i * getattr(mx, f)(mx.abs(g) + 0.1) for i, f in enumerate(POSITIVE.split(), 1)
    ),
    "inverses": lambda g, p: (
        mx.arcsin(g / 9) + 2 * mx.arccos(g / 9) + mx.arctanh(p / 9) + mx.arccosh(1.5 + g * g)
    ),
    "two arguments": lambda g, p: mx.abs(g) ** p + g**2 + mx.arctan2(g, p) + mx.clip(g, p, 1),
    "comparisons": lambda g, p: (
        (g < p) + 2 * (mx.round(g) <= 0) + 4 * (mx.round(p) >= 1) + 8 * (mx.sign(g) != mx.sign(p))
    ),
    "booleans": lambda g, p: (
        ((g > 0) ^ (p > 0)) + 2 * ((g > 0) < (p > 0)) + 4 * ((g > 0) + (p > 1)) + 8 * ~(g > p)
    ),
    "integers": lambda g, p: (
        (integers(g) * integers(p) >> 2 | 5) - mx.abs(-integers(p)) * mx.sign(integers(g) - 9)
    ),
    "narrow integers": lambda g, p: (
        (integers(g, mx.int8) * 50).astype(mx.int32) + (integers(p, mx.uint8) - 30 << 3)
    ),
    "half precision": lambda g, p: (
        (g.astype(mx.bfloat16) * 1.7 + p.astype(mx.bfloat16)) - mx.square(g.astype(mx.float16))
    ),
    "views": lambda g, p: (
        (g.astype(mx.bfloat16).view(mx.int16) >> 3).astype(mx.float32) + (p.view(mx.uint32) >> 24)
    ),
    "non-finite values": lambda g, p: mx.nan_to_num(mx.maximum(mx.log(g), p) / (p > 0), 3, 5, 7),
    "reshapes": lambda g, p: (g.flatten() * p.reshape(1, -1)).reshape(g.shape) + mx.ones_like(g),
    "a constant of the shape": lambda g, p: g / g.shape[0],
}
UNSUPPORTED = {
    "a product": lambda g, p: g * mx.prod(p, axis=0),
    "a larger array": lambda g, p: mx.sum(g[:, None] * p, axis=1),
    "a maximum of integers": lambda g, p: g * mx.max(integers(g), axis=1, keepdims=True),
    "a transpose": lambda g, p: g.T,
    "a reversal": lambda g, p: g[::-1],
    "a cumulative sum": lambda g, p: mx.cumsum(g, axis=0),
    "a table": lambda g, p: g * mx.array([1.0, 2.0] * 16),
    "positions": lambda g, p: g * mx.arange(32),
    "an operation without a kernel": lambda g, p: mx.erfinv(g / 9),
    "one that cannot be exported": lambda g, p: mx.contiguous(g),
    "a value read on the host": lambda g, p: g * g[0, 0].item(),
}


def stepped(function):
    class Custom(optim.Sgd):  # which claims to be elementwise
        @classmethod
        def rule(cls, g, p, s, o):
            return o.lr * function(g, p), {}

    g, p = mx.random.normal((2, 32, 32), key=mx.random.key(0))
    model = [p]
    Custom(0.5).update(model, [g])
    return model[0]


@pytest.mark.parametrize("name", ELEMENTWISE | UNSUPPORTED)
def test_a_users_rule(name):
    function = (ELEMENTWISE | UNSUPPORTED)[name]
    with fallback_path():
        expected = stepped(function)
    actual = stepped(function)
    assert kernel_count(actual) == (name in ELEMENTWISE)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, equal_nan=False)


def test_a_quantized_slot_may_be_the_same_in_every_element():
    class Forgetful(optim.Sgd):
        @classmethod
        def rule(cls, g, p, s, o):
            return s["v"], {"v": mx.full(p.shape, o.lr)}

    optimizer, model = Forgetful(0.75, momentum=0.5, precision="int8"), [mx.zeros(1025)]
    for _ in range(2):
        optimizer.update(model, model)
    assert kernel_count(model) == 2 and set(model[0].tolist()) == {0.75}


def test_new_options_and_shapes_build_nothing(monkeypatch):
    optim.AdamW(0.1).update([mx.ones(3)], [mx.ones(3)])
    monkeypatch.setattr(runtime, "kernel_library", None)
    for lr, shape in ((0.2, (5, 7)), (optim.schedules.cosine_decay(0.1, 9), ())):
        model = [mx.ones(shape)]
        optim.AdamW(lr, betas=(0.5, 0.6), eps=0.1, weight_decay=0.3).update(model, model)
        assert kernel_count(model) == 1


@pytest.mark.parametrize("renamed", ["arguments", "constants", "type"])
def test_records_of_another_form_give_the_fallback_and_one_warning(renamed, monkeypatch):
    def changed(*arguments):
        records = records_of(*arguments)
        return [{f"{k}2" if k == renamed else k: x for k, x in each.items()} for each in records]

    class Fresh(optim.Sgd):
        pass

    monkeypatch.setattr(trace, "records_of", changed)
    monkeypatch.setattr(backend, "_reported", set())
    model = [mx.ones(3), mx.ones(4, mx.bfloat16)]
    with pytest.warns(UserWarning, match="slower fallback.*records") as caught:
        Fresh(0.5).update(model, model)
    assert len(caught) == 1 and [set(x.tolist()) for x in model] == [{0.5}, {0.5}]


def test_tensors_of_one_shape_get_noise_of_their_own():
    model = {name: mx.ones(4096, mx.bfloat16) for name in "ab"}
    optim.Sgd(2.0**-9, precision="bfloat16").update(model, model)  # half of a last place
    assert mx.mean(model["a"] == model["b"]).item() == pytest.approx(0.5, abs=0.04)
