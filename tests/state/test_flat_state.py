import pickle
from pathlib import Path

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten

import mlx_optim as optim
from mlx_optim.training import Ema
from support import assert_identical, build, gradient_stream, tensors, train


@pytest.mark.parametrize("hold", [lambda x: x, Ema], ids=["bare", "wrapped"])
def test_a_flattened_state_can_be_assigned_as_it_is(hold):
    first, second, steps = hold(build("AdamW")), hold(build("AdamW")), gradient_stream(4)
    model = train(first, tensors(0), steps[:2])
    second.state = dict(tree_flatten(first.state))
    assert_identical(train(second, dict(model), steps[2:]), train(first, model, steps[2:]))


def test_a_state_that_an_earlier_release_pickled_opens():
    """The file holds `Sgd(0.5, 0.5).state` after one gradient of 1, as e809384 pickled it."""
    optimizer, model = optim.Sgd(0.5, 0.5), {"w": mx.zeros(2)}
    optimizer.state = pickle.loads((Path(__file__).parents[1] / "data/state.pickle").read_bytes())
    optimizer.update(model, {"w": mx.ones(2)})
    assert (model["w"].tolist(), optimizer.step.item()) == ([-0.5 * 1.5] * 2, 2)
