"""`predict_peak` is near the measured peak, takes any model and optimizer, and changes nothing."""

import copy
from functools import reduce
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers
import numpy as np
import pytest
from mlx.utils import tree_flatten

import mlx_optim as optim
from benchmarks.full_queue import full_queue
from benchmarks.plan import (
    OPTIMIZERS,
    classification_loss,
    metal_queue,
    predicted_and_measured,
    transformer,
)
from mlx_optim.memory import LossGraph, Plan, UpdateGraph, predict_peak
from mlx_optim.quirks.tracing import is_compiling_on
from mlx_optim.training import Accumulate, Ema, Updater

on_cpu = pytest.mark.skipif(mx.default_device() != mx.cpu, reason="the bound is the CPU's")
MATRIX = 4 * 256 * 256


def cnn():
    layers = (nn.Conv2d(3, 8, 5, padding=2), nn.Conv2d(8, 8, 3, padding=1), nn.AvgPool2d(32))
    model = nn.Sequential(*layers, lambda x: x.flatten(1))
    return model, mx.random.normal((8, 32, 32, 3)), mx.arange(8)


@on_cpu
@pytest.mark.parametrize("name", ["AdamW", "Adafactor"])
def test_it_is_near_the_measured_peak_of_a_cnn(name, kernels, uncompiled):
    predicted, measured = predicted_and_measured(cnn, OPTIMIZERS[name])
    assert 0.95 <= predicted / measured <= 1.15


@on_cpu
@pytest.mark.slow
def test_so_it_is_where_muon_s_temporaries_are_most_of_the_peak(compiled):
    predicted, measured = predicted_and_measured(transformer, OPTIMIZERS["Muon"])
    assert 0.95 <= predicted / measured <= 1.15


def test_nothing_is_changed_or_allocated(either_mode):
    class Counting(nn.Linear):
        def __call__(self, x):
            self.calls += 1
            return super().__call__(x)

    model = nn.Sequential(Counting(1024, 1024), nn.Dropout(0.5), nn.BatchNorm(1024))
    model.layers[0].calls, batch = 0, (mx.ones((4, 1024)), mx.arange(4))
    optimizer = Accumulate(Ema(optim.AdamW(1e-3, skip_nonfinite=True)), 1000)
    optimizer.init(model)
    mx.eval(model.parameters())

    def everything():
        key = mx.random.state[0].tolist()
        arrays = [id(x) for _, x in tree_flatten([model.state, optimizer.state])]
        return key, arrays, model.layers[0].calls, optimizer.steps, is_compiling_on()

    before, weight = everything(), copy.copy(model.layers[0].weight)
    mx.reset_peak_memory()
    others = mx.get_active_memory()
    assert not predict_peak(model, optimizer, classification_loss, *batch).caveats
    assert mx.get_peak_memory() - others < 100_000
    assert everything() == before and mx.array_equal(model.layers[0].weight, weight)


def test_a_loss_that_fails_leaves_the_model_usable():
    model = nn.Linear(3, 2)
    expected = model(mx.ones(3)).tolist()
    with pytest.raises(ValueError, match="shape"):
        predict_peak(model, optim.Sgd(0.1), lambda model, x: model(x).sum(), mx.ones((1, 4)))
    assert model(mx.ones(3)).tolist() == expected


def test_it_prints_as_a_table():
    model = nn.Linear(1000, 500)
    model.freeze(keys="bias")
    plan = predict_peak(model, optim.Lion(0.1), lambda model, x: model(x).sum(), mx.ones((1, 1000)))
    lines = str(plan).splitlines()
    assert lines[:5] == [
        "Predicted memory, which peaks in training:",
        "  Frozen weights     2.00 kB",
        "  Trained weights    2.00 MB",
        "  Optimizer state    2.00 MB",
        "  Gradients          2.00 MB",
    ]
    assert lines[-1] == f"Peak  {plan.peak / 1e6:.2f} MB"


@pytest.mark.parametrize("new_optimizer", [optim.Lion, mlx.optimizers.Lion])
def test_models_and_losses_are_as_for_compile_step(new_optimizer):
    module, x = nn.Linear(256, 256, bias=False), mx.ones((2, 256))
    weights = {"weight": module.weight}
    plans = [
        predict_peak(module, new_optimizer(0.1), lambda model, x: model(x).sum(), x),
        predict_peak(module, new_optimizer(0.1), lambda x: (module(x).sum(), x[0, 0]), x),
        predict_peak(
            weights, new_optimizer(0.1), lambda w, x: (x["x"] @ w["weight"].T).sum(), {"x": x}
        ),
        predict_peak(module, new_optimizer(0.1), lambda x: module(x).sum(), np.array(x)),
    ]
    for plan in plans:
        assert plan.peak == pytest.approx(plans[0].peak, rel=0.01)
        assert plan.sizes["Gradients"] == MATRIX <= plan.sizes["Optimizer state"] < 1.01 * MATRIX


def test_the_batch_and_a_second_model_count():
    model, teacher, x = nn.Linear(256, 1), nn.Linear(256, 256), mx.ones((512, 256))

    def peak(loss_fn):
        return predict_peak(model, optim.Sgd(0.1), loss_fn, x).peak

    alone = peak(lambda model, x: model(x).sum())
    assert alone == pytest.approx(x.nbytes, rel=0.05)
    with_teacher = peak(lambda model, x: model(x).sum() + teacher(x[0]).sum())
    assert with_teacher - alone == pytest.approx(MATRIX, rel=0.05)


def test_a_second_model_is_left_as_it_was():
    model, critic = nn.Linear(4, 4), nn.BatchNorm(4)
    holder = SimpleNamespace(critic=critic)
    predict_peak(model, optim.Sgd(0.1), lambda m, x: holder.critic(m(x)).sum(), mx.ones((2, 4)))
    assert critic.running_mean.tolist() == [0] * 4


def test_an_updater_s_clipping_counts(kernels):
    model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(64)))
    config = {"optimizer": "lion", "learning_rate": 0.1, "gradient_clip_global_norm": 1.0}
    updater = Updater(config=config, network=model)
    updater.create_optimizer()
    plan = predict_peak(model, updater, lambda model, x: model(x).sum(), mx.ones((1, 1024)))
    assert plan.sizes["Gradients"] == plan.sizes["Trained weights"]


@pytest.mark.parametrize("optimizer", [None, optim.AdamW, optim.AdamWBuilder(1e-3)])
def test_what_is_no_optimizer_is_refused(optimizer):
    with pytest.raises(optim.BuildError, match="Expected an optimizer"):
        predict_peak(nn.Linear(2, 2), optimizer, lambda model: model.bias.sum())


def test_a_function_that_was_checkpointed_beforehand_is_refused_with_the_remedy():
    model, wrapped, x = nn.Linear(4, 4), mx.checkpoint(mx.tanh), mx.ones((2, 4))
    with pytest.raises(ValueError, match="Wrap it where it is called"):
        predict_peak(model, optim.Sgd(0.1), lambda m: wrapped(m(x)).sum())
    assert predict_peak(model, optim.Sgd(0.1), lambda m: mx.checkpoint(mx.tanh)(m(x)).sum()).peak


def test_an_update_that_needs_real_values_says_so():
    model = nn.Linear(256, 256, bias=False)
    plan = predict_peak(model, optim.LBFGS(), lambda model, x: model(x).sum(), mx.ones((1, 256)))
    assert "temporary arrays cannot be predicted" in str(plan)
    assert plan.sizes["Gradients"] == MATRIX


@on_cpu
def test_computing_the_averages_is_planned(kernels, uncompiled):
    others, model = mx.get_active_memory(), nn.Linear(512, 512, bias=False)
    model.set_dtype(mx.bfloat16)
    optimizer = Ema(optim.Sgd(0.1, precision="bfloat16"), precision="int8")
    plan = Plan.of(UpdateGraph(model, optimizer, with_averages=True), [])
    optimizer.update(model, model.parameters())
    mx.eval(model.parameters(), optimizer.state)
    mx.synchronize()
    mx.clear_cache()  # a buffer from the cache may be larger than was asked for
    mx.reset_peak_memory()
    with full_queue():
        mx.eval(optimizer.averaged_parameters(model))
    assert plan.moment == "in computing the averaged weights"
    assert 0.95 <= plan.peak / (mx.get_peak_memory() - others) <= 1.15


@on_cpu
def test_a_full_queue_holds_the_inputs_of_even_the_quickest_operations():
    mx.eval(x := mx.zeros(1024) + 0)
    for _ in range(20):
        mx.clear_cache()
        mx.reset_peak_memory()
        with full_queue():
            others = mx.get_active_memory()
            mx.eval(reduce(lambda x, _: mx.cumsum(x), range(50), x))
        assert mx.get_peak_memory() - others == pytest.approx(50 * x.nbytes, abs=8)


def workspace_of(shape, weight_shape, **options):
    """In elements: what a convolution adds to its input, its weight and its output."""
    model, x = {"weight": mx.zeros(weight_shape)}, mx.zeros(shape)

    def convolve(model, x):
        return mx.conv_general(x, model["weight"], **options)

    loss = LossGraph(model, convolve, x, is_training=False)
    plan = Plan.of(UpdateGraph(model, optim.Sgd(0.1)), [loss])
    return plan.sizes["Activations"] // 4 - x.size - convolve(model, x).size


CONVOLUTIONS = [
    ((4, 400, 8), (8, 5, 8), {"padding": 2}),
    ((4, 400, 8), (8, 5, 2), {"groups": 4, "stride": 2}),
    ((2, 40, 40, 8), (16, 3, 3, 8), {"flip": True}),
    ((2, 40, 40, 8), (16, 3, 3, 8), {"kernel_dilation": 2}),
    ((2, 40, 40, 8), (8, 3, 3, 1), {"groups": 8}),
    ((1, 10, 10, 10, 4), (4, 3, 3, 3, 4), {"padding": 1}),
]


@on_cpu
@pytest.mark.parametrize("shape, weight_shape, options", CONVOLUTIONS)
def test_the_cpu_s_workspace_is_as_measured(shape, weight_shape, options):
    mx.eval(x := mx.zeros(shape), weight := mx.zeros(weight_shape))
    mx.synchronize()
    mx.clear_cache()  # a buffer from the cache may be larger than was asked for
    mx.reset_peak_memory()
    others = mx.get_active_memory()
    with full_queue():
        mx.eval(output := mx.conv_general(x, weight, **options))
    measured = (mx.get_peak_memory() - others) / 4 - output.size
    assert workspace_of(shape, weight_shape, **options) == pytest.approx(measured, abs=8)


@pytest.mark.parametrize(
    "shape, weight_shape, options, expected",
    [
        ((2, 32, 32, 16), (32, 3, 3, 16), {}, 0),
        ((2, 32, 32, 8), (16, 3, 3, 8), {}, 2 * 32 * 32 * 16 + 16 * 9 * 16),
        ((2, 100, 8), (16, 5, 8), {}, 2 * 96 * 5 * 8),
        # Winograd: the filter, the input padded to 68 x 68, and 11 x 11 tiles in and out.
        (
            (1, 64, 64, 128),
            (128, 3, 3, 128),
            {"padding": 1},
            64 * 128 * 128 + 68 * 68 * 128 + 2 * 64 * 121 * 128,
        ),
    ],
    ids=["implicit", "padded channels", "unfolded", "Winograd"],
)
def test_metal_s_workspace_is_as_in_mlx_s_source(shape, weight_shape, options, expected):
    with metal_queue():
        assert workspace_of(shape, weight_shape, **options) == expected
