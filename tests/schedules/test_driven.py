"""Every scheduler sets the learning rate of all groups and parts, as with `param_groups`."""

import mlx.core as mx
import pytest

import mlx_optim as optim
from mlx_optim import checkpoint, schedules
from mlx_optim.training import Accumulate, Ema, ScheduledOptimizer, Updater
from support import as_numpy, assert_identical

pytestmark = pytest.mark.usefixtures("either_path")

GROUPS = {"head": {"lr": 0.5}, "tail": {"lr_scale": 0.2}}
FIRST = {"body": 1.0, "head": 0.5, "tail": 0.2}
SETUPS = {
    "groups": lambda: optim.Sgd(1.0, groups=GROUPS),
    "compat": lambda: optim.compat.SGD(1.0, groups=GROUPS),
    "wrapped": lambda: Ema(Accumulate(optim.Sgd(1.0, groups=GROUPS), 1)),
    "parts": lambda: optim.MultiOptimizer(
        [optim.Sgd(lr) for lr in FIRST.values()], ["body", "head"]
    ),
    "groups in parts": lambda: Ema(
        optim.MultiOptimizer(
            [optim.Sgd(1.0), optim.Sgd(0.2, groups={"head": {"lr": 0.5}})], ["body"]
        )
    ),
}
every_setup = pytest.mark.parametrize("make", SETUPS.values(), ids=SETUPS)


def rates(update):
    """As SGD shows them, on a gradient of 1."""
    model = {name: mx.zeros(()) for name in FIRST}
    update(model, {name: mx.ones(()) for name in FIRST})
    return pytest.approx(
        {name: -weight.item() for name, weight in model.items()}, rel=1e-5, abs=1e-9
    )


def times(factor):
    return {name: factor * rate for name, rate in FIRST.items()}


@every_setup
def test_a_scheduler_scales_them_all_even_through_zero(make):
    optimizer = make()
    scheduler = schedules.get_scheduler("cosine", optimizer, {"max_epochs": 2})
    for factor in (0.5, 0, 0.5, 1):
        scheduler.step()
        assert rates(optimizer.update) == times(factor)


@every_setup
def test_each_stops_at_the_floor_of_a_plateau(make):
    optimizer = make()
    scheduler = schedules.ReduceOnPlateau(optimizer, factor=0.5, patience=0, min_lr=0.15)
    scheduler.step(1.0)
    for reductions in range(1, 5):
        scheduler.step(1.0)
        expected = {name: max(rate, 0.15) for name, rate in times(0.5**reductions).items()}
        assert rates(optimizer.update) == expected


def test_a_plateau_never_raises_a_learning_rate_to_its_floor():
    optimizer = SETUPS["groups"]()
    scheduler = schedules.ReduceOnPlateau(optimizer, factor=0.5, patience=0, min_lr=0.3)
    scheduler.step(1.0), scheduler.step(1.0)
    assert rates(optimizer.update) == {"body": 0.5, "head": 0.3, "tail": 0.2}


def test_a_plateau_reaches_another_option_in_every_part():
    parts = [optim.AdamW(0.1, weight_decay=0.4), optim.Rprop(), optim.Sgd(0.1, weight_decay=0.2)]
    optimizer = Ema(optim.MultiOptimizer(parts, ["a", "b"]))
    scheduler = schedules.ReduceOnPlateau(optimizer, factor=0.5, patience=0, option="weight_decay")
    scheduler.step(1.0), scheduler.step(1.0)
    assert (parts[0].weight_decay, parts[2].weight_decay) == (0.2, 0.1)


LATER_LEARNING_RATES = {
    "assigned": lambda x: setattr(x, "learning_rate", 0.5),
    "a schedule": lambda x: ScheduledOptimizer(x, schedules.constant(0.5), max_grad_norm=1),
    "set_lr": lambda x: ScheduledOptimizer(x).set_lr(0.5),
    "a scheduler": lambda x: schedules.get_scheduler("exponential", x, {"gamma": 0.5}),
    "a plateau": schedules.ReduceOnPlateau,
    "initial": lambda x: Updater(
        config={"optimizer": x, "gradient_clip": 1}, network={}, initial_learning_rate=0.5
    ),
    "set": lambda x: Updater(config={"optimizer": x}, network={}).set_learning_rate(0.5),
    "dynamic": lambda x: Updater(
        config={"optimizer": x, "dynamic_learning_rate": lambda **_: 0.5}, network={}
    ),
}


@pytest.mark.parametrize("give", LATER_LEARNING_RATES.values(), ids=LATER_LEARNING_RATES)
def test_a_learning_rate_that_adafactor_would_ignore_is_refused_and_changes_nothing(give):
    sgd = optim.Sgd(1.0, groups={"head": {"lr": schedules.constant(0.5)}})
    for optimizer in (optim.Adafactor(), optim.MultiOptimizer([sgd, Ema(optim.Adafactor())], "a")):
        before = as_numpy(optimizer.state)
        with pytest.raises(optim.BuildError, match="relative_step=False"):
            give(optimizer)
        assert_identical(optimizer.state, before)
        assert (optimizer.transforms, sgd.lr) == ((), 1.0)


@every_setup
def test_proportions_outlast_a_learning_rate_of_zero_and_the_scheduler_that_led_there(make):
    schedules.get_scheduler("linear", first := make(), {"max_epochs": 1}).step()
    (second := make()).state = first.state
    for optimizer in (first, second):
        ScheduledOptimizer(optimizer).set_lr(0.5)
        assert rates(optimizer.update) == times(0.5)


def test_going_back_to_a_checkpoint_takes_the_groups_back_too(tmp_path):
    groups = [
        (lambda path, _, name=name: path == name, options) for name, options in GROUPS.items()
    ]
    optimizer = optim.Sgd(1.0, groups=groups)
    optimizer.save(tmp_path / "before")
    scheduler = schedules.get_scheduler("exponential", optimizer, {"gamma": 0.1})
    scheduler.step()
    optimizer.save(tmp_path / "after")
    scheduler.step()
    for name, factor in [("before", 1), ("after", 0.1)]:
        optimizer.load(tmp_path / name)
        assert rates(optimizer.update) == times(factor)


def test_a_group_that_is_stated_anew_starts_from_there():
    optimizer = optim.Sgd(1.0, groups={"head": {"lr": 0.5}, "tail": {"lr": 0.0}})
    scheduler = schedules.get_scheduler("exponential", optimizer, {"gamma": 0.5})
    scheduler.step()
    optimizer.groups = {"tail": {"lr": 3.0}, "head": {"lr": 0.5}}
    assert rates(optimizer.update) == {"body": 0.5, "head": 0.25, "tail": 3}
    scheduler.step()
    assert rates(optimizer.update) == {"body": 0.25, "head": 0.125, "tail": 1.5}


def test_an_updater_without_a_learning_rate_ties_groups_to_the_first_that_it_is_given():
    config = {"optimizer": {"class": "sgd", "groups": {"head": {"lr": 0.05}}}}
    updater = Updater(config=config, network={})
    for rate in (0.1, 0.2):
        updater.set_learning_rate(rate)
        assert rates(updater.optimizer.update) == {"body": rate, "head": rate / 2, "tail": rate}


def test_a_group_s_own_schedule_composes_with_a_scheduler():
    optimizer = optim.Sgd(1.0, groups={"head": {"lr": schedules.linear_schedule(0.2, 0.6, 2)}})
    scheduler = schedules.get_scheduler("exponential", optimizer, {"gamma": 0.5})
    for step, own in enumerate((0.2, 0.4, 0.6)):
        factor = 0.5**step
        assert rates(optimizer.update) == {"body": factor, "head": own * factor, "tail": factor}
        scheduler.step()


@every_setup
def test_an_updater_s_warm_up_reaches_them_all(make):
    def warm_up(*, global_train_step, learning_rate, **_):
        return learning_rate * global_train_step / 2

    config = {"optimizer": make(), "dynamic_learning_rate": warm_up}
    updater = Updater(config=config, network={})
    for step in range(3):
        updater.set_current_train_step(global_train_step=step, epoch=1)
        assert rates(updater.optimizer.update) == times(step / 2)
    updater.set_learning_rate(0.1)
    assert rates(updater.optimizer.update) == times(0.1)


@every_setup
def test_a_scheduled_optimizer_reaches_them_all(make):
    driver = ScheduledOptimizer(make())
    driver.set_lr(0.5)
    assert rates(driver.step) == times(0.5)
    driver.set_scheduler(schedules.linear_schedule(0, 2, 2))
    for factor in (0, 1, 2):
        assert rates(driver.step) == times(factor)
    driver.set_lr(0.25)
    assert rates(driver.step) == times(0.25)


def test_parts_at_different_steps_keep_their_proportion_but_start_no_schedule():
    parts = [optim.Sgd(1.0), Accumulate(optim.Sgd(0.5), 4)]
    driver = ScheduledOptimizer(
        optim.MultiOptimizer(parts, ["body"]), schedules.linear_schedule(1, 0, 9)
    )
    for _ in range(4):
        rates(driver.step)
    driver.set_lr(0.2)
    assert [part.learning_rate.item() for part in parts] == pytest.approx([0.2, 0.1])
    with pytest.raises(optim.BuildError, match="different numbers of updates"):
        driver.set_scheduler(schedules.constant(1))


@every_setup
def test_driven_learning_rates_survive_a_checkpoint(make, tmp_path):
    optimizer = make()
    scheduler = schedules.ReduceOnPlateau(optimizer, factor=0.5, patience=0, min_lr=0.15)
    scheduler.step(1.0), scheduler.step(1.0)
    for _ in range(2):  # and a second, saved by a run that has no scheduler
        checkpoint.save(tmp_path / "run", optimizer=optimizer)
        checkpoint.load(tmp_path / "run", optimizer=(optimizer := make()))
        assert rates(optimizer.update) == {"body": 0.5, "head": 0.25, "tail": 0.15}


def test_a_group_that_would_skip_the_schedule_is_refused():
    warm_up = schedules.linear_schedule(0, 1, 10)
    with pytest.raises(optim.BuildError, match=r"'head'.*lr_scale.*schedules\.constant"):
        optim.Sgd(warm_up, groups=GROUPS)
    with pytest.raises(optim.BuildError, match="lr_scale"):
        optim.Sgd(warm_up).groups = GROUPS
    optimizer = SETUPS["groups in parts"]()
    with pytest.raises(optim.BuildError, match="lr_scale"):
        optimizer.learning_rate = warm_up
    with pytest.raises(optim.BuildError, match="lr_scale"):
        ScheduledOptimizer(optimizer, warm_up, max_grad_norm=1)
    assert rates(optimizer.update) == FIRST
    optim.Sgd(warm_up, groups={"a": {"lr": 0}, "b": {"lr": schedules.constant(0.5)}})


class Descent(optim.compat.Optimizer):
    def __init__(self, learning_rate):
        super().__init__()
        self._maybe_schedule("learning_rate", learning_rate)

    def init_single(self, parameter, state):
        pass

    def apply_single(self, gradient, parameter, state):
        return parameter - self.learning_rate * gradient


WARM_UP = schedules.linear_schedule(0, 1, 4)
WARMING = {
    "groups": lambda: optim.Sgd(
        WARM_UP, groups={"head": {"lr": schedules.constant(0.5)}, "tail": {"lr": WARM_UP}}
    ),
    "parts": lambda: optim.MultiOptimizer([optim.Sgd(0.5), Ema(optim.Sgd(WARM_UP))], "head"),
    "subclass": lambda: optim.MultiOptimizer([Descent(0.5), Descent(WARM_UP)], "head"),
}
every_warm_up = pytest.mark.parametrize("make", WARMING.values(), ids=WARMING)


def warming(step, factor, floor=0.0):
    plain = {"body": min(step / 4, 1), "head": 0.5, "tail": min(step / 4, 1)}
    return {name: max(factor * lr, min(lr, floor)) for name, lr in plain.items()}


@every_warm_up
@pytest.mark.parametrize("floor", [0.0, 0.3])
def test_a_plateau_scales_a_running_schedule(make, floor):
    scheduler = schedules.ReduceOnPlateau(optimizer := make(), factor=0.5, patience=0, min_lr=floor)
    rates(optimizer.update), scheduler.step(1.0), scheduler.step(1.0)
    for step in range(1, 6):
        assert rates(optimizer.update) == warming(step, 0.5, floor)
    scheduler.step(1.0)
    assert rates(optimizer.update) == warming(6, 0.25, floor)


@every_warm_up
def test_so_does_any_scheduler_even_through_zero(make):
    scheduler = schedules.get_scheduler("cosine", optimizer := make(), {"max_epochs": 2})
    for step, factor in enumerate((1, 0.5, 0, 0.5, 1)):
        assert rates(optimizer.update) == warming(step, factor)
        scheduler.step()


@pytest.mark.parametrize("name", ["groups", "parts"])
@pytest.mark.parametrize("source", ["the optimizer's file", "the scheduler's state", "both"])
def test_a_schedule_s_factor_is_restored(name, source, tmp_path):
    first, second = (
        schedules.ReduceOnPlateau(WARMING[name](), factor=0.5, patience=0, min_lr=0.3)
        for _ in range(2)
    )
    for scheduler in (first, second):
        for _ in range(3):
            rates(scheduler.optimizer.update)
    first.step(1.0), first.step(1.0)
    if source == "the scheduler's state":
        second.load_state_dict(first.state_dict())
    else:
        checkpoint.save(tmp_path / "run", optimizer=first.optimizer, helpers={"plateau": first})
        helpers = {"plateau": second} if source == "both" else None
        checkpoint.load(tmp_path / "run", optimizer=second.optimizer, helpers=helpers)
    assert rates(second.optimizer.update) == warming(3, 0.5, 0.3)


def test_going_back_to_before_a_reduction_drops_its_factor(tmp_path):
    (optimizer := WARMING["groups"]()).save(tmp_path / "before")
    schedules.get_scheduler("exponential", optimizer, {"gamma": 0.5}).step()
    optimizer.load(tmp_path / "before")
    assert [rates(optimizer.update) for _ in range(2)] == [warming(0, 1), warming(1, 1)]


def test_a_group_assigned_after_a_scheduler_cannot_skip_a_schedule():
    optimizer = optim.Sgd(1.0, groups={"a": {"lr": 0.5}})
    optim.schedules.get_scheduler("exponential", optimizer, {"gamma": 0.5}).step()
    optimizer.groups = {"a": {"lr": 0.5}, "b": {"lr": 0.25}}
    with pytest.raises(optim.BuildError, match="the group 'b' has a number"):
        optimizer.learning_rate = optim.schedules.cosine_decay(1.0, 10)
    assert optimizer.lr == 0.5
