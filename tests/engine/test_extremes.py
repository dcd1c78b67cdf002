"""Infinite weights, very long runs, and parameters that take turns."""

import gc
import tracemalloc

import mlx.core as mx
import numpy as np
import pytest

import mlx_optim as optim
from benchmarks.launches import launches
from mlx_optim.training import Accumulate, Ema, Lookahead
from reference.classic import AdamW
from support import RULES, as_numpy, assert_close, build, train

pytestmark = pytest.mark.usefixtures("either_path")

OPTIMIZERS = {name: lambda name=name: build(name) for name in RULES} | {
    "compat": lambda: optim.compat.AdamW(0.1),
    "int8": lambda: build("AdamW", precision="int8"),
    "L2": lambda: optim.Adam(0.1, weight_decay=0.1),
    "wrapped": lambda: Ema(Lookahead(Accumulate(build("AdamW"), 2), 1), 0.5),
    "bfloat16 Ema": lambda: Ema(build("AdamW"), 0.5, precision="bfloat16"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
def test_an_infinite_weight_stays_and_harms_nothing(name, dtype):
    start = np.array([[0.5, -np.inf, -np.inf], [1.0, 2.0, np.inf]])
    optimizer, model = OPTIMIZERS[name](), {"mask": mx.array(start).astype(dtype)}
    train(optimizer, model, [{"mask": mx.array(np.isfinite(start)).astype(dtype)}] * 4)
    averaged = (
        optimizer.averaged_parameters(model) if hasattr(optimizer, "averaged_parameters") else model
    )
    for result in (as_numpy(model)["mask"], as_numpy(averaged)["mask"]):
        assert np.array_equal(
            np.where(np.isfinite(result), 0, result), np.where(np.isinf(start), start, 0)
        )
    assert all(np.isfinite(x).all() for x in as_numpy(optimizer.state).values())


def test_lbfgs_leaves_an_infinite_weight_too():
    model, loss = {"w": mx.array([3.0, -mx.inf])}, lambda m: (m["w"][0] - 1) ** 2
    optim.LBFGS().minimize(model, lambda: mx.value_and_grad(loss)(model))
    assert model["w"].tolist() == [pytest.approx(1), -np.inf]


@pytest.mark.parametrize("start", [2**31 - 3, 2**32 + 5])
@pytest.mark.parametrize("has_own_count", [False, True])
def test_steps_go_on_past_what_int32_can_count(start, has_own_count):
    rate = optim.schedules.linear_schedule(0, 0.1, 100)
    optimizer, model = optim.Adam(rate, bias_correction=True), {"w": mx.zeros(())}
    count = {"count": mx.array(2**31 - 3)} if has_own_count else {}
    optimizer.state = {
        "step": mx.array(start, mx.uint64),
        "w": {"m": mx.array(1.0), "v": mx.array(1.0)} | count,
    }
    train(optimizer, model, [{"w": mx.ones(())}] * 5)
    assert (model["w"].item(), optimizer.step.item()) == (pytest.approx(-0.5), start + 5)


def take_turns(optimizer, model, random, steps):
    chosen = [random.choice(list(model), 8, replace=False) for _ in range(steps)]
    train(optimizer, model, ({name: mx.ones(2) for name in names} for names in chosen))
    return chosen


@pytest.mark.parametrize("either_path", ["kernels"], indirect=True)
def test_parameters_that_take_turns_leave_nothing_behind(uncompiled):
    optimizer, model = optim.Adam(0.1), {f"w{i}": mx.zeros(2) for i in range(32)}
    random, held = np.random.default_rng(0), []
    take_turns(optimizer, model, random, 60)
    tracemalloc.start()
    for _ in range(2):
        take_turns(optimizer, model, random, 100)
        gc.collect()
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held[1] - held[0] < 400_000  # a hundred plans would take 1.3 MB


def test_and_share_their_coefficients_again_when_their_counts_are_equal():
    options = {"lr": 0.1, "betas": (0.9, 0.999), "weight_decay": 0.1, "bias_correction": True}
    optimizer, model = optim.AdamW(**options), {f"w{i}": mx.zeros(2) for i in range(100)}
    chosen = np.concatenate(take_turns(optimizer, model, np.random.default_rng(0), 30)).tolist()
    optimizer.update(model, {name: mx.ones(2) for name in model})
    corrections = sum(n for name, n in launches(model).items() if "Log1p" in name)
    assert corrections <= 2 * len({chosen.count(name) for name in model})
    for name, weight in model.items():
        expected, state = np.zeros(2), {"m": 0, "v": 0}
        for count in range(1, chosen.count(name) + 2):
            expected = AdamW(expected, np.ones(2), state, count, **options)
        assert_close({name: weight}, {name: expected})
