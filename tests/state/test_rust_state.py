"""`state` as a program from mlx-rs uses it."""

import copy
import pickle

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten

import mlx_optim as optim
from mlx_optim import compat
from mlx_optim.distributed import Sharded
from mlx_optim.training import Ema
from support import assert_close, assert_identical, stepper

KEYS = ("first.a", "first.b.0", "second")


def ones():
    return {"first": {"a": mx.ones(3), "b": [mx.ones((2, 2))]}, "second": mx.ones(1)}


def stepped(optimizer, model=None):
    optimizer.update(model or ones(), model or ones())
    return optimizer


@pytest.mark.parametrize("kind", [optim.RmsProp, compat.RMSprop])
def test_a_dotted_key_gives_a_parameters_slots(kind, either_path):
    state = stepped(kind(0.01)).state
    assert_close(state["first.a"], {"v": np.full(3, 0.01)})
    assert state["first.b.0"] is state.get("first.b.0") is state["first"]["b"][0]
    assert state["first.a.v"] is state["first"]["a"]["v"]
    assert all(key in state for key in KEYS)
    for key in ("first.c", "first.b.1", "first.b.-1", "first.a.v.0", "first.", "third", 7):
        assert key not in state and state.get(key) is None and state.get(key, 5) == 5
        with pytest.raises(KeyError):
            state[key]


def test_keys_that_are_reserved_or_hold_dots_themselves():
    model = {"step": {"w": mx.ones(1)}, "x": {"y.z": mx.ones(2)}}
    model |= {"a": {"b": mx.ones(3)}, "a.b": mx.ones(4)}
    optimizer = stepped(optim.Lion(0.1), model)
    for state in (optimizer.state, copy.deepcopy(optimizer.state), optimizer.clone().state):
        assert [state[key]["m"].size for key in ("step.w", "x.y.z", "a.b")] == [1, 2, 4]
        assert state["a"]["b"]["m"].size == 3


def test_slots_can_be_assigned_by_a_dotted_key(either_path):
    optimizer, model = stepped(stepped(optim.Sgd(1.0, momentum=0.5))), ones()
    optimizer.state["first.a"] = {"v": mx.full(3, 8.0)}
    optimizer.state["first.b.0.v"] = mx.full((2, 2), 4.0)
    optimizer.update(model, ones())
    assert_close(model["first"], {"a": np.full(3, -4), "b": [np.full((2, 2), -2)]})


def test_it_is_still_the_dict_that_mlx_flattens_and_captures(compiled, either_path):
    optimizer, model = optim.Sgd(1.0, momentum=0.5), ones()
    step = stepper(optimizer, model, compile_it=True)
    for _ in range(3):
        step(ones())
    assert_close(optimizer.state["first.a"], {"v": np.full(3, 1.75)})
    assert isinstance(optimizer.state, dict)
    assert set(dict(tree_flatten(optimizer.state))) == {
        "step",
        "learning_rate",
        *(f"{key}.v" for key in KEYS),
    }


@pytest.mark.parametrize(
    ("build", "ends", "values"),
    [
        (lambda: optim.AdaGrad(0.1), [""], [1]),
        (lambda: optim.Adam(0.1), [".0", ".1"], [0.1, 0.001]),
        (lambda: compat.AdamW(0.1), [".0", ".1"], [0.1, 0.001]),
        (lambda: Sharded(optim.Adamax(0.1)), [".0", ".1"], [0.1, 1]),
    ],
)
def test_flatten_and_the_files_have_the_keys_of_mlx_rs(build, ends, values, either_path, tmp_path):
    saved, loaded, path = stepped(build()), build(), tmp_path / "state.safetensors"
    expected = {
        key + end: value * array
        for key, array in tree_flatten(ones())
        for end, value in zip(ends, values)
    }
    saved.state.save_safetensors(path)
    loaded.state.load_safetensors(path)
    for pairs in (saved.state.flatten(), mx.load(path), loaded.state.flatten()):
        assert_close(dict(pairs), expected)
    assert_identical(loaded.apply_gradients(ones(), ones()), saved.apply_gradients(ones(), ones()))


@pytest.mark.parametrize(
    "build", [optim.RAdam, lambda: optim.Adam(0.1, amsgrad=True), lambda: Ema(optim.Adam(0.1))]
)
def test_what_mlx_rs_lacks_is_flattened_as_in_mlx_and_saved_whole(build, either_path, tmp_path):
    saved, loaded = stepped(build()), build()
    saved.state.save_safetensors(tmp_path / "state")
    loaded.state.load_safetensors(tmp_path / "state")
    assert_identical(dict(loaded.state.flatten()), dict(tree_flatten(saved.state)))


def test_a_state_without_its_optimizer_saves_but_does_not_load(tmp_path):
    state = pickle.loads(pickle.dumps(stepped(optim.AdaGrad(0.1)).state))
    state.save_safetensors(path := tmp_path / "state.safetensors")
    assert set(mx.load(path)) == set(KEYS)
    with pytest.raises(optim.CheckpointError, match="a copy"):
        state.load_safetensors(path)


def test_the_number_of_arrays():
    optimizer = stepped(optim.Adam(0.1))
    assert optimizer.updatable_states_len() == len(optimizer.updatable_states()) == 2 + 2 * 3
