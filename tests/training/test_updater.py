"""`Updater`, `ScheduledOptimizer` and `LossScaler`."""

import importlib
import json
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_map

import mlx_optim as optim
from mlx_optim import checkpoint, schedules
from mlx_optim.training import LossScaler, ScheduledOptimizer, Updater, gradient_noise_
from reference import run_reference
from support import as_numpy, assert_close, assert_identical, gradient_stream, tensors

SHAPES = {"w": (4, 3), "bias": (3,)}
STEPS = gradient_stream(8, SHAPES)
ALLOWED = "num_allowed_consec_invalid_gradient_steps"
BLACKLIST = "weight_decay_modules_blacklist"


def weight(value=0.0):
    return {"w": mx.array(value)}


def make(network=None, rate=1.0, **config):
    network = weight() if network is None else network
    config = {"optimizer": "sgd"} | config
    return Updater(config=config, network=network, initial_learning_rate=rate)


def by_step(*, global_train_step, learning_rate, **_):
    return learning_rate / (1 + global_train_step)


def maybe_compiled(function, compile_it, *captured):
    if not compile_it:
        return function
    mx.enable_compile()
    return mx.compile(function, inputs=list(captured), outputs=list(captured))


both_ways = pytest.mark.parametrize("compile_it", [False, True], ids=["plain", "compiled"])


# Updater


def test_clips_by_value_then_by_norm_and_corrects_adams_bias():
    optimizer = {"class": "adamw", "weight_decay": 0.5, "epsilon": 0.1}
    config = {"gradient_clip_global_norm": 2, "gradient_clip": "0.9", "batch_size": 8}
    updater = make(tensors(0, SHAPES), 0.1, optimizer=optimizer, **config)
    clipped = []
    for gradients in STEPS:
        updater.step(gradients)
        cut = {key: g.clip(-0.9, 0.9) for key, g in as_numpy(gradients).items()}
        norm = np.sqrt(sum((g**2).sum() for g in cut.values()))
        clipped.append({key: g * min(1, 2 / norm) for key, g in cut.items()})
    for key, decay in (("w", 0.5), ("bias", 0)):
        options = {"lr": 0.1, "eps": 0.1, "weight_decay": decay, "bias_correction": True}
        assert_close(
            updater.network[key], run_reference("AdamW", options, tensors(0, SHAPES), clipped)[key]
        )


def test_noise_is_truncated_and_comes_before_clipping():
    zeros = mx.zeros(4000)
    noisy, clipped = ({"w": zeros} for _ in range(2))
    make(noisy, gradient_noise=2).step({"w": zeros})
    make(clipped, gradient_noise=2, gradient_clip=1).step({"w": zeros})
    gradient_noise_(in_place := {"w": [zeros]}, 2)
    for noise in (noisy["w"], in_place["w"][0]):
        assert mx.abs(noise).max() <= 4
        assert noise.std().item() == pytest.approx(2 * 0.8796, rel=0.05)
    assert mx.abs(clipped["w"]).max() == 1


@pytest.mark.parametrize(
    ("extra", "decayed"),
    [
        ({}, {1}),
        ({BLACKLIST: []}, {0, 1, 2, 3}),
        ({BLACKLIST: [nn.Linear, "torch.nn.BatchNorm1d"]}, {0, 2}),
        ({BLACKLIST: "rf.LayerNorm"}, {0, 1, 3}),
        ({"groups": {"layers.0.*": {"weight_decay": 0.5}}}, {0, 1}),
    ],
)
def test_biases_and_blacklisted_layers_are_not_decayed(extra, decayed):
    network = nn.Sequential(nn.Embedding(2, 2), nn.Linear(2, 2), nn.LayerNorm(2), nn.BatchNorm(2))
    network.apply(mx.ones_like)
    updater = make(network, optimizer={"class": optim.AdamW, "weight_decay": 0.5} | extra)
    updater.step(tree_map(mx.zeros_like, network.trainable_parameters()))
    changed = {path for path, p in as_numpy(network.parameters()).items() if (p != 1).any()}
    assert changed == {f"layers.{index}.weight" for index in decayed}


def test_the_dynamic_learning_rate_sees_the_position_and_the_base_learning_rate():
    seen = []
    updater = make(rate=0.5, dynamic_learning_rate=lambda **now: seen.append(now) or by_step(**now))
    updater.set_current_train_step(global_train_step=4, epoch=2, epoch_continuous=1.5)
    assert updater.get_effective_learning_rate() == 0.1
    updater.set_learning_rate(2.0)
    updater.step(weight(1.0))
    assert seen[-1] == {
        "global_train_step": 4,
        "epoch": 2,
        "epoch_continuous": 1.5,
        "learning_rate": 2,
    }
    assert updater.network["w"].item() == pytest.approx(-0.4)
    with pytest.raises(optim.BuildError, match="learning_rate"):
        updater.set_learning_rate(-1)
    assert (updater.learning_rate, updater.get_effective_learning_rate()) == (2.0, 0.4)


def test_an_initial_learning_rate_of_one_gives_way_and_another_replaces_an_instances():
    for entry in ({"class": "sgd", "learning_rate": "0.25"}, optim.Sgd(0.25)):
        assert make(rate=1.0, optimizer=entry).get_effective_learning_rate() == 0.25
    assert make(rate=0.5, optimizer=optim.Sgd(0.25)).get_effective_learning_rate() == 0.5


def test_an_instance_keeps_its_schedule_and_gets_the_transforms_once():
    instance = optim.Sgd(schedules.piecewise([1.0, 0.5], [1]))
    updater = make(optimizer=instance, gradient_clip=2)
    updater.create_optimizer()
    for step in range(2):
        updater.set_current_train_step(global_train_step=step, epoch=1)
        updater.step(weight(9.0))
    assert updater.get_optimizer() is instance
    assert (updater.network["w"].item(), len(instance.transforms)) == (-3, 1)


def test_wrapped_and_multiple_optimizers_share_one_global_norm():
    multi = optim.MultiOptimizer([optim.Sgd(1.0), optim.Sgd(0.5)], ["a"])
    for optimizer, b in ((multi, -0.4), (optim.training.Ema(optim.Sgd(1.0)), -0.8)):
        model = {"a": mx.array(0.0), "b": mx.array(0.0)}
        updater = make(model, optimizer=optimizer, gradient_clip_global_norm=1, **{ALLOWED: 1})
        updater.step({"a": mx.array(mx.nan), "b": mx.array(4.0)})
        updater.step({"a": mx.array(3.0), "b": mx.array(4.0)})
        assert_close(model, {"a": -0.6, "b": b})


@both_ways
def test_one_invalid_step_too_many_in_a_row_raises(compile_it):
    updater = make(**{ALLOWED: 2})
    step = maybe_compiled(updater.step, compile_it, updater.network, updater.optimizer.state)

    def take(value):
        step(weight(value))
        updater.set_current_train_step(global_train_step=0, epoch=1)

    for value in (mx.nan, mx.inf, 1.0, mx.nan, mx.nan):
        take(value)
    with pytest.raises(RuntimeError, match="3 steps in a row"):
        take(mx.nan)
    assert updater.network["w"].item() == -1


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"grad_clip": 1}, "mean 'gradient_clip'"),
        ({"Gradient-Noise ": 1}, "mean 'gradient_noise'"),
        ({"clip_grad_norm": 1}, "mean 'gradient_clip_global_norm'"),
        ({"max_grad_norm": 1}, "mean 'gradient_clip_global_norm'"),
        ({"dynamic_lr": by_step}, "mean 'dynamic_learning_rate'"),
        ({"optimiser": "adam"}, "mean 'optimizer'"),
        ({"optimizer": None}, "needs an 'optimizer'"),
        ({"optimizer": {"name": "adam"}}, "needs a 'class'"),
        ({"optimizer": {"class": "adam", BLACKLIST: ["LayerNrom"]}}, "mean 'LayerNorm'"),
        ({"gradient_clip": -1}, "gradient_clip must be a number"),
        ({ALLOWED: 1.5}, "must be an integer"),
        ({"dynamic_learning_rate": 0.1}, "must be a function"),
        ({"dynamic_learning_rate": lambda **_: None}, "result of dynamic_learning_rate"),
    ],
)
def test_a_bad_config_is_named(config, message):
    with pytest.raises(optim.BuildError, match=message):
        make(**config)


def test_the_rest_of_a_config_is_left_alone():
    keys = ["batch_size", "learning_rate_file", "dropout", "gradient_checkpointing", 7]
    updater = make(rate=None, gradient_clip=0, gradient_noise=None)
    other = Updater(config=dict.fromkeys(keys, 0.1) | {"optimizer": "sgd"}, network=weight())
    assert repr(other) == repr(updater)
    assert updater.optimizer.transforms == ()


# LossScaler


@both_ways
def test_the_scale_backs_off_and_grows_again(compile_it):
    scaler, optimizer, model = LossScaler(8, growth_interval=2), optim.Sgd(1.0), weight()

    def step(slope):
        gradients = mx.grad(lambda weights: scaler.scale(slope * weights["w"]))(model)
        return scaler.step(optimizer, model, gradients)

    step = maybe_compiled(step, compile_it, model, optimizer.state, scaler.state)
    slopes = [1, mx.inf, 1, 1, 1, mx.nan, 1, 1]
    seen = [(step(mx.array(float(slope))).item(), scaler.get_scale()) for slope in slopes]
    assert seen == list(zip(np.isfinite(slopes), [8, 4, 4, 8, 8, 4, 4, 8]))
    assert (model["w"].item(), optimizer.step.item()) == (-6, 6)
    scaler.load_state_dict(LossScaler(64, backoff_factor=0.25).state_dict())
    step(mx.array(mx.inf))
    assert scaler.get_scale() == 16


def test_scaling_saves_float16_gradients_from_underflow():
    scaler, model = LossScaler(2**14), {"w": mx.array(0.0, mx.float16)}
    assert mx.grad(lambda m: m["w"] * 1e-4 * 1e-4)(model)["w"] == 0
    scaler.step(optim.Sgd(1e6), model, mx.grad(lambda m: scaler.scale(m["w"] * 1e-4 * 1e-4))(model))
    assert model["w"].item() == pytest.approx(-0.01, rel=0.01)


def test_overflows_at_start_up_are_not_invalid_steps_but_lasting_nans_are():
    updater, scaler = make({"w": mx.array(0.0, mx.float16)}, **{ALLOWED: 0}), LossScaler()
    for _ in range(9):  # 100 · 2⁹ is the first product that float16 can hold
        gradients = mx.grad(lambda m: scaler.scale(m["w"] * 100))(updater.network)
        updater.step(gradients, grad_scaler=scaler)
    assert (updater.network["w"].item(), scaler.get_scale()) == (-200, 2**9)
    with pytest.raises(RuntimeError, match="in a row"):
        for _ in range(25):
            updater.step(weight(mx.nan), grad_scaler=scaler)
    assert updater.network["w"].item() == -200


def test_a_compiled_step_must_capture_the_scale(compiled):
    scaler, optimizer = LossScaler(), optim.Sgd(1.0)
    with pytest.raises(RuntimeError, match=r"scaler\.state"):
        mx.compile(lambda gradients: scaler.step(optimizer, weight(), gradients))(weight())


@pytest.mark.parametrize(
    "option", ["init_scale", "growth_factor", "backoff_factor", "growth_interval"]
)
def test_a_bad_scaler_option_is_named(option):
    with pytest.raises(optim.BuildError, match=option):
        LossScaler(**{option: 0})


# ScheduledOptimizer


def moves(step, model, count, gradient=1.0):
    positions = [model["w"].item()]
    for _ in range(count):
        step(weight(gradient))
        positions.append(model["w"].item())
    return pytest.approx(-np.diff(positions), rel=1e-5)


@both_ways
def test_a_schedule_runs_for_its_period_and_its_last_learning_rate_stays(compile_it):
    ramp, model = schedules.linear_schedule(1.0, 11.0, 10), weight()
    wrapper = ScheduledOptimizer(optim.Sgd(0.0), ramp, 3, max_grad_norm=1)
    step = maybe_compiled(
        lambda g: wrapper.step(model, g), compile_it, model, wrapper.optimizer.state
    )
    assert wrapper.scheduler is ramp
    assert moves(step, model, 5, gradient=100.0) == [1, 2, 3, 3, 3]
    assert (wrapper.scheduler, wrapper.get_lr()) == (None, 3)
    wrapper.set_scheduler(ramp, 0)
    assert moves(step, model, 4) == [1, 2, 3, 4]
    wrapper.set_lr(0.5)
    assert moves(step, model, 2) == [0.5, 0.5]


def halving(optimizer):
    return schedules.get_scheduler("exponential", optimizer, {"gamma": 0.5})


def test_a_host_side_scheduler_advances_with_each_update():
    optimizer, model = optim.Sgd(8.0, skip_nonfinite=True), weight()
    wrapper = ScheduledOptimizer(optimizer, halving(optimizer), 3)
    assert wrapper.step(model, closure=lambda: (7, weight(mx.nan))) == 7
    assert moves(lambda g: wrapper.step(model, g), model, 4) == [8, 4, 2, 2]
    wrapper.set_scheduler(schedules.ReduceOnPlateau(optimizer, patience=0))
    assert moves(lambda g: wrapper.step(model, g), model, 2) == [2, 2]


def test_scheduled_optimizer_refuses_what_it_cannot_do(compiled):
    optimizer, model = optim.Sgd(1.0), weight()
    with pytest.raises(optim.BuildError, match="scheduler must be"):
        ScheduledOptimizer(optimizer, "cosine", max_grad_norm=1)
    assert optimizer.transforms == ()
    wrapper = ScheduledOptimizer(optimizer, halving(optimizer))
    with pytest.raises(optim.GradientError, match="either"):
        wrapper.step(model)
    with pytest.raises(optim.CheckpointError, match="set_scheduler"):
        ScheduledOptimizer(optimizer).load_state_dict(wrapper.state_dict())
    with pytest.raises(RuntimeError, match="on the host"):
        mx.compile(lambda g: wrapper.step(model, g), inputs=optimizer.state)(weight())


# Resuming


def test_an_updater_and_its_scaler_resume_exactly(tmp_path):
    def start(seed):
        mx.random.seed(seed)
        config = {"dynamic_learning_rate": by_step, "gradient_noise": 0.1, ALLOWED: 1}
        updater = make(tensors(seed, SHAPES), 0.1, optimizer="nadam", **config)
        return updater, LossScaler(2, growth_interval=3)

    def run(updater, scaler, steps):
        for step in steps:
            updater.step(STEPS[step], grad_scaler=scaler)
            updater.set_current_train_step(global_train_step=step, epoch=1)
        return as_numpy([updater.network, updater.optimizer.state, scaler.state])

    (first, scaler), (second, new_scaler) = start(0), start(1)
    first.set_learning_rate(0.3)
    run(first, scaler, range(4))
    checkpoint.save(tmp_path / "run", first.network, first, helpers={"scaler": scaler})
    checkpoint.load(tmp_path / "run", second.network, second, helpers={"scaler": new_scaler})
    assert_identical(run(second, new_scaler, range(4, 8)), run(first, scaler, range(4, 8)))

    third, _ = start(2)
    third.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert third.get_effective_learning_rate() == 0.3 / 8


def test_save_optimizer_remembers_the_invalid_steps_in_a_row(tmp_path):
    first, second = (make(optimizer="adam", **{ALLOWED: 1}) for _ in range(2))
    for value in (mx.nan, 1.0, mx.nan):
        first.step(weight(value))
    first.save_optimizer(tmp_path / "optimizer")
    second.load_optimizer(tmp_path / "optimizer")
    assert_identical(second.optimizer.state["w"], first.optimizer.state["w"])
    with pytest.raises(RuntimeError, match="2 steps in a row"):
        second.step(weight(mx.nan))


@pytest.mark.parametrize("stop", [2, 5], ids=["within", "after"])
@pytest.mark.parametrize("scheduler", [halving, lambda _: schedules.exponential_decay(8.0, 0.5)])
def test_a_scheduled_optimizer_resumes_a_scheduler_that_began_late(scheduler, stop, tmp_path):
    first, second = (ScheduledOptimizer(optim.Sgd(8.0)) for _ in range(2))
    first.step(model := weight(), weight(1.0))
    for wrapper in (first, second):
        wrapper.set_scheduler(scheduler(wrapper.optimizer), 4)
    moves(lambda g: first.step(model, g), model, stop)
    checkpoint.save(tmp_path / "run", optimizer=first)
    checkpoint.load(tmp_path / "run", optimizer=second)
    assert moves(lambda g: second.step(model, g), model, 3) == [8, 4, 2, 1, 1, 1, 1, 1][stop:][:3]


def test_the_example_learns_and_leaves_its_frozen_layer_alone(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    example = importlib.import_module("train_from_config")
    models = []
    monkeypatch.setattr(example, "accuracy", lambda m, *data: models.append(m) or score(m, *data))
    score = importlib.import_module("digits").accuracy
    assert example.main(["--epochs", "3"]) > 0.85
    mx.random.seed(0)
    assert_identical(models[0].layers[0].parameters(), nn.Linear(64, 128).parameters())


def test_a_compiled_step_that_differentiates_must_capture_the_optimizers_state(compiled):
    updater = make(model := nn.Linear(2, 1), optimizer="adam")

    def step(x):
        updater.step(nn.value_and_grad(model, lambda: model(x).square().sum())()[1])

    with pytest.raises(RuntimeError, match=r"optimizer\.state"):
        mx.compile(step, inputs=model.state, outputs=model.state)(mx.ones(2))
