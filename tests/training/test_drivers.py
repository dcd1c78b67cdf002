"""What `Updater` and `ScheduledOptimizer` pass on to the optimizer that they drive."""

import mlx.core as mx
import pytest

import mlx_optim as optim
from mlx_optim.schedules import get_scheduler
from mlx_optim.training import Accumulate, Ema, ScheduledOptimizer, Updater


def zeros():
    return {"a": mx.zeros(1), "b": mx.zeros(1)}


def values(model):
    return [array.item() for array in model.values()]


GRADIENTS = {"a": mx.array([3.0]), "b": mx.array([4.0])}


def test_a_flush_is_clipped_and_advances_the_scheduler_only_if_it_updates():
    model, optimizer = zeros(), Accumulate(optim.Sgd(1.0), 4)
    halving = get_scheduler("exponential", optimizer, {"gamma": 0.5})
    driver = ScheduledOptimizer(optimizer, halving, max_grad_norm=1.0)
    driver.step(model, GRADIENTS)
    assert (values(model), driver.get_lr()) == ([0, 0], 1)
    for _ in range(2):
        driver.flush(model)
        assert values(model) == pytest.approx([-0.6, -0.8]) and driver.get_lr() == 0.5


def test_an_updater_flushes():
    config = {"optimizer": Accumulate(optim.Sgd(1.0), 4), "gradient_clip": 3.5}
    updater = Updater(config=config, network=(model := zeros()))
    updater.step(GRADIENTS)
    updater.flush()
    assert values(model) == [-3, -3.5]


@pytest.mark.parametrize("has_average", [False, True])
def test_averaged_weights_and_a_flush_with_nothing_gathered(has_average):
    model, optimizer = zeros(), Ema(optim.Sgd(1.0), 0.5) if has_average else optim.Sgd(1.0)
    driver = ScheduledOptimizer(optimizer)
    updater = Updater(config={"optimizer": optimizer}, network=model)
    driver.step(model, GRADIENTS), driver.step(model, GRADIENTS)
    driver.flush(model), updater.flush()
    for averaged in (optimizer.averaged(model), driver.averaged(model), updater.averaged()):
        with averaged:
            assert values(model) == pytest.approx([-5, -20 / 3] if has_average else [-6, -8])
        assert values(model) == [-6, -8]


class Descent(optim.compat.SGD):
    def apply_single(self, gradient, parameter, state):
        return parameter - gradient


@pytest.mark.parametrize("is_multi", [True, False])
def test_an_assigned_guard_outlasts_an_updaters(is_multi):
    parts = [optim.Sgd(1.0), optim.Sgd(1.0)]
    optimizer = optim.MultiOptimizer(parts, ["a"]) if is_multi else Descent(1.0)
    guarded = {"optimizer": optimizer, "num_allowed_consec_invalid_gradient_steps": 1}
    Updater(config=guarded, network=zeros())
    optimizer.configure(skip_nonfinite=True)
    updater = Updater(config={"optimizer": optimizer}, network=(model := zeros()))
    updater.step(GRADIENTS | {"b": mx.array([mx.nan])})
    assert values(model) == [0, 0]


def test_a_diagnosis_has_each_drivers_own_clipping():
    model, optimizer = zeros(), optim.Sgd(1.0)
    tight, loose = (ScheduledOptimizer(optimizer, max_grad_norm=limit) for limit in (1, 10))
    assert float(tight.diagnose(model, GRADIENTS)["b"].update_rms) == pytest.approx(0.8)
    assert float(loose.diagnose(model, GRADIENTS)["b"].update_rms) == pytest.approx(4)
    updater = Updater(config={"optimizer": optim.Sgd(1.0), "gradient_clip": 2}, network=model)
    assert float(updater.diagnose(GRADIENTS)["b"].update_rms) == pytest.approx(2)
    assert values(model) == [0, 0]


def tenth(*, learning_rate, **_):
    return learning_rate / 10


ENTRY = {"class": "sgd", "groups": {"b": {"lr": 0.5}}}


@pytest.mark.parametrize("rate", [0.8, 1.0])
@pytest.mark.parametrize("at_top", [False, True])
def test_a_group_follows_the_dynamic_learning_rate_wherever_the_base_is_given(rate, at_top):
    config = (
        {"optimizer": ENTRY, "learning_rate": rate}
        if at_top
        else {"optimizer": ENTRY | {"lr": rate}}
    )
    updater = Updater(config=config | {"dynamic_learning_rate": tenth}, network=(model := zeros()))
    updater.step(GRADIENTS)
    assert values(model) == pytest.approx([-3 * rate / 10, -4 * 0.05])


def test_a_file_whose_group_did_not_follow_loads_with_the_configs_proportion(tmp_path):
    config = {"optimizer": ENTRY, "dynamic_learning_rate": tenth}
    earlier = Updater(config=config, network=zeros())
    earlier.learning_rate = 0.8  # as earlier releases held a top-level learning rate
    earlier.set_current_train_step(global_train_step=1, epoch=1)
    earlier.save_optimizer(tmp_path / "state")
    updater = Updater(config=config | {"learning_rate": 0.8}, network=(model := zeros()))
    updater.load_optimizer(tmp_path / "state")
    updater.set_current_train_step(global_train_step=2, epoch=1)
    updater.step(GRADIENTS)
    assert values(model) == pytest.approx([-3 * 0.08, -4 * 0.05])
