"""The fallback's launch counts are the same on every back end, so they are tests."""

import mlx.core as mx
import mlx.nn as nn
import pytest

import mlx_optim as optim
from benchmarks.launches import dot_graph, launches
from support import RULES, build

pytestmark = pytest.mark.usefixtures("compiled", "fallback_only")

GUARDED = {"skip_nonfinite": True, "transforms": [optim.transforms.clip_by_global_norm(1.0)]}


def count(optimizer, dtype=mx.float32, compile_it=False, tensors=100, initialise=True):
    """The launches of one update of LoRA-shaped tensors. The graph is never run."""
    shapes = [(576, 8), (8, 576)] * (tensors // 2)
    model, gradients = ([mx.ones(shape, dtype) for shape in shapes] for _ in range(2))
    if initialise:
        optimizer.init(model)
    mx.eval(model, gradients)
    state = [model, optimizer.state]

    def step(gradients):
        optimizer.update(model, gradients)

    (mx.compile(step, state, state) if compile_it else step)(gradients)
    return launches(state)


@pytest.mark.parametrize("compile_it", [False, True], ids=["plain", "inside mx.compile"])
@pytest.mark.parametrize(
    ("name", "options", "dtype", "limit"),
    [
        ("AdamW", {}, mx.float32, 1.2),
        ("AdamW", {}, mx.bfloat16, 2.2),
        ("AdamW", {}, mx.float16, 2.2),
        ("AdamW", GUARDED, mx.float32, 2.3),
        ("AdamW", GUARDED, mx.bfloat16, 3.3),
        ("Adafactor", {}, mx.float32, 6),
        ("Muon", {}, mx.float32, 6),
        ("AdamP", {}, mx.float32, 6),
        ("Novograd", {}, mx.float32, 6),
    ],
)
def test_launches_per_tensor(name, options, dtype, limit, compile_it):
    assert (
        100
        <= count(build(name, precision="float32", **options), dtype, compile_it).total()
        <= 100 * limit
    )


def test_the_very_first_update_is_fused_too():
    assert count(build("AdamW"), initialise=False).total() <= 120


@pytest.mark.parametrize("name", [name for name in RULES if getattr(optim, name).ELEMENTWISE])
@pytest.mark.parametrize(("dtype", "kernels"), [(mx.float32, 1), (mx.bfloat16, 2)], ids=str)
def test_an_elementwise_rule_is_one_kernel_and_a_residual_one_more(name, dtype, kernels):
    cls = getattr(optim, name)
    if cls.TOTALS:
        pytest.skip("it has a pass of reductions too")
    extra = (
        count(build(name, precision="float32"), dtype, tensors=8).total()
        - count(build(name, precision="float32"), dtype, tensors=4).total()
    )
    assert extra == 4 * (kernels + (cls.EXACT_WEIGHTS and dtype != mx.float32))


def test_new_numbers_and_new_optimizers_reuse_the_traced_rule():
    traces = []

    class Counting(optim.AdamW):
        @classmethod
        def rule(cls, g, p, s, o):
            traces.append(g.shape)
            return super().rule(g, p, s, o)

    for value in (0.1, 0.2):
        optimizer = Counting(value, betas=(value, value), weight_decay=value)
        for lr in (value, 0.5, optim.schedules.cosine_decay(value, 10)):
            optimizer.lr = lr
            optimizer.update([mx.ones(3)], [mx.ones(3)])
    assert traces == [(3,)]


def test_scalar_work_is_not_fused_into_a_lone_tensors_kernel():
    optimizer, model = (
        optim.AdamW(optim.schedules.cosine_decay(0.1, 9), bias_correction=True),
        [mx.ones(9)],
    )
    state = [model, optimizer.state]
    mx.compile(lambda g: optimizer.update(model, g), state, state)([mx.ones(9)])
    (kernel,) = [name for name in launches(state) if "NegativeSelect" in name]
    assert not any(scalar_work in kernel for scalar_work in ("Expm1", "Log1p", "Cos", "Sin"))


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n != "AdamW")) for n in RULES]
)
def test_no_fused_kernel_of_the_fallback_needs_more_than_metals_buffers(name):
    """MLX does not check. Its kernel takes the arrays, and at most three buffers of layout."""
    for dtype, precision in [
        (mx.float32, "float32"),
        (mx.float16, "float32"),
        (mx.bfloat16, "int4"),
    ]:
        model, optimizer = nn.Linear(40, 32), build(name, precision=precision, **GUARDED)
        model.set_dtype(dtype)
        optim.parameters.freeze_weights(model, "weight")
        optimizer.update(model, model.parameters())
        nodes = dot_graph(model, optimizer.state).split("{ ")
        edges = [node.count(" -> ") for node in nodes if '[label ="Compiled' in node]
        assert 4 < max(edges) <= 31 - 3
