import pytest
from mlx.utils import tree_flatten

from mlx_optim.training import Ema
from support import assert_identical, build, gradient_stream, tensors, train


@pytest.mark.parametrize("hold", [lambda x: x, Ema], ids=["bare", "wrapped"])
def test_a_flattened_state_can_be_assigned_as_it_is(hold):
    first, second, steps = hold(build("AdamW")), hold(build("AdamW")), gradient_stream(4)
    model = train(first, tensors(0), steps[:2])
    second.state = dict(tree_flatten(first.state))
    assert_identical(train(second, dict(model), steps[2:]), train(first, model, steps[2:]))
