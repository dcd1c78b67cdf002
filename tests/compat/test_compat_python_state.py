"""A class written for MLX may keep Python values in its state."""

import mlx.core as mx
import pytest

from mlx_optim import compat
from mlx_optim.training import Ema


class Counting(compat.Optimizer):
    def init_single(self, parameter, state):
        state.update(calls=0, total=mx.zeros_like(parameter), name="w", seen=[])

    def apply_single(self, gradient, parameter, state):
        state["calls"] += 1
        state["total"] = state["total"] + gradient
        return parameter - state["calls"] * state["total"]


ONES = {"w": mx.ones(3)}
WRAPPERS = {"bare": lambda x: x, "multi": lambda x: compat.MultiOptimizer([x]), "ema": Ema}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_the_arrays_are_counted_and_replaced_and_the_rest_stays(wrap):
    optimizer, model = wrap(inner := Counting()), {"w": mx.zeros(3)}
    expected = optimizer.memory(model)
    optimizer.update(model, ONES)
    arrays = optimizer.updatable_states()
    assert expected == sum(array.nbytes for array in arrays)
    assert optimizer.updatable_states_len() == len(arrays)
    optimizer.set_updatable_states(5 * x if x.shape == (3,) else x for x in arrays)
    assert [inner.state["w"][key] for key in ("calls", "name", "seen")] == [1, "w", []]
    optimizer.update(model, ONES)
    assert model["w"].tolist() == [-1 - 2 * 6] * 3


def test_memory_is_the_step_and_one_array():
    assert Counting().memory(ONES) == 8 + 12


def test_the_arrays_pass_through_a_compiled_function(compiled):
    optimizer = Counting()
    optimizer.init(ONES)

    @mx.compile
    def step(arrays):
        optimizer.set_updatable_states(arrays)
        return optimizer.apply_gradients(ONES, ONES)["w"]

    assert step([mx.array(0, mx.uint64), mx.full(3, 4.0)]).tolist() == [-4] * 3


def test_its_state_has_the_methods_of_mlx_rs(tmp_path):
    saved, loaded, tree = Counting(), Counting(), {"a": [ONES]}
    saved.apply_gradients(tree, tree)
    saved.state.save_safetensors(tmp_path / "state")
    loaded.state.load_safetensors(tmp_path / "state")
    assert loaded.state["a.0.w"]["calls"] == 1
    assert [key for key, _ in loaded.state.flatten()] == ["step", "a.0.w.total"]
