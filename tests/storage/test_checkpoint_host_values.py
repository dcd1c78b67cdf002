"""The leaves of a dict model that are not MLX's arrays."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

from mlx_optim import CheckpointError, checkpoint


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def model(x):
    return {
        "w": mx.full(2, float(x)),
        "table": np.arange(6.0).reshape(2, 3).T / (x + 3),
        "deep": [{"ids": np.array([2**40, x]), "half": np.float16(x)}, mx.ones(1), 0.1 * x],
        "mask": np.array([x > 0]),
        "swapped": np.array([x], ">i4"),
        "empty": np.zeros((0, 2), np.float32),
        "point": np.array(x, np.float32),
        "temperature": 0.1 + x,
        "seen": 10**30 + x,
        "name": f"run {x}",
        "best": float("inf") if x else None,
        "losses": [0.5] * x,
        "shape": (x, (2, 3)),
        "activation": nn.relu,
    }


def test_they_are_saved_and_come_back_in_their_types(path):
    saved, loaded = model(2), model(0)
    writing = checkpoint.save(path, saved, background=True)
    saved["table"] += 1
    saved["losses"].append(9)
    writing.result()
    checkpoint.load(path, loaded)
    expected = model(2) | {"swapped": np.array([2], np.int32)}
    assert loaded["table"].tolist() == expected["table"].tolist()
    assert repr(loaded) == repr(expected)


def test_a_misfit_changes_nothing(path):
    checkpoint.save(path, model(2))
    loaded = model(0) | {"mask": np.zeros(3, bool)}
    with pytest.raises(CheckpointError, match=r"'mask' has shape \(1,\) in the file"):
        checkpoint.load(path, loaded)
    assert repr(loaded) == repr(model(0) | {"mask": np.zeros(3, bool)})


def test_one_in_a_tuple_loads_only_if_it_agrees(path):
    checkpoint.save(path, {"pair": (np.ones(2), 3)})
    checkpoint.load(path, {"pair": (np.ones(2), 3)})
    with pytest.raises(CheckpointError, match=r"'pair\.1' is in a tuple"):
        checkpoint.load(path, {"pair": (np.ones(2), 4)})


@pytest.mark.parametrize("own", [{}, {"best": None, "history": []}])
def test_those_that_a_run_gained_come_back(own, path):
    gained = {"best": {"loss": 0.5, "at": 3}, "history": [{"loss": 1.0}, {"loss": 0.5}], "t": 1.0}
    checkpoint.save(path, {"w": mx.ones(1), "table": np.arange(2)} | gained)
    checkpoint.load(path, loaded := {"w": mx.zeros(1)} | own)
    assert (loaded.pop("w").item(), loaded.pop("table").tolist(), loaded) == (1, [0, 1], gained)


def test_one_with_no_place_in_the_model_is_refused(path):
    checkpoint.save(path, {"a": 1, "best": {"loss": 0.5}})
    with pytest.raises(CheckpointError, match=r"'best\.loss', for which the model has no place"):
        checkpoint.load(path, loaded := {"best": 2.0})
    assert loaded == {"best": 2.0}


def test_one_that_only_the_model_has_stays_and_is_named(path):
    checkpoint.save(path, {"w": mx.ones(1)})
    with pytest.warns(UserWarning, match="Not restored: the model's 't'") as caught:
        checkpoint.load(path, loaded := {"w": mx.zeros(1), "t": 2})
    assert caught[0].filename == __file__
    assert (loaded["w"].item(), loaded["t"]) == (1, 2)


def test_what_no_file_can_hold_is_refused(path):
    with pytest.raises(CheckpointError, match=r"'words' \(ndarray\), 'ids' \(set\)"):
        checkpoint.save(path, {"w": mx.ones(1), "words": np.array(["a"]), "ids": {1}})
    assert not path.exists()


def test_a_modules_lists_are_its_configuration(path):
    saved, loaded = nn.Linear(1, 1), nn.Linear(1, 1)
    saved.sizes, loaded.sizes = [1], [2]
    checkpoint.save(path, {"net": saved})
    checkpoint.load(path, {"net": loaded})
    assert (loaded.sizes, loaded.weight.item()) == ([2], saved.weight.item())
