"""Options as configs and other libraries spell them."""

import mlx.core as mx
import numpy as np
import pytest

import mlx_optim as optim
from mlx_optim import schedules, transforms
from mlx_optim.rules import NonNegative, Optimizer
from mlx_optim.training import Ema, ScheduledOptimizer

DATA = {"name": " Warmup-Cosine", "peak": "3e-1", "warmup_steps": 0.07 * 100, "total_steps": "1e2"}
CURVE = schedules.warmup_cosine(0.3, 7, 100)


def assigned(optimizer, value):
    optimizer.learning_rate = value
    return optimizer


PLACES = {
    "lr": lambda x: optim.AdamW(x).lr,
    "builder": lambda x: optim.AdamWBuilder(0.1).weight_decay(x).build().weight_decay,
    "pair": lambda x: optim.Adam(0.1, betas=[x, 0.9]).betas[0],
    "group": lambda x: optim.Sgd(0.1, groups={"a": {"lr": x}}).groups["a"]["lr"],
    "assigned": lambda x: assigned(Ema(optim.Sgd(0.1)), x).optimizer.lr,
    "parts": lambda x: assigned(optim.MultiOptimizer([optim.Sgd(0.1)]), x).optimizers[0].lr,
    "by name": lambda x: optim.get_optimizer("adam", None, {"lr": x}).lr,
    "compat": lambda x: optim.compat.Adam(x).lr,
    "ema": lambda x: Ema(optim.Sgd(0.1), x).decay,
    "transform": lambda x: transforms.clip_by_value(x).max_value,
    "combinator": lambda x: schedules.join_schedules([x], []),
    "driver": lambda x: ScheduledOptimizer(optim.Sgd(0.1), x).scheduler,
}


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_a_schedule_may_be_data(place):
    assert place(DATA)(mx.arange(12)).tolist() == CURVE(mx.arange(12)).tolist()


def test_a_transform_may_be_data():
    clip = {"name": "clip_by_global_norm", "max_norm": DATA}
    expected = (transforms.clip_by_global_norm(CURVE),)
    assert optim.Sgd(0.1, transforms=[clip]).transforms == expected
    assert optim.MultiOptimizer([optim.Sgd(0.1)], transforms=clip).transforms == expected
    chained = optim.Sgd(0.1, transforms={"name": "chain", "steps": [clip, {"name": "centralize"}]})
    assert chained.transforms == (transforms.chain(*expected, transforms.centralize()),)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": {"peak": 1}}, "needs a 'name'"),
        ({"lr": DATA | {"name": "warmup_cosin"}}, "Did you mean 'warmup_cosine'"),
        ({"lr": DATA | {"warmup_step": 1}}, "Did you mean 'warmup_steps'"),
        ({"lr": {"name": "cosine_decay", "init": 1}}, "missing.*decay_steps"),
        ({"lr": DATA | {"warmup_steps": 7.01}}, "must be an integer"),
        ({"lr": 1, "transforms": [{"name": "clip_by_norm", "max": 1}]}, "no option 'max'"),
    ],
)
def test_bad_data_is_named(options, message):
    with pytest.raises(optim.BuildError, match=message):
        optim.Sgd(**options)


def test_none_may_be_a_word_and_a_pair_an_array():
    assert schedules.cyclic(0, 1, 4, "none") == schedules.cyclic(0, 1, 4)
    assert schedules.tri_stage(1, 1, 1, 1, final="None") == schedules.tri_stage(1, 1, 1, 1)
    assert optim.Adam(0.1, betas=np.array([0.9, 0.99])).betas == (0.9, 0.99)
    assert optim.Adam(0.1, betas=mx.array([0.5, 0.75])).betas == (0.5, 0.75)


class Listed(Optimizer):
    lr: NonNegative
    factors: list
    named: dict

    @classmethod
    def rule(cls, g, p, s, o):
        return -o.lr * g * o.factors[1][0] * o.named["gain"][0], {}


def test_a_rule_may_have_lists_and_dicts_as_options(either_path, tmp_path):
    optimizer, model = Listed(0.5, [1, [2]], {"gain": [3]}), {"w": mx.zeros(2)}
    optimizer.update(model, {"w": mx.ones(2)})
    optimizer.save(tmp_path / "state")
    optimizer.load(tmp_path / "state")
    optimizer.named = {"gain": [4]}
    optimizer.update(model, {"w": mx.ones(2)})
    assert model["w"].tolist() == [-7, -7]
