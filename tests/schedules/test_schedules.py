import copy
import inspect
import io
import json
import math
import pickle
import re
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
import mlx.optimizers as mlx_optimizers
import numpy as np
import pytest

from mlx_optim import schedules as s
from mlx_optim.errors import BuildError

RECORDED = json.loads((Path(__file__).parents[1] / "data" / "schedules.json").read_text())
M = 1_000_000


def half_cosine(start, end, x):
    return end + (start - end) * (1 + math.cos(math.pi * min(max(x, 0), 1))) / 2


def warm(t, after):
    """Ten steps from 0 to 0.3, then `after` counted from there."""
    return 0.3 * t / 10 if t < 10 else after(t - 10)


# Each schedule beside its textbook formula in float64.
TABLE = [
    (s.constant(0.3), lambda t: 0.3),
    (s.exponential_decay(0.3, 0.9), lambda t: 0.3 * 0.9**t),
    (s.exponential_decay(0.3, 0), lambda t: 0.3 * 0**t),
    (s.step_decay(0.3, 1.5, 7), lambda t: 0.3 * 1.5 ** (t // 7)),
    (s.cosine_decay(0.3, 40, 0.01), lambda t: half_cosine(0.3, 0.01, t / 40)),
    (s.cosine_decay(0.9, 40, 0.99), lambda t: half_cosine(0.9, 0.99, t / 40)),
    (s.linear_schedule(0.3, -0.1, 41), lambda t: np.interp(t, [0, 41], [0.3, -0.1])),
    (s.linear_schedule(0, 0.3, 40), lambda t: np.interp(t, [0, 40], [0, 0.3])),
    (s.polynomial(0.3, 0.1, 40, 0.5), lambda t: 0.1 + 0.2 * max(1 - t / 40, 0) ** 0.5),
    (s.piecewise([0.3, 0.2, 0.1], [5, 20]), lambda t: 0.3 if t < 5 else 0.2 if t < 20 else 0.1),
    (s.piecewise([0.3], []), lambda t: 0.3),
    (
        s.warmup_cosine(0.3, 10, 50, 0.01),
        lambda t: warm(t, lambda u: half_cosine(0.3, 0.01, u / 40)),
    ),
    (s.warmup_cosine(0.3, 10, 10), lambda t: warm(t, lambda u: 0)),
    (s.inverse_sqrt(0.3, 10), lambda t: warm(t, lambda u: 0.3 * (10 / t) ** 0.5)),
    (s.inverse_sqrt(0.3, 0), lambda t: 0.3 / max(t, 1) ** 0.5),
    (
        s.warmup_stable_decay(0.3, 10, 20, 15, end=0.02, init=0.1),
        lambda t: np.interp(t, [0, 10, 30, 45], [0.1, 0.3, 0.3, 0.02]),
    ),
    (
        s.warmup_stable_decay(0.3, 10, 20, 15, decay="cosine"),
        lambda t: warm(t, lambda u: half_cosine(0.3, 0, (u - 20) / 15)),
    ),
    (
        s.warmup_stable_decay(0.3, 10, 20, 15, decay="sqrt"),
        lambda t: warm(t, lambda u: 0.3 * (1 - np.clip((u - 20) / 15, 0, 1) ** 0.5)),
    ),
    (
        s.tri_stage(0.3, 10, 20, 15, 0.05, final=1e-4),
        lambda t: warm(t, lambda u: 0.3 * 0.05 ** max((u - 20) / 15, 0) if u <= 35 else 1e-4),
    ),
    (s.warmup_exponential(0.3, 10, 30), lambda t: warm(t, lambda u: 0.3 * 0.01 ** min(u / 30, 1))),
    (
        s.with_warmup(s.step_decay(0.3, 0.5, 7), 10),
        lambda t: warm(t, lambda u: 0.3 / 2 ** (u // 7)),
    ),
    (
        s.join_schedules([s.constant(1), s.linear_schedule(2, 3, 10), s.constant(4)], [5, 30]),
        lambda t: 1 if t < 5 else min(2 + (t - 5) / 10, 3) if t < 30 else 4,
    ),
    (s.cosine_restarts(0.3, 9, 0.1), lambda t: half_cosine(0.3, 0.1, t % 9 / 9)),
    (
        s.cosine_restarts(0.3, 1, period_mult=2),
        lambda t: half_cosine(0.3, 0, (t + 1) / 2 ** ((t + 1).bit_length() - 1) - 1),
    ),
    (
        s.one_cycle(0.3, 50, 0.2, 10, 100, "linear"),
        lambda t: np.interp(t, [0, 9, 49], [0.03, 0.3, 0.0003]),
    ),
    (s.cyclic(0.1, 0.3, 4, 7), lambda t: np.interp(t % 11, [0, 4, 11], [0.1, 0.3, 0.1])),
]
SCHEDULES = [schedule for schedule, _ in TABLE]
every_schedule = pytest.mark.parametrize("schedule", SCHEDULES, ids=repr)


def values(schedule, steps):
    return [schedule(mx.array(step, mx.int32)).item() for step in steps]


def launches(schedule):
    graph = io.StringIO()
    mx.export_to_dot(graph, schedule(mx.array(3)))
    operations = re.findall(r'label ="(\w+)", shape=rectangle', graph.getvalue())
    return sum(name not in ("Broadcast", "ExpandDims", "Squeeze") for name in operations)


def test_the_table_has_every_schedule():
    functions = {name for name in s.__all__ if name.islower()} - {"get_scheduler"}
    assert {repr(schedule).partition("(")[0] for schedule in SCHEDULES} == functions


@pytest.mark.parametrize(("schedule", "formula"), TABLE, ids=map(repr, SCHEDULES))
def test_matches_its_formula(schedule, formula):
    expected = [formula(step) for step in range(60)]
    np.testing.assert_allclose(values(schedule, range(60)), expected, rtol=2e-6, atol=2e-8)
    np.testing.assert_allclose(schedule(mx.arange(60)), expected, rtol=2e-6, atol=2e-8)


@pytest.mark.parametrize("case", RECORDED["schedules"], ids=lambda case: case["name"])
def test_matches_pytorch(case):
    schedule = getattr(s, case["name"])(*case["arguments"])
    np.testing.assert_allclose(values(schedule, range(30)), case["rates"][:30], rtol=2e-6)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("exponential_decay", (0.1, 0.9)),
        ("step_decay", (0.1, 0.9, 10)),
        ("cosine_decay", (0.1, 30)),
        ("linear_schedule", (0.0, 0.1, 30)),
        ("join_schedules", ([s.constant(1), mlx_optimizers.cosine_decay(0.1, 20)], [10])),
    ],
)
def test_stands_in_for_mlx(name, arguments):
    def signature(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    def rates(function):
        optimizer = mlx_optimizers.SGD(function(*arguments))
        for _ in range(40):
            optimizer.update({}, {})
            yield optimizer.learning_rate.item()

    ours, theirs = getattr(s, name), getattr(mlx_optimizers, name)
    assert signature(ours) == signature(theirs)
    np.testing.assert_allclose(list(rates(ours)), list(rates(theirs)), rtol=1e-5, atol=1e-8)


@every_schedule
def test_takes_any_kind_of_step(schedule):
    for step in (0, 3, 12, 55):
        expected = schedule(mx.array(step, mx.int32)).item()
        dtypes = (mx.uint64, mx.uint32, mx.int64, mx.uint8, mx.float16)
        for given in (step, float(step), np.int64(step), *(mx.array(step, d) for d in dtypes)):
            value = schedule(given)
            assert (value.shape, value.dtype, value.item()) == ((), mx.float32, expected)


@every_schedule
def test_is_a_value(schedule):
    rebuilt = eval(repr(schedule), vars(s).copy())
    for twin in (rebuilt, pickle.loads(pickle.dumps(schedule)), copy.deepcopy(schedule)):
        assert twin is not schedule
        assert (twin, hash(twin), twin(12).item()) == (
            schedule,
            hash(schedule),
            schedule(12).item(),
        )
    assert SCHEDULES.count(schedule) == 1


def test_repr_is_the_call():
    assert repr(s.with_warmup(math.sqrt, 5)) == "with_warmup(schedule=sqrt, warmup_steps=5)"
    assert repr(s.piecewise((1, "1e-3"), [7])) == "piecewise(values=[1.0, 0.001], boundaries=[7])"


def test_compiled_schedules_follow_the_step(compiled):
    chosen = [s.warmup_cosine(0.3, 10, 50, 0.01), s.piecewise([1, 2], [12]), s.constant(0.3)]
    function = mx.compile(lambda step: [schedule(step) for schedule in chosen])
    for step in (0, 5, 10, 30, 50, 99):
        got = [value.item() for value in function(mx.array(step))]
        assert got == pytest.approx([schedule(step).item() for schedule in chosen], rel=1e-6)
    assert got[0] == np.float32(0.01)


@every_schedule
def test_traces_without_evaluating(schedule, compiled):
    # Tracing refuses any evaluation, and a kernel is only built once a result is evaluated.
    assert mx.compile(schedule)(mx.array(3)).shape == ()


@pytest.mark.parametrize(
    ("schedule", "most"),
    [
        (s.constant(0.1), 0),
        (s.exponential_decay(0.1, 0.9), 4),
        (s.linear_schedule(0, 0.1, 10), 5),
        (s.cosine_decay(0.1, 10), 10),
        (s.warmup_cosine(0.1, 10, 100), 15),
        (s.piecewise(range(101), range(100)), 5),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_takes_few_operations(schedule, most):
    assert most // 2 <= launches(schedule) <= most


@pytest.mark.parametrize(
    ("schedule", "step", "expected"),
    [
        (s.exponential_decay(1, 0.9999999), 10 * M, 0.9999999 ** (10 * M)),
        (s.step_decay(1, 0.9999999, 2), 10 * M, 0.9999999 ** (5 * M)),
        (s.linear_schedule(0, 1, 10 * M), 1, 1e-7),
        (s.linear_schedule(1, 0, 10 * M + 1), 10 * M, 1 / (10 * M + 1)),
        (s.linear_schedule(1, 0, 1000 * M), 1000 * M - 1, 1e-9),
        (s.cosine_decay(1, 10 * M + 500), 10 * M, half_cosine(1, 0, 10 * M / (10 * M + 500))),
        (s.polynomial(1, 0, 10 * M + 10, 2), 10 * M, (10 / (10 * M + 10)) ** 2),
        (s.inverse_sqrt(1, 4000), 10 * M, 0.02),
        (s.cyclic(0, 1, 5), 100 * M + 1, 0.2),
        (s.cosine_restarts(1, 1, period_mult=2), 2**30 - 1, 1),
        (s.cosine_restarts(1, 1, period_mult=2), 2**30 - 2, math.sin(math.pi / 2**30) ** 2),
        (s.piecewise([1, 2], [100 * M + 1]), 100 * M, 1),
        (s.cosine_decay(1, 10, 0.5), 2**40, 0.5),
    ],
    ids=repr,
)
def test_is_accurate_late_in_a_run(schedule, step, expected):
    assert schedule(step).item() == pytest.approx(expected, rel=1e-6, abs=0)


def test_starts_and_ends_exactly():
    rng = np.random.default_rng(0)
    for _ in range(100):
        start, end = (10 ** rng.uniform(-7, 0, 2) * rng.choice([0, 1], 2, p=[0.2, 0.8])).tolist()
        n = int(10 ** rng.uniform(0, 7))
        for schedule, first, last in [
            (s.linear_schedule(start, end, n), 0, n),
            (s.cosine_decay(start, n, end), 0, n),
            (s.polynomial(start, end, n, 1.7), 0, n),
            (s.warmup_cosine(start, 7, 7 + n, end), 7, 7 + n),
            (s.warmup_stable_decay(start, 7, 3, n, end, decay="sqrt"), 7, 10 + n),
            (s.tri_stage(start, 7, 3, n, final=end), 7, 11 + n),
        ]:
            got = schedule(mx.array([first, last, 2 * last]))
            assert got.tolist() == np.float32([start, end, end]).tolist(), schedule


@pytest.mark.parametrize(
    "schedule",
    [
        s.linear_schedule(0, 0.5, 0),
        s.linear_schedule(1, 0.5, 0),
        s.warmup_cosine(0.5, 0, 10),
        s.warmup_stable_decay(0.5, 0, 0, 10),
        s.tri_stage(0.5, 0, 0, 10),
        s.one_cycle(0.5, 10, pct_start=0.1),
        s.with_warmup(s.cosine_decay(0.5, 10), 0),
        s.join_schedules([s.linear_schedule(0, 0.5, 0), s.cosine_decay(0.5, 10)], [0]),
    ],
    ids=repr,
)
def test_a_warmup_of_no_steps_starts_at_the_peak(schedule):
    assert schedule(0).item() == 0.5


def test_combinators_take_any_function():
    @dataclass
    class Unhashable:
        def __call__(self, step):
            return 1 / math.sqrt(step.item() + 1)  # fails on a negative step

    parts = [lambda step: step - 5, lambda step: 2, lambda step: mx.array(3, mx.bfloat16)]
    joined = s.join_schedules([*parts, Unhashable()], [2, 4, 6])
    got = [joined(mx.array(step, mx.uint64)) for step in (0, 2, 4, 9)]
    assert [value.item() for value in got] == [-5, 2, 3, 0.5]
    assert {value.dtype for value in got} == {mx.float32}
    assert joined in {joined}
    assert values(s.with_warmup(lambda step: 2.0, 4, init=1), [0, 2, 4, 9]) == [1, 1.5, 2, 2]


def test_a_list_changed_later_does_not_change_the_schedule():
    boundaries = [5]
    schedule = s.piecewise([1, 2], boundaries)
    boundaries[0] = 50
    assert schedule(10).item() == 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: s.constant(math.nan), "value must be a number.*nan"),
        (lambda: s.exponential_decay(1, -0.5), r"decay_rate .*\[0, inf\).*-0.5"),
        (lambda: s.step_decay(1, 0.5, 0), "step_size .* is 0"),
        (lambda: s.cosine_decay(1, 2.5), "decay_steps must be an integer"),
        (lambda: s.cosine_decay(1, 2**31), "decay_steps .*2147483647"),
        (lambda: s.warmup_cosine(1, -1, 10), "warmup_steps .* is -1"),
        (lambda: s.warmup_cosine(1, 20, 10), r"total_steps, .*\[20, inf\), but is 10"),
        (lambda: s.warmup_cosine(1, 2, total_step=10), "Did you mean 'total_steps'"),
        (lambda: s.warmup_stable_decay(1, 1, 1, 1, decay="cosin"), "Did you mean 'cosine'"),
        (lambda: s.tri_stage(1, 2**30, 2**30, 1), "sum of the phases"),
        (lambda: s.one_cycle(1, 10, pct_start=30), "pct_start"),
        (lambda: s.cyclic(0, 1, 5, gamma=0.9), "needs mode='exp_range'"),
        (lambda: s.join_schedules([abs] * 3, [20, 10]), r"\[20, 10\] must be rising"),
        (lambda: s.piecewise([1, 2, 3], [20, 10]), "must be rising"),
        (lambda: s.join_schedules([], []), "0 entries, but its boundaries need 1"),
        (lambda: s.join_schedules([abs, 0.1], [5]), r"schedules\[1\] must be a function"),
        (lambda: s.piecewise([1, 2], 5), "boundaries must be a list"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(BuildError, match=message):
        make()
