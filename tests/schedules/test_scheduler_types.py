"""Hugging Face's `lr_scheduler_type`, against learning rates recorded from transformers."""

import json
import pickle
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

import mlx_optim as optim
from mlx_optim.schedules.huggingface import TYPES, from_scheduler_type

CASES = json.loads((Path(__file__).parents[1] / "data/huggingface.json").read_text())["schedules"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: str(case["arguments"]))
def test_the_learning_rates_are_those_of_transformers(case):
    schedule = pickle.loads(pickle.dumps(from_scheduler_type(*case["arguments"])))
    for dtype in (mx.int32, mx.float32):
        rates = schedule(mx.arange(len(case["rates"]), dtype=dtype))
        np.testing.assert_allclose(rates, case["rates"], rtol=1e-5, atol=1e-12)


@pytest.mark.parametrize("name", ["linear", "cosine", "cosine_with_restarts"])
def test_a_type_is_a_schedule_s_name_too(name):
    optimizer = optim.Sgd({"name": name, "peak": "3e-4", "warmup_steps": 6, "total_steps": 24})
    assert optimizer.lr == from_scheduler_type(name, 3e-4, 6, 24, {})


def test_every_type_is_recorded():
    assert {case["arguments"][0] for case in CASES} == TYPES.keys()


@pytest.mark.parametrize("name", ["linear", "cosine", "cosine_with_restarts"])
def test_the_learning_rate_stays_down_after_the_run(name):
    assert from_scheduler_type(name, 1.0, 2, 10, {})(mx.arange(10, 40)).tolist() == [0] * 30


@pytest.mark.parametrize(
    "name, kwargs, message",
    [
        ("cosin", {}, "Did you mean 'cosine'"),
        ("cosine", {"num_cycle": 1}, "Did you mean 'num_cycles'"),
        ("cosine", {"num_cycles": "many"}, "num_cycles must be a number"),
        ("cosine_with_min_lr", {}, "either min_lr or min_lr_rate"),
        ("cosine_with_min_lr", {"min_lr": 0, "min_lr_rate": 0}, "either min_lr or min_lr_rate"),
        ("warmup_stable_decay", {}, "needs num_decay_steps"),
        ("warmup_stable_decay", {"num_decay_steps": 9}, r"warm-up, .*\[0, 8\], but is 9"),
    ],
)
def test_bad_arguments_are_named(name, kwargs, message):
    with pytest.raises(optim.BuildError, match=message):
        from_scheduler_type(name, 1.0, 2, 10, kwargs)
