"""Odd models and bad gradients."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_unflatten

import mlx_optim as optim
from support import as_numpy, assert_close, assert_identical, train

pytestmark = pytest.mark.usefixtures("either_mode")

WRAPPINGS = {
    "plain": lambda o: o,
    "multi": lambda o: optim.MultiOptimizer([o.clone(), o], [lambda path, _: "first" in path]),
    "accumulate": lambda o: optim.training.Accumulate(o, 1),
    "ema": optim.training.Ema,
    "lookahead": optim.training.Lookahead,
    "sharded": optim.distributed.Sharded,
}


@pytest.fixture(params=WRAPPINGS)
def sgd(request):
    """Its first step is `−g`."""
    return WRAPPINGS[request.param](optim.Sgd(1.0, momentum=0.5))


def ones(size=3):
    return mx.ones(size)


BAD_GRADIENTS = {
    r"'b.weight' has shape \(3, 1\), but the parameter has shape \(3,\)": {
        "b": {"weight": ones((3, 1))}
    },
    "no parameter 'b.wieght'. Did you mean 'b.weight'": {"b": {"wieght": ones()}},
    "no parameter 'b'": {"b": ones()},
    "'b.weight' is a ndarray": {"b.weight": np.ones(3)},
    "'b.weight' or its gradient is complex": {"b.weight": mx.ones(3, mx.complex64)},
    "two gradients for 'b.weight'": {"b.weight": ones(), "b": {"weight": ones()}},
}


@pytest.mark.parametrize("message", BAD_GRADIENTS)
def test_a_bad_gradient_is_named_and_changes_nothing(sgd, message):
    model = {"first": ones(), "b": {"weight": ones()}}
    sgd.update(model, {"first": ones()})
    before = as_numpy([model, sgd.state])
    with pytest.raises(optim.GradientError, match=message):
        sgd.update(model, {"first": ones()} | BAD_GRADIENTS[message])
    assert_identical([model, sgd.state], before)


@pytest.mark.parametrize("failure", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_an_exception_in_the_middle_changes_nothing(wrapping, failure):
    class Failing(optim.Sgd):
        @classmethod
        def rule(cls, g, p, s, o):
            if p.size == 2:
                raise failure
            return super().rule(g, p, s, o)

    optimizer, model = (
        WRAPPINGS[wrapping](Failing(1.0, momentum=0.5)),
        {"first": ones(), "b": ones(2)},
    )
    optimizer.update(model, {"first": ones()})
    before = as_numpy([model, optimizer.state])
    with pytest.raises(failure):
        optimizer.update(model, dict(model))
    assert_identical([model, optimizer.state], before)


def test_none_empty_and_integer_entries_are_left_alone(sgd):
    model = {"none": ones(), "empty": ones((0, 2)), "index": mx.arange(3), "first": ones()}
    sgd.update(model, {"none": None, "empty": ones((0, 2)), "index": ones(), "first": ones()})
    assert_identical(
        model, {"none": ones(), "empty": ones((0, 2)), "index": mx.arange(3), "first": mx.zeros(3)}
    )
    assert model["index"].dtype == mx.int32


ODD_MODELS = {
    "list": lambda: [ones(), {}, [ones()]],
    "reserved": lambda: {
        key: ones() for key in ("step", "step_", "learning_rate", "_optim", "_captured")
    },
    "nested reserved": lambda: {"step": {"v": ones(), "count": ones()}},
    "digits": lambda: {"a": {"0": ones(), "7": ones()}, 3: ones()},
    "dots": lambda: {"a.b": ones(), "c": {"d.0": ones()}},
}


@pytest.mark.parametrize("kind", ODD_MODELS)
def test_odd_keys_train_and_survive_mlxs_round_trip(sgd, kind):
    model, gradients = ODD_MODELS[kind](), ODD_MODELS[kind]()
    sgd.update(model, gradients)
    resumed = sgd.clone()
    resumed.state = {}
    resumed.state = tree_unflatten(tree_flatten(sgd.state)[::-1])
    resumed.update(model, gradients)
    assert {x for p in as_numpy(model).values() for x in p} == {1 - 1 - 1.5}
    assert resumed.step.item() == 2


def test_two_paths_with_one_spelling_stay_apart(sgd):
    model = {"a.b": ones(), "a": {"b": ones()}}
    sgd.update(model, {"a.b": ones()})
    sgd.update(model, {"a.b": ones(), "a": {"b": ones()}})
    assert (model["a.b"][0].item(), model["a"]["b"][0].item()) == (-1.5, 0)


def test_flat_gradients_are_the_same_as_nested_ones(sgd):
    model = nn.Sequential(nn.ReLU(), nn.Linear(3, 1, bias=False))
    before = model.layers[1].weight
    sgd.update(model, {"layers.1.weight": ones((1, 3))})
    assert_identical([model.layers[1].weight], [before - 1])


def test_a_shared_module_is_updated_once_with_the_sum(sgd):
    model = nn.Module()
    model.first = model.second = nn.Linear(3, 1, bias=False)
    before = model.first.weight
    sgd.update(model, {"second": {"weight": ones((1, 3))}, "first": {"weight": 2 * ones((1, 3))}})
    assert_identical([model.second.weight], [before - 3])


def test_entries_that_start_as_one_array_stay_independent(sgd):
    model = dict.fromkeys("ab", ones())
    sgd.update(model, {"a": ones(), "b": 2 * ones()})
    assert (model["a"][0].item(), model["b"][0].item()) == (0, -1)


def test_a_stale_gradient_for_a_frozen_layer_is_not_applied(sgd):
    model = nn.Linear(3, 3)
    model.extra = [ones(), ones()]
    gradients, before = model.parameters(), model.parameters()
    model.freeze(keys=["bias", "extra.1"])
    sgd.update(model, gradients)
    assert_identical(
        model.parameters(), before | {"weight": mx.zeros((3, 3)), "extra": [mx.zeros(3), ones()]}
    )


def test_a_tree_that_contains_itself_is_refused(sgd):
    loop = {"first": ones()}
    loop["again"] = [loop]
    for model, gradients in ((loop, {}), ({"first": ones()}, loop)):
        with pytest.raises(optim.GradientError, match="contains itself"):
            sgd.update(model, gradients)


def test_apply_gradients_mirrors_the_gradients_and_handles_tuples(sgd):
    parameters = {"pair": (ones(), ones()), "other": ones()}
    with pytest.raises(optim.GradientError, match=r"'pair\.0' is in a tuple"):
        sgd.update(parameters, parameters)
    new = sgd.apply_gradients({"pair": (ones(), None)}, parameters)
    assert isinstance(new["pair"], tuple)
    assert_identical(new, {"pair": [mx.zeros(3), ones()]})
    assert_identical(parameters, {"pair": [ones(), ones()], "other": ones()})


def test_minimize_updates_and_returns_the_loss(sgd):
    model = {"first": ones()}
    loss = sgd.minimize(model, lambda: mx.value_and_grad(lambda m: m["first"].sum())(model))
    assert (loss.item(), model["first"].tolist()) == (3, [0, 0, 0])


def test_when_false_leaves_the_step_out(sgd):
    model = {"first": ones()}
    sgd.update(model, {"first": ones() * mx.nan}, when=mx.array(False))
    sgd.update(model, {"first": ones()}, when=mx.array(True))
    assert (sgd.step.item(), model["first"].tolist()) == (1, [0, 0, 0])


def test_a_parameter_that_changes_shape_is_refused():
    optimizer = optim.Sgd(1.0, momentum=0.5)
    optimizer.update({"w": ones()}, {"w": ones()})
    with pytest.raises(optim.GradientError, match=r"'w': v has shape \(3,\), not \(2, 3\)"):
        optimizer.update({"w": ones((2, 3))}, {"w": ones((2, 3))})


def test_update_single_and_update_share_their_state():
    optimizer, model = optim.Adam(0.1, bias_correction=True), {"a": {"0": ones()}, "b": [ones()]}
    gradients = {"a.0": ones(), "b.0": 2 * ones()}
    expected = train(optimizer.clone(), {"a": {"0": ones()}, "b": [ones()]}, [gradients] * 3)
    model["a"]["0"] = optimizer.update_single("a.0", gradients["a.0"], model["a"]["0"])
    optimizer.update(model, gradients)
    for _ in range(2):
        model["b"][0] = optimizer.update_single("b.0", gradients["b.0"], model["b"][0])
    optimizer.update(model, {"a.0": ones()})
    assert_close(model, expected)


def test_a_selector_may_name_either_path_of_a_shared_module():
    model = nn.Module()
    model.embed = model.head = nn.Linear(3, 1, bias=False)
    before = as_numpy(model.parameters())
    optim.Sgd(1.0, groups={"head.*": {"lr_scale": 0}}).update(model, model.parameters())
    optim.MultiOptimizer([optim.Sgd(0.0), optim.Sgd(1.0)], ["head.*"]).update(
        model, model.parameters()
    )
    assert_identical(as_numpy(model.parameters()), before)


def test_a_repeated_structure_is_still_checked_each_step():
    model, optimizer = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), optim.Sgd(1.0)
    gradients = {"layers": [{"bias": ones()}, {"bias": 2 * ones()}]}

    def falls():
        for layer in model.layers:
            layer.bias = mx.zeros(3)
        optimizer.update(model, gradients)
        return [-layer.bias[0].item() for layer in model.layers]

    assert [falls(), falls()] == [[1, 2]] * 2
    model.layers[0].freeze()
    assert [falls(), falls()] == [[0, 2]] * 2
    model.unfreeze()
    assert falls() == [1, 2]
    model.layers[1] = model.layers[0]
    assert falls() == [3, 3]
    model.layers[1] = nn.Linear(3, 3)
    falls()
    optim.parameters.freeze_weights(model, "layers.1.bias")
    assert falls() == [1, 0]


def test_update_single_refuses_a_key_inside_another():
    optimizer = optim.Sgd(1.0, momentum=0.5)
    optimizer.update_single("w", ones(), ones())
    with pytest.raises(optim.GradientError, match="inside or around another"):
        optimizer.update_single("w.bias", ones(), ones())
