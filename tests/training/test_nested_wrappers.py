"""What holds an optimizer offers all that it does, and shares nothing by accident."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import mlx_optim as optim
from mlx_optim import checkpoint
from mlx_optim.distributed import Sharded
from mlx_optim.training import (
    Accumulate,
    Ema,
    Lookahead,
    LossScaler,
    ScheduledOptimizer,
    Updater,
    compile_step,
)
from support import assert_close, assert_identical, build, gradient_stream, tensors, train

pytestmark = pytest.mark.usefixtures("either_path")

WRAPPERS = {
    "Accumulate": lambda inner: Accumulate(inner, 1),
    "Lookahead": lambda inner: Lookahead(inner, 2, alpha=1.0),
    "Sharded": Sharded,
    "MultiOptimizer": lambda inner: optim.MultiOptimizer([inner]),
    "nested": lambda inner: Accumulate(Sharded(optim.MultiOptimizer([inner])), 1),
}


def scalar():
    return {"w": mx.zeros(())}


def gradient(value):
    return {"w": mx.array(float(value))}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_the_average_reaches_through_anything(wrap):
    optimizer, model = wrap(optim.ScheduleFreeSgd(0.1)), scalar()
    train(optimizer, model, [gradient(1)] * 4)
    with optimizer.averaged(model):
        assert model["w"].item() == pytest.approx(-0.25)  # the mean of −0.1, ..., −0.4
    assert_identical(wrap(optim.Sgd(0.1)).averaged_parameters(model), model)


def test_a_parameter_that_changes_parts_leaves_its_average_behind():
    model, optimizer = (
        nn.Module(),
        optim.MultiOptimizer([optim.ScheduleFreeSgd(0.1), optim.Sgd(1.0)]),
    )
    model.w = mx.zeros(())
    for part in (0, 1):
        optim.parameters.set_optimizer_id(model, "w", part)
        train(optimizer, model, [gradient(1)] * 4)
    assert_identical(optimizer.averaged_parameters(model), model.parameters())


def test_options_can_be_read_and_configured_through_wrappers():
    optimizer = Ema(Accumulate(Sharded(inner := optim.AdamW(0.1)), 2))
    optimizer.configure(weight_decay=0.3)
    assert optimizer.weight_decay == inner.weight_decay == 0.3 and optimizer.epsilon == 1e-8
    assert not hasattr(optimizer, "momentum")


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_an_average_does_not_depend_on_freezing_later(precision):
    model = nn.Module()
    model.w = mx.zeros(())
    train(optimizer := Ema(optim.Sgd(0.1), 0.9, precision=precision), model, [gradient(1)] * 20)
    before = optimizer.averaged_parameters(model)
    expected = np.average(-0.1 * np.arange(1, 21), weights=0.9 ** np.arange(19, -1, -1))
    assert before["w"].item() == pytest.approx(
        expected, abs=1e-3 if precision == "float32" else 0.03
    )
    optim.parameters.freeze_weights(model, "w")
    model.freeze()
    assert_identical(optimizer.averaged_parameters(model), before)


@pytest.mark.parametrize("compile_it", [False, True])
@pytest.mark.parametrize("is_saved", [False, True])
def test_nor_on_weights_that_were_replaced_before_the_first_update(
    compile_it, is_saved, compiled, tmp_path
):
    optimizer, model = Ema(optim.Sgd(1.0), 0.5), {"w": mx.array(100.0)}
    optimizer.init(model)
    if is_saved:
        optimizer.save(tmp_path / "state")
        optimizer.load(tmp_path / "state")
    model["w"] = mx.zeros(())
    assert optimizer.averaged_parameters(model)["w"].item() == 0
    train(optimizer, model, [gradient(1)] * 3, compile_it)
    assert optimizer.averaged_parameters(model)["w"].item() == pytest.approx(-(1 + 4 + 12) / 7)


ACCUMULATORS = {
    "alone": lambda steps: Accumulate(optim.Sgd(1.0), steps),
    "inside": lambda steps: Ema(Lookahead(Accumulate(optim.Sgd(1.0), steps), alpha=1.0)),
    "outside": lambda steps: Accumulate(Sharded(optim.Sgd(1.0)), steps),
    "part": lambda steps: optim.MultiOptimizer([Accumulate(optim.Sgd(1.0), steps)]),
    "nested": lambda steps: Accumulate(Accumulate(optim.Sgd(1.0), 2), steps // 2),
}
every_accumulator = pytest.mark.parametrize("make", ACCUMULATORS.values(), ids=ACCUMULATORS)


@every_accumulator
@pytest.mark.parametrize("compile_it", [False, True])
def test_micro_batches_count_by_their_weight(make, compile_it, compiled):
    optimizer, model = make(4), scalar()

    def step(gradients, weight):
        optimizer.update(model, gradients, weight=weight)

    if compile_it:
        step = mx.compile(step, inputs=[model, optimizer.state], outputs=[model, optimizer.state])
    for value, tokens in [(np.nan, 0), (10, 1), (0, 5), (0, 4), (1, 1), (2, 1), (3, 1), (4, 7)]:
        step(gradient(value), mx.array(tokens))
    assert model["w"].item() == pytest.approx(-1 - 3.4)


@every_accumulator
@pytest.mark.parametrize("compile_it", [False, True])
@pytest.mark.parametrize("values", [(1, 2, 3, 4, 10, 20), (1, 2, 3, 4, 10, 20, 60)])
def test_flush_applies_a_short_last_batch_once(make, compile_it, values, compiled):
    optimizer, model = make(4), scalar()
    optimizer.flush(model)
    train(optimizer, model, map(gradient, values), compile_it)
    for _ in range(2):
        optimizer.flush(model)
        assert model["w"].item() == pytest.approx(-2.5 - np.mean(values[4:]))
        assert optimizer.step.item() == 2
    train(optimizer, model, [gradient(1)] * 4, compile_it)
    assert model["w"].item() == pytest.approx(-3.5 - np.mean(values[4:]))


def test_flush_leaves_the_other_parts_alone():
    optimizer = optim.MultiOptimizer([Accumulate(optim.Sgd(1.0), 4), optim.Sgd(1.0, 0.5)], ["a"])
    model = train(
        optimizer, {"a": mx.zeros(()), "b": mx.zeros(())}, [{"a": mx.ones(()), "b": mx.ones(())}]
    )
    optimizer.flush(model)
    assert (model["a"].item(), model["b"].item()) == (-1, -1)


def test_parts_are_flushed_as_one_step():
    parts = [Accumulate(optim.Sgd(1.0), 4) for _ in range(2)]
    optimizer = Ema(optim.MultiOptimizer(parts, ["a"]), 0.5)
    model = train(
        optimizer, {"a": mx.zeros(()), "b": mx.zeros(())}, [{"a": mx.ones(()), "b": mx.ones(())}]
    )
    optimizer.flush(model)
    train(optimizer, model, [{"a": mx.ones(()), "b": mx.ones(())}])
    optimizer.flush(model)
    assert_close(optimizer.averaged_parameters(model), dict.fromkeys("ab", -(1 + 2 * 2) / 3))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_spoils_one_batch(bad):
    optimizer, model = Accumulate(optim.Sgd(1.0, skip_nonfinite=True), 2), scalar()
    for weight in (bad, 1.0, 1.0, 1.0):
        optimizer.update(model, gradient(1), weight=mx.array(weight))
    assert (model["w"].item(), optimizer.metrics["skipped_steps"].item()) == (-1, 1)


def test_batches_may_train_different_parameters_under_a_loss_scaler():
    optimizer, model = Accumulate(optim.Sgd(1.0), 2), {"a": mx.zeros(()), "b": mx.zeros(())}
    for name in "aabb":
        LossScaler(1.0).step(optimizer, model, {name: mx.ones(())})
    assert [x.item() for x in model.values()] == [-1, -1]


def test_weights_survive_a_checkpoint_within_a_batch(tmp_path):
    first, second, model = Accumulate(optim.Sgd(1.0), 3), Accumulate(optim.Sgd(1.0), 3), scalar()
    first.update(model, gradient(10), weight=1)
    first.save(tmp_path / "state")
    second.load(tmp_path / "state")
    second.update(model, gradient(0), weight=9)
    second.flush(model)
    assert model["w"].item() == pytest.approx(-1)


@pytest.mark.parametrize(("make", "weight"), [(Ema, 1), (ACCUMULATORS["alone"], -1)])
def test_a_weight_that_cannot_count_is_refused(make, weight):
    with pytest.raises(optim.GradientError, match="weight"):
        make(optim.Sgd(1.0) if make is Ema else 2).update(scalar(), gradient(1), weight=weight)


@pytest.mark.parametrize("outer", [lambda x: x, Ema], ids=["bare", "in Ema"])
@pytest.mark.parametrize("steps", [None, 2])
def test_between_batches_a_file_fits_any_accumulation(outer, steps, tmp_path):
    def resumed():
        return outer(build("AdamW") if steps is None else Accumulate(build("AdamW"), steps))

    batches, model, saved = gradient_stream(2), tensors(0), outer(Accumulate(build("AdamW"), 4))
    checkpoint.save(tmp_path / "between", train(saved, model, [batches[0]] * 4), saved)
    checkpoint.save(tmp_path / "within", train(saved, model, batches[:1]), saved)
    checkpoint.load(tmp_path / "between", model, optimizer := resumed())
    train(optimizer, model, batches[1:] * (steps or 1))
    assert_close(model, train(build("AdamW"), tensors(0), batches))
    with pytest.raises(optim.CheckpointError, match=r"within a batch|steps=4"):
        resumed().load(tmp_path / "within")


@pytest.mark.parametrize("compile_it", [False, True])
def test_one_loss_scaler_serves_two_optimizers(compile_it, compiled):
    scaler, models = LossScaler(8.0), [scalar(), scalar()]
    optimizers = [optim.Sgd(1.0), optim.Sgd(1.0)]

    def step(slopes):
        gradients = mx.grad(lambda m: scaler.scale(m[0]["w"] * slopes[0] + m[1]["w"] * slopes[1]))(
            models
        )
        for arguments in zip(optimizers, models, gradients):
            scaler.step(*arguments)

    state = [models, scaler.state, [optimizer.state for optimizer in optimizers]]
    step = mx.compile(step, inputs=state, outputs=state) if compile_it else step
    for slopes, scale in [((np.inf, 1), 4), ((1, 1), 4), ((np.inf, np.inf), 2), ((1, 1), 2)]:
        step(mx.array(slopes, mx.float32))
        assert scaler.get_scale() == scale
    assert [model["w"].item() for model in models] == [-2, -3]


@pytest.mark.parametrize("way", ["plain", "compiled", "by hand"])
def test_a_second_loss_has_the_scale_that_the_first_left(way, compiled):
    scaler, model = LossScaler(8.0), scalar()
    scale = (lambda loss: loss * scaler.get_scale()) if way == "by hand" else scaler.scale
    gradients = mx.grad(lambda m, slope: scale(m["w"] * slope))
    if way == "compiled":
        gradients = mx.compile(gradients, inputs=scaler.state)
    for slope, optimizer in [(np.inf, optim.Sgd(1.0)), (1.0, optim.Sgd(1.0))]:
        scaler.step(optimizer, model, gradients(model, mx.array(slope)))
    assert model["w"].item() == -1


@pytest.mark.parametrize("wrap", [lambda x: x, *WRAPPERS.values()], ids=["bare", *WRAPPERS])
def test_two_drivers_of_one_optimizer_each_have_their_own_clipping(wrap):
    optimizer = wrap(optim.Sgd(1.0, transforms=[optim.transforms.clip_by_value(50)]))
    drivers = {limit: ScheduledOptimizer(optimizer, max_grad_norm=limit) for limit in (1, 5, 0)}
    for limit in (0, 5, 1, 0):
        drivers[limit].step(model := scalar(), gradient(20))
        assert model["w"].item() == pytest.approx(-(limit or 20))


def test_a_drivers_clipping_outlasts_new_transforms():
    driver = ScheduledOptimizer(optimizer := optim.Sgd(1.0), max_grad_norm=5)
    optimizer.transforms = [optim.transforms.clip_by_value(10)]
    driver.step(model := scalar(), gradient(20))
    assert model["w"].item() == pytest.approx(-5)


def test_a_second_driver_inherits_neither_the_guard_nor_the_schedule():
    optimizer, model = optim.Sgd(1.0), scalar()
    config = {
        "optimizer": optimizer,
        "gradient_clip": 1,
        "num_allowed_consec_invalid_gradient_steps": 1,
    }
    Updater(config=config, network=model)
    Updater(config={"optimizer": optimizer}, network=model)
    assert (optimizer.transforms, optimizer.skip_nonfinite) == ((), False)
    Updater(config=config, network=model)
    optimizer.skip_nonfinite = True
    Updater(config={"optimizer": optimizer}, network=model)
    assert optimizer.skip_nonfinite
    ScheduledOptimizer(optimizer, optim.schedules.linear_schedule(1, 0, 2))
    second = ScheduledOptimizer(optimizer)
    for _ in range(3):
        second.step(model, gradient(1))
    assert model["w"].item() == -3


@pytest.mark.parametrize("slow_first", [True, False])
def test_a_part_that_steps_seldom_does_not_hold_back_the_whole(slow_first):
    parts = [Accumulate(optim.Sgd(1.0), 4), optim.Sgd(1.0)]
    clip = optim.transforms.clip_by_value(lambda step: step + 1.0)
    multi = optim.MultiOptimizer(
        parts[:: 1 if slow_first else -1], ["slow" if slow_first else "w"], transforms=[clip]
    )
    model = scalar() | {"slow": mx.zeros(())}
    train(multi, model, [gradient(9) | {"slow": mx.ones(())}] * 3)
    assert (multi.step.item(), model["w"].item()) == (3, -6)


def test_a_wrapper_counts_only_the_steps_that_some_part_takes():
    multi = optim.MultiOptimizer([Accumulate(optim.Sgd(1.0), 2)])
    model = train(optimizer := Ema(multi, 0.5), scalar(), [gradient(1)] * 4)
    assert optimizer.averaged_parameters(model)["w"].item() == pytest.approx(-(1 + 2 * 2) / 3)


def test_one_optimizer_cannot_be_in_two_parts():
    with pytest.raises(optim.BuildError, match="separate"):
        optim.MultiOptimizer([Ema(shared := optim.Sgd(0.1)), shared], ["a"])


def test_compile_step_finds_the_model_under_any_name(compiled):
    def loss(net, x, mask=None):
        return (net(x) * mask).sum()

    def closed_over(x, mask, scale=1):
        return loss(model, x, mask) * scale

    def indexing(net, x, mask=None):
        return (net["weight"] * x * mask).sum()

    for function in (loss, closed_over, indexing):
        model = nn.Linear(1, 1, bias=False)
        model.weight = mx.zeros((1, 1))
        compile_step(model, optim.Sgd(1.0), function)(mx.ones((2, 1)), mx.array([[1.0], [2.0]]))
        assert model.weight.item() == -3


def test_compile_step_traces_a_long_period_only_a_few_times(compiled):
    traces, target = [], tensors(1, {"w": (3, 2)})["w"]

    def loss(model):
        traces.append(1)
        return mx.sum((model["w"] - target) ** 4)

    models = [tensors(0, {"w": (3, 2)}) for _ in range(2)]
    optimizers = [optim.SOAP(0.01, precondition_frequency=12) for _ in range(2)]
    step = compile_step(models[0], optimizers[0], loss)
    for _ in range(30):
        step()
    assert len(traces) <= 4
    for _ in range(30):
        optimizers[1].update(models[1], mx.grad(loss)(models[1]))
    assert optimizers[0].state["w"]["clock"].shape == optimizers[1].state["w"]["clock"].shape
    assert_close(*models, atol=1e-3)
