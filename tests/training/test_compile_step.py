"""`compile_step` with other models, with drivers and with weighted micro-batches."""

import gc
import weakref
from functools import partial
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import pytest

import mlx_optim as optim
from mlx_optim import schedules
from mlx_optim.training import Accumulate, ScheduledOptimizer, Updater, compile_step

pytestmark = pytest.mark.usefixtures("compiled")

ONE = mx.ones(1)


def line(slope):
    model = nn.Linear(1, 1, bias=False)
    model.weight = mx.full((1, 1), float(slope))
    return model


def slope_loss(model, x):
    return (model["w"] * x).sum()


def weights():
    return {"w": mx.zeros(1)}


@pytest.mark.parametrize("is_one_module", [False, True])
def test_two_steps_train_against_each_other(is_one_module):
    pair = nn.Module() if is_one_module else SimpleNamespace()
    pair.first, pair.second = line(1), line(2)

    def loss(x):
        return pair.second(nn.Dropout(0.0)(pair.first(x))).sum()

    steps = [compile_step(model, optim.Sgd(0.25), loss) for model in (pair.first, pair.second)]
    a, b = 1.0, 2.0
    for _ in range(3):
        assert steps[0](ONE).item() == a * b
        a -= 0.25 * b
        assert steps[1](ONE).item() == a * b
        b -= 0.25 * a
    assert (pair.first.weight.item(), pair.second.weight.item()) == (a, b)
    assert not vars(nn.Module).keys() & {"__getattribute__", "__getitem__"}


def test_another_model_s_mode_statistics_and_replacement_are_followed():
    trainer, traces = SimpleNamespace(other=nn.BatchNorm(1, momentum=0.5, eps=1e-12)), []

    def loss(model, x):
        traces.append(1)
        return trainer.other(x).sum() + 0 * model["w"].sum()

    step, x = compile_step(weights(), optim.Sgd(1.0), loss), mx.array([[3.0], [5.0]])
    assert [step(x).item() for _ in range(3)] == [0, 0, 0] and len(traces) == 2
    assert trainer.other.running_mean.item() == 3.5
    trainer.other.eval().running_var = mx.ones(1)
    assert step(x).item() == 8 - 2 * 3.5
    trainer.other = line(3)
    assert step(x).item() == 24


def test_a_dict_of_weights_is_followed_in_place_and_when_assigned():
    teacher, given = {"w": mx.array([1.0])}, [mx.array([10.0])]

    def loss(model, x, other):
        return slope_loss(model, x) + (teacher["w"] + other[0]).sum()

    step = compile_step(weights(), optim.Sgd(0.0), partial(loss, other=given))
    assert step(ONE).item() == 11
    teacher["w"], given[0] = mx.array([2.0]), mx.array([20.0])
    assert step(ONE).item() == 22
    teacher = {"w": mx.array([3.0])}
    assert step(ONE).item() == 23


def test_a_step_that_is_dropped_frees_its_model():
    model = line(1)
    compile_step(model, optim.Sgd(0.25), lambda model, x: model(x).sum())(ONE)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: Accumulate(x, 2)], ids=["plain", "wrapped"]
)
def test_a_loss_that_updates_is_refused(wrap, either_mode):
    model, optimizer = line(1), wrap(optim.Sgd(0.25))

    def whole_step(x):
        loss, gradients = nn.value_and_grad(model, lambda: model(x).sum())()
        optimizer.update(model, gradients)
        return loss

    with pytest.raises(optim.GradientError, match="only the loss"):
        compile_step(model, optimizer, whole_step)(ONE)
    assert (model.weight.item(), optimizer.step.item()) == (1, 0)


def test_an_updater_clips_schedules_and_counts_invalid_steps():
    config = {
        "optimizer": "sgd",
        "gradient_clip": 2,
        "dynamic_learning_rate": lambda global_train_step, **_: 1 + global_train_step,
        "num_allowed_consec_invalid_gradient_steps": 1,
    }
    updater = Updater(config=config, network=(model := weights()))
    step = compile_step(model, updater, slope_loss)
    for number in range(2):
        updater.set_current_train_step(global_train_step=number, epoch=1)
        step(9 * ONE)
        updater.create_optimizer()
    step(mx.nan * ONE)
    with pytest.raises(RuntimeError, match="2 steps in a row"):
        step(mx.nan * ONE)
    assert model["w"].item() == -2 * (1 + 2)
    with pytest.raises(optim.BuildError, match="another network"):
        compile_step(weights(), updater, slope_loss)


@pytest.mark.parametrize("on_host", [False, True])
def test_a_scheduled_optimizer_clips_and_advances(on_host):
    model, optimizer = weights(), optim.Sgd(8.0)
    halving = schedules.exponential_decay(8.0, 0.5)
    if on_host:
        halving = schedules.get_scheduler("exponential", optimizer, {"gamma": 0.5})
    step = compile_step(model, ScheduledOptimizer(optimizer, halving, 3, 1.0), slope_loss)
    for _ in range(4):
        step(9 * ONE)
    assert model["w"].item() == pytest.approx(-(8 + 4 + 2 + 2))


def test_micro_batches_take_a_weight_without_compiling_for_each():
    model, traces = weights(), []
    step = compile_step(
        model, Accumulate(optim.Sgd(1.0), 2), lambda m, x: traces.append(1) or slope_loss(m, x)
    )
    for slope, weight in [(1, 3), (5, 1), (2, 2), (8, mx.array(4))]:
        step(slope * ONE, weight=weight)
    assert model["w"].item() == pytest.approx(-(3 + 5) / 4 - (4 + 32) / 6) and len(traces) <= 2
    with pytest.raises(optim.GradientError, match="Accumulate or a Sharded"):
        compile_step(model, optim.Sgd(1.0), slope_loss)(ONE, weight=2)


def test_a_loss_that_takes_a_weight_gets_it():
    step = compile_step(
        model := weights(), optim.Sgd(1.0), lambda model, weight: slope_loss(model, weight)
    )
    step(weight=3 * ONE)
    assert model["w"].item() == -3


def test_a_module_that_the_loss_makes_is_not_taken_for_another_model(compiled):
    made = []

    def loss_fn(model, x):
        made.append(scale := nn.Module())  # kept alive, as a custom function's closure would
        scale.by = model.bias
        return (scale.by * x).sum()

    model = nn.Linear(1, 1)
    first, step = model.bias.item(), compile_step(model, optim.Sgd(1.0), loss_fn)
    for _ in range(3):
        mx.eval(step(mx.ones(1)), model)
    assert model.bias.item() == pytest.approx(first - 3) and len(made) == 1
