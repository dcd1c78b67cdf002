import copy
import json
import math
import pickle

import mlx.core as mx
import numpy as np
import pytest
from mlx.optimizers import SGD
from test_schedules import RECORDED

from mlx_optim import schedules as s
from mlx_optim.errors import BuildError, CheckpointError

METRICS = [float(metric) for metric in RECORDED["metrics"]]
every_recording = pytest.mark.parametrize(
    "case", RECORDED["schedulers"], ids=lambda case: case["name"]
)
SCALARS = [
    (s.LinearScalarScheduler, {}, lambda x: x),
    (s.PowerGrowthScalarScheduler, {"power": 2.5}, lambda x: x**2.5),
    (s.SineScalarScheduler, {}, lambda x: math.sin(math.pi * x / 2)),
    (s.CosineScalarScheduler, {}, lambda x: (1 - math.cos(math.pi * x)) / 2),
]
every_scalar = pytest.mark.parametrize(("kind", "options", "shape"), SCALARS)


def through_json(scheduler):
    return json.loads(json.dumps(scheduler.state_dict(), allow_nan=False))


def run(scheduler, epochs, assignments=()):
    rates = []
    for epoch in epochs:
        if epoch in dict(assignments):
            scheduler.optimizer.learning_rate = dict(assignments)[epoch]
        scheduler.step(METRICS[epoch])
        rates.append(scheduler.optimizer.learning_rate.item())
    return rates


def walk(scheduler, epochs):
    values = []
    for _ in range(epochs):
        values.append(scheduler.get_value())
        scheduler.step()
    return values


@every_recording
def test_matches_pytorch(case):
    scheduler = s.get_scheduler(case["name"], SGD(0.1), case["config"])
    rates = run(scheduler, range(len(METRICS)), case["assignments"])
    expected = case["rates"][1:]
    if case["name"] == "cosine" and case["assignments"]:
        # After its minimum PyTorch forgets an assigned learning rate, and returns to the first.
        rates, expected = rates[:20], expected[:20]
    np.testing.assert_allclose(rates, expected, rtol=1e-6)


@every_recording
@pytest.mark.parametrize("stop", [0, 7, 20])
def test_resumes_exactly(case, stop):
    unbroken = s.get_scheduler(case["name"], SGD(0.1), case["config"])
    run(unbroken, range(stop))
    resumed = s.get_scheduler(case["name"], SGD(0.1), case["config"])
    resumed.load_state_dict(through_json(unbroken))
    rest = range(stop, len(METRICS))
    assert run(resumed, rest, case["assignments"]) == run(unbroken, rest, case["assignments"])
    assert resumed.state_dict() == unbroken.state_dict()


def test_rounding_does_not_add_up():
    scheduler = s.get_scheduler("exponential", SGD(1.0), {"gamma": 1 - 1e-8})
    for _ in range(1000):
        scheduler.step()
    assert scheduler.optimizer.learning_rate.item() == np.float32((1 - 1e-8) ** 1000)


def test_one_yaml_config_serves_every_scheduler():
    config = {"max_epochs": "4", "gamma": "5e-1", "step_size": "1", "mode": "MAX", "factor": "0.5"}
    config |= {"patience": "0", "cooldown": None}
    expected = {None: 1, "Linear": 0.5, " cosine ": 0.5, "exponential": 0.25, "step": 0.25}
    for name, rate in (expected | {"plateau": 0.5}).items():
        assert run(s.get_scheduler(name, SGD(1.0), config), range(2))[-1] == rate


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("cosin", {}, "Did you mean 'cosine'"),
        ("step", {"stepsize": 3}, "Did you mean 'step_size'"),
        ("cosine", {"gamma": 0.5}, "needs 'max_epochs'"),
        ("linear", {"max_epochs": -1}, "max_epochs .* is -1"),
        ("exponential", {"gamma": "fast"}, "gamma .* is 'fast'"),
        ("plateau", {"factor": 1}, r"factor .*\(0, 1\)"),
        ("plateau", {"mode": "mn"}, "Did you mean 'min'"),
        ("plateau", {"option": "weight_decy"}, "Did you mean 'weight_decay'"),
        ("plateau", {"option": "nesterov"}, "nesterov.* must be a number"),
        ("none", [1], "must be a dict"),
    ],
)
def test_bad_configs_are_named(name, config, message):
    with pytest.raises(BuildError, match=message):
        s.get_scheduler(name, SGD(0.1), config)


def test_plateau_drives_another_option():
    optimizer = SGD(0.5, weight_decay=0.1)
    scheduler = s.ReduceOnPlateau(optimizer, factor=0.5, patience=0, option="weight_decay")
    for metric in (mx.array(1.0), np.float32(1), 1):
        scheduler.step(metric)
    assert (optimizer.weight_decay, optimizer.learning_rate.item()) == (0.025, 0.5)


def test_plateau_counts_a_non_finite_metric_as_bad():
    scheduler = s.ReduceOnPlateau(SGD(1.0), factor=0.5, patience=0)
    for metric in (math.nan, math.inf, -math.inf, 1e300):
        scheduler.step(metric)
        best = through_json(scheduler)["best"]
    assert (scheduler.optimizer.learning_rate.item(), best) == (0.125, 1e300)


@pytest.mark.parametrize("metric", [None, "low", mx.ones(3)])
def test_plateau_needs_one_number(metric):
    scheduler = s.ReduceOnPlateau(SGD(0.1))
    before = scheduler.state_dict()
    with pytest.raises(BuildError, match=r"metric .* must be one number"):
        scheduler.step(metric)
    assert scheduler.state_dict() == before


@pytest.mark.parametrize(
    "make",
    [
        lambda: s.ReduceOnPlateau(SGD(0.1), patience=0),
        lambda: s.get_scheduler("step", SGD(0.1), {"step_size": 1}),
        lambda: s.PowerGrowthScalarScheduler(0, 1, 1, 5, power=2),
    ],
)
def test_a_bad_state_changes_nothing(make):
    source, target = make(), make()
    for _ in range(3):
        source.step(*[1.0] * hasattr(source, "optimizer"))
    good, before = through_json(source), target.state_dict()
    bad_states = [
        None,
        [],
        {},
        {**good, "extra": 1},
        s.SineScalarScheduler(0, 0, 1, 1).state_dict(),
    ]
    for key in good:
        bad_states += [{**good, key: junk} for junk in ("junk", math.nan, [1])]
        if key not in ("schedule_factor", "uneven_values"):  # a saved state may lack these
            bad_states.append({name: good[name] for name in good if name != key})
    for state in bad_states:
        with pytest.raises(CheckpointError):
            target.load_state_dict(state)
        assert target.state_dict() == before
    if hasattr(target, "optimizer"):
        assert target.optimizer.learning_rate.item() == np.float32(0.1)


@every_scalar
@pytest.mark.parametrize(("start", "end"), [(0.1, 0.7), (0.7, 0.0)])
def test_scalar_follows_its_formula(kind, options, shape, start, end):
    scheduler = kind(start, 3, end, 10, **options)
    expected = [start + (end - start) * shape(min(max((e - 3) / 7, 0), 1)) for e in range(13)]
    values = walk(scheduler, 13)
    assert values == pytest.approx(expected, abs=1e-15)
    assert (values[3], values[10]) == (start, end)

    as_schedule = [scheduler(mx.array(step, mx.uint64)).item() for step in range(13)]
    assert as_schedule == pytest.approx(expected, abs=2e-7)
    assert (as_schedule[0], as_schedule[10]) == (np.float32(start), np.float32(end))


@every_scalar
def test_scalar_resumes_copies_and_resets(kind, options, shape):
    scheduler = kind(0.1, 3, 0.7, 10, **options)
    first = walk(scheduler, 5)
    loaded = kind(0, 0, 1, 1)
    assert loaded != scheduler
    loaded.load_state_dict(through_json(scheduler))
    twins = [loaded, pickle.loads(pickle.dumps(scheduler)), copy.deepcopy(scheduler)]
    assert {scheduler, *twins} == {scheduler}
    rest = walk(scheduler, 7)
    assert [walk(twin, 7) for twin in twins] == [rest] * 3
    scheduler.reset()
    assert scheduler == eval(repr(scheduler), vars(s).copy())
    assert walk(scheduler, 5) == first


def test_scalar_with_equal_epochs_jumps():
    scheduler = s.CosineScalarScheduler(1, 2, 5, 2)
    assert walk(scheduler, 4) == scheduler(mx.arange(4)).tolist() == [1, 1, 5, 5]


def test_scalar_rejects_epochs_out_of_order():
    with pytest.raises(BuildError, match=r"end_epoch, .*\[5, inf\), but is 2"):
        s.LinearScalarScheduler(0, 5, 1, 2)
    scheduler = s.LinearScalarScheduler(0, 0, 1, 2)
    with pytest.raises(CheckpointError, match="end_epoch"):
        scheduler.load_state_dict(scheduler.state_dict() | {"start_epoch": 5})
    assert scheduler.start_epoch == 0


def test_a_hard_value_holds_while_epochs_go_on():
    scheduler = s.LinearScalarScheduler(1, 0, 2, 4)
    scheduler.set_hard_value(0)
    assert walk(scheduler, 2) == [0, 0]
    loaded = s.LinearScalarScheduler(1, 0, 2, 4)
    loaded.load_state_dict(through_json(scheduler))
    assert loaded.get_value() == 0
    loaded.reset()
    scheduler.set_hard_value(None)
    assert (loaded.get_value(), scheduler.get_value()) == (1, 1.5)


def test_changes_that_a_schedule_cannot_follow_are_refused():
    scheduler, pinned = (s.LinearScalarScheduler(1, 0, 2, 4) for _ in range(2))
    assert scheduler(mx.array(1)).item() == 1.25
    with pytest.raises(BuildError, match=r"optimizer\.lr = 7"):
        scheduler.set_hard_value(7)
    pinned.set_hard_value(7)
    with pytest.raises(BuildError, match="no effect"):
        pinned(mx.array(2))
    scheduler.load_state_dict(scheduler.state_dict())
    with pytest.raises(CheckpointError, match="serves as a schedule"):
        scheduler.load_state_dict(scheduler.state_dict() | {"end_value": 3})
    assert (scheduler.get_value(), scheduler.end_value) == (1, 2)


def test_a_scalar_scheduler_of_your_own_needs_three_methods():
    class Doubling(s.ScalarScheduler):
        def __init__(self):
            self.reset()

        def step(self):
            self.history.append(2 * self.get_value())

        def get_value(self):
            return self.history[-1]

        def reset(self):
            self.history = [1]

    with pytest.raises(TypeError, match="abstract"):
        s.ScalarScheduler()
    source, target = Doubling(), Doubling()
    source.step()
    state = source.state_dict()
    source.step()
    target.load_state_dict(state)
    assert walk(target, 2) == [2, 4]
    assert state["history"] == [1, 2]
    with pytest.raises(CheckpointError, match=r"missing \['history'\]"):
        target.load_state_dict({"class": "Doubling"})
