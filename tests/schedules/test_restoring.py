"""A scheduler's state alone puts back the values of every part and group."""

import json

import mlx.core as mx
import pytest

import mlx_optim as optim
from mlx_optim.schedules import ReduceOnPlateau


def build(option, min_lr):
    first = optim.Sgd(1.0, weight_decay=1.0, groups={"c": {"lr": 4.0}})
    optimizer = optim.MultiOptimizer([optim.Sgd(2.0, weight_decay=2.0), first], ["a"])
    return ReduceOnPlateau(optimizer, factor=0.5, patience=0, min_lr=min_lr, option=option)


@pytest.mark.parametrize(
    ("option", "min_lr", "steps"),
    [
        ("lr", 0.0, [0.5 * 3, 0.25 * 2, 1 * 2]),
        ("lr", 0.75, [0.75 * 3, 0.75 * 2, 1 * 2]),
        ("weight_decay", 0.0, [2 * 1.5, 1 * 1.25, 4 * 1.25]),
        ("weight_decay", 0.75, [2 * 1.75, 1 * 1.75, 4 * 1.75]),
    ],
)
def test_after_two_halvings(option, min_lr, steps):
    saved, loaded = build(option, min_lr), build(option, min_lr)
    for _ in range(3):
        saved.step(1.0)
    loaded.load_state_dict(state := json.loads(json.dumps(saved.state_dict())))
    assert loaded.state_dict() == state
    model = {name: mx.ones(1) for name in "abc"}
    loaded.optimizer.update(model, dict(model))
    assert [1 - weight.item() for weight in model.values()] == pytest.approx(steps)


def test_values_for_other_parts_are_refused():
    saved, other = build("lr", 0.75), ReduceOnPlateau(optim.Sgd(1.0))
    for _ in range(3):
        saved.step(1.0)
    with pytest.raises(optim.CheckpointError, match=r"had \[0, 1\] groups"):
        other.load_state_dict(saved.state_dict())
    assert (other.optimizer.lr, other.epoch) == (1.0, 0)
