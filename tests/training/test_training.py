"""`compile_step` and the wrappers."""

from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import pytest

import mlx_optim as optim
from mlx_optim import checkpoint
from mlx_optim.training import Accumulate, Ema, Lookahead, compile_step
from support import (
    as_numpy,
    assert_close,
    assert_identical,
    build,
    every_rule,
    gradient_stream,
    stepper,
    tensors,
    train,
)
from tools.record_checkpoint import advance, new_run

SHAPES = {"vector": (5,), "matrix": (4, 3)}
STEPS = gradient_stream(12, SHAPES)
NAN = {key: mx.full(shape, mx.nan) for key, shape in SHAPES.items()}


@pytest.fixture(params=[False, True], ids=["plain", "inside mx.compile"])
def compile_it(request, compiled):
    return request.param


def small_model():
    mx.random.seed(3)
    return nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.5), nn.Linear(2, 1))


def total(model, x):
    return model(x).sum()


def test_compile_step_follows_freezing_modes_and_the_random_state(either_mode):
    def plain_step(model, optimizer, loss_fn):
        return lambda x: optimizer.minimize(
            model, lambda: nn.value_and_grad(model, loss_fn)(model, x)
        )

    def run(make_step):
        model = small_model()
        step, losses = make_step(model, optim.Sgd(0.1, momentum=0.5), total), []
        first = model.layers[0]
        for change in (first.freeze, first.unfreeze, model.eval, first.freeze, model.train):
            change()
            losses += [step(mx.ones((4, 2))) for _ in range(2)]
        return [losses, model.parameters()]

    assert_close(run(compile_step), run(plain_step))


def test_compile_step_takes_closures_extras_and_dicts(either_mode):
    model, x = small_model().eval(), mx.ones((4, 2))
    expected = total(model, x).item()
    assert compile_step(model, optim.Sgd(0.0), total)(model, x).item() == pytest.approx(expected)
    loss, extra = compile_step(model, optim.Sgd(0.0), lambda x: (total(model, x), x.sum()))(x)
    assert (loss.item(), extra.item()) == pytest.approx((expected, 8))
    weights = {"w": mx.ones(2)}
    compile_step(weights, optim.Sgd(0.25), lambda w, x: (w["w"] * x).sum())(x)
    assert weights["w"].tolist() == [0, 0]


def test_a_failing_loss_leaves_the_run_usable(either_mode):
    model, optimizer = small_model(), optim.Sgd(0.1, momentum=0.5)
    step = compile_step(model, optimizer, total)
    step(mx.ones((4, 2)))
    before = as_numpy([model.parameters(), optimizer.state])
    for _ in range(2):
        with pytest.raises(ValueError, match="addmm"):
            step(mx.ones((4, 7)))
    assert_identical([model.parameters(), optimizer.state], before)
    step(mx.ones((4, 2)))
    assert optimizer.step.item() == 2


def means_of_three():
    return [
        {k: sum(step[k] for step in STEPS[i : i + 3]) / 3 for k in SHAPES} for i in range(0, 12, 3)
    ]


@every_rule
@pytest.mark.parametrize(
    "when", [None, mx.array(True)], ids=["decided on the host", "on the device"]
)
def test_micro_batches_equal_one_large_batch(name, when):
    optimizer, model = Accumulate(build(name), 3), tensors(0, SHAPES)
    for gradients in STEPS:
        optimizer.update(model, gradients, when=when)
    assert_close(model, train(build(name), tensors(0, SHAPES), means_of_three()))
    assert optimizer.step.item() == 4


def test_a_bad_micro_batch_costs_only_its_large_batch(compile_it):
    def inner():
        clip = optim.transforms.clip_by_global_norm(1.0)
        return optim.Sgd(
            optim.schedules.linear_schedule(1, 0, 5), transforms=[clip], skip_nonfinite=True
        )

    optimizer = Accumulate(inner(), 3)
    model = train(optimizer, tensors(0, SHAPES), [STEPS[0], NAN, STEPS[1], *STEPS], compile_it)
    assert_close(model, train(inner(), tensors(0, SHAPES), means_of_three()))
    assert optimizer.metrics["skipped_steps"].item() == 1


def test_ema_follows_its_formula_and_ignores_skipped_steps(compile_it):
    optimizer, model = Ema(optim.Sgd(0.1, skip_nonfinite=True), decay=0.8), tensors(0, SHAPES)
    weights, total = as_numpy(model), dict.fromkeys(SHAPES, 0.0)
    for gradients in map(as_numpy, STEPS):
        weights = {k: weights[k] - 0.1 * gradients[k] for k in SHAPES}
        total = {k: 0.8 * total[k] + 0.2 * weights[k] for k in SHAPES}
    average = {k: total[k] / (1 - 0.8 ** len(STEPS)) for k in SHAPES}
    train(optimizer, model, [NAN, *STEPS[:5], NAN, *STEPS[5:]], compile_it)
    assert_close(optimizer.averaged_parameters(model), average)
    with optimizer.averaged(model):
        assert_close(model, average)
        with pytest.raises(optim.GradientError, match="averaged weights"):
            optimizer.update(model, STEPS[0])
    assert_close(model, weights)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("decay", [0.999, optim.schedules.linear_schedule(0.999, 0.9, 10)])
def test_ema_keeps_nothing_of_the_untrained_weights(decay, precision):
    optimizer = Ema(optim.Sgd(1.0), decay, precision=precision)
    for _ in range(2):
        optimizer.state, gradients = {}, [{"w": -mx.ones(1)}, *[{"w": mx.zeros(1)}] * 9]
        model = train(optimizer, {"w": mx.zeros(1)}, gradients)
        assert optimizer.averaged_parameters(model)["w"].item() == 1


@pytest.mark.parametrize("version", [1, 2])
def test_a_released_ema_goes_on_uncorrected(version, tmp_path):
    run, file = new_run(), Path(__file__).parents[1] / f"data/format{version}.safetensors"
    for _ in range(2):  # and again from a file of this release
        checkpoint.load(file, **run)
        before = as_numpy(run["optimizer"].averaged_parameters(run["model"]))["layers.2.bias"]
        advance(**run)
        after = run["optimizer"].averaged_parameters(run["model"])["layers"][2]["bias"]
        assert_close(after, 0.9 * before + 0.1 * run["model"].layers[2].bias)
        checkpoint.save(file := tmp_path / "run", **run)


def test_lookahead_follows_its_formula_and_ignores_skipped_steps(compile_it):
    optimizer, model = Lookahead(optim.Sgd(0.1, skip_nonfinite=True), 5, 0.25), tensors(0, SHAPES)
    fast, slow = as_numpy(model), as_numpy(model)
    for count, gradients in enumerate(map(as_numpy, STEPS), start=1):
        fast = {k: fast[k] - 0.1 * gradients[k] for k in SHAPES}
        if count % 5 == 0:
            fast = slow = {k: slow[k] + 0.25 * (fast[k] - slow[k]) for k in SHAPES}
    assert_close(train(optimizer, model, [*STEPS[:4], NAN, *STEPS[4:]], compile_it), fast)


def test_lookahead_adds_up_small_steps_in_bfloat16():
    optimizer = Lookahead(optim.Sgd(2.0**-12, precision="float32"), steps=4, alpha=0.5)
    model = train(optimizer, {"w": mx.ones(1, mx.bfloat16)}, [{"w": mx.ones(1)}] * 256)
    assert model["w"].item() == 1 - 0.5 * 256 * 2.0**-12
    optimizer = Lookahead(optim.Sgd(2.0**-12), steps=4, alpha=0.5)
    model = train(optimizer, {"w": mx.ones(4096, mx.bfloat16)}, [{"w": mx.ones(4096)}] * 256)
    assert model["w"].astype(mx.float32).mean().item() == pytest.approx(1 - 2.0**-5, abs=1e-3)


def test_wrappers_nest(compile_it):
    nested = Ema(Lookahead(Accumulate(optim.Sgd(0.1), 3), 2), 0.5)
    flat = Ema(Lookahead(optim.Sgd(0.1), 2), 0.5)
    model = train(nested, tensors(0, SHAPES), STEPS, compile_it)
    expected = train(flat, tensors(0, SHAPES), means_of_three())
    assert_close(
        [model, nested.averaged_parameters(model)], [expected, flat.averaged_parameters(expected)]
    )


def test_a_skipped_batch_stays_out_of_batch_norms_statistics(either_mode):
    model = nn.BatchNorm(2, momentum=0.5)
    step = compile_step(model, optim.Sgd(0.0, skip_nonfinite=True), total)
    for value in (4.0, mx.nan, 4.0):
        step(mx.full((4, 2), value))
    assert model.running_mean.tolist() == [3, 3]


@pytest.mark.parametrize("when", [None, mx.array(True)], ids=["on the host", "on the device"])
def test_accumulate_never_applies_a_stale_sum(when):
    model, optimizer = nn.Linear(1, 1), Accumulate(optim.Sgd(1.0), 2)
    before, weight = model.bias, {"weight": mx.zeros((1, 1))}
    optimizer.update(model, weight | {"bias": mx.array([100.0])}, when=when)
    with pytest.raises(optim.GradientError, match="no gradient for 'bias'"):
        optimizer.update(model, weight, when=when)
    optimizer.update(model.freeze(keys="bias"), weight, when=when)
    for _ in range(2):
        optimizer.update(model.unfreeze(), weight | {"bias": mx.zeros(1)}, when=when)
    assert (model.bias.item(), optimizer.step.item()) == (before.item(), 2)


def test_lookahead_respects_weights_set_from_outside():
    optimizer, model, pull = Lookahead(optim.Sgd(0.25), 2), {"w": mx.ones(1)}, {"w": mx.ones(1)}
    optimizer.update(model, pull)
    model["w"] = mx.array([8.0])
    optimizer.update(model, pull)
    assert model["w"].item() == 8 - 0.25 + 0.5 * (0.25 + 0.25)


def test_a_compiled_step_on_averaged_weights_is_noticed(compiled):
    optimizer, model = Ema(optim.Sgd(0.1, skip_nonfinite=True), decay=0.8), tensors(0, SHAPES)
    step = stepper(optimizer, model, compile_it=True)
    for gradients in STEPS[:2]:
        step(gradients)
    with pytest.raises(optim.GradientError, match="averaged weights"), optimizer.averaged(model):
        step(STEPS[2])


def test_a_batch_of_no_weight_takes_no_step():
    optimizer, model = optim.training.Accumulate(optim.AdamW(0.1), 2), {"w": mx.ones(3)}
    for weight in (0, 0):
        optimizer.update(model, {"w": mx.full(3, mx.nan)}, weight=weight)
    assert model["w"].tolist() == [1, 1, 1] and optimizer.step.item() == 0
    for weight in (0, 2):
        optimizer.update(model, {"w": mx.ones(3)}, weight=weight)
    assert model["w"].max().item() < 1 and optimizer.step.item() == 1
