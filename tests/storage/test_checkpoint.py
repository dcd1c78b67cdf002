"""Whole runs: weights, freezing, random state, helpers, and the fixture of format 1."""

import json
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map

import mlx_optim as optim
from mlx_optim import CheckpointError, checkpoint, parameters, schedules
from mlx_optim.storage.native import FORMAT_VERSION
from support import as_numpy, assert_close, assert_identical
from tools import record_checkpoint

DATA = Path(__file__).parents[1] / "data"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def network(width=4):
    return nn.Sequential(
        nn.Linear(3, width), nn.Dropout(), nn.BatchNorm(width), nn.Linear(width, 1)
    )


def advance(model, optimizer, steps=1):
    for _ in range(steps):
        batch = mx.random.normal((6, 3))
        optimizer.update(model, nn.value_and_grad(model, lambda x: model(x).var())(batch)[1])


def trainable(model):
    return {name for name, _ in tree_flatten(model.trainable_parameters())}


class Cursor:
    """Changes itself before it notices a bad state, as a careless helper would."""

    def __init__(self, position=0, limit=100):
        self.state, self.limit = {"position": position}, limit

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state.update(state)
        if state["position"] > self.limit:
            raise IndexError("past the end")


class Driver(Cursor):
    def __init__(self, optimizer, position=0):
        super().__init__(position)
        self.optimizer = optimizer


def test_a_run_with_dropout_masks_and_a_scheduler_continues_exactly(path):
    def new_run():
        optimizer = optim.AdamW(0.1)
        scheduler = schedules.get_scheduler("step", optimizer, {"step_size": 2, "gamma": 0.5})
        return network(), optimizer, {"scheduler": scheduler}

    def epochs(model, optimizer, helpers):
        for _ in range(3):
            advance(model, optimizer)
            helpers["scheduler"].step()

    model, optimizer, helpers = unbroken = new_run()
    parameters.freeze_weights(model, "layers.3.weight", {"layers.3.weight": [1, 0, 1, 0]})
    parameters.set_optimizer_id(model, "layers.0.*", 1)
    model.layers[0].freeze(keys="bias")
    epochs(*unbroken)
    extra = {"epoch": 3, "best": float("inf"), "notes": ["é", None, 2**70]}
    checkpoint.save(path, model, optimizer, extra, helpers=helpers)
    epochs(*unbroken)

    other, other_optimizer, other_helpers = resumed = new_run()
    parameters.freeze_weights(other, "layers.[02].weight")  # the file's freezing replaces this
    other.layers[3].freeze()
    assert checkpoint.load(path, other, other_optimizer, helpers=other_helpers) == extra
    epochs(*resumed)
    assert_identical(as_numpy(other.state), as_numpy(model.state))
    assert trainable(other) == trainable(model)
    assert other_optimizer.lr == optimizer.lr == pytest.approx(0.1 / 8)


def test_weights_and_random_state_reach_a_compiled_step(compiled, path):
    model = nn.Linear(2, 2)
    captured = [model, mx.random.state]
    draw = mx.compile(lambda: [mx.random.randint(0, 9999), model.bias[0]], captured, captured)
    draw()
    checkpoint.save(path, model)
    expected = [draw(), draw()]
    model.bias = mx.zeros(2)
    checkpoint.load(path, model)
    assert_identical([draw(), draw()], expected)


def test_all_64_bits_of_the_random_state_come_back_unless_declined(path):
    mx.random.seed(2**64 - 3)
    checkpoint.save(path)
    first, second = mx.random.normal(), mx.random.normal()
    checkpoint.load(path)
    assert mx.random.normal() == first
    checkpoint.load(path, random_state=False)
    assert mx.random.normal() == second


def test_trainable_only_keeps_whatever_training_has_changed(path):
    def new_model():
        mx.random.seed(5)
        model = network()
        model.layers[0].freeze()
        return model

    model, optimizer = new_model(), optim.Sgd(0.1)
    advance(model, optimizer, 2)
    model.layers[3].freeze()
    checkpoint.save(path, model, optimizer, trainable_only=True)
    assert not [name for name in mx.load(str(path)) if name.startswith("model.layers.0")]
    other = new_model()
    checkpoint.load(path, other)
    assert_identical(other.parameters(), model.parameters())
    other.layers[0].adapter = mx.ones(1)
    with pytest.raises(CheckpointError, match=r"'layers\.0\.adapter', which the file lacks"):
        checkpoint.load(path, other)


def test_a_shared_module_is_saved_once_and_stays_shared(path):
    model, other = (nn.Sequential(*[nn.Linear(2, 2, bias=False)] * 2) for _ in range(2))
    checkpoint.save(path, model)
    checkpoint.load(path, other)
    assert set(mx.load(str(path))) == {"model.layers.0.weight", "random"}
    assert_identical(other.parameters(), model.parameters())


def test_either_loader_takes_the_optimizer_from_either_file(path):
    model, saved = network(), optim.Adam(0.1)
    advance(model, saved)
    first, second = optim.Adam(0.1), optim.Adam(0.1)
    checkpoint.save(path, model, saved)
    first.load(path)
    saved.save(path)
    assert checkpoint.load(path, optimizer=second) is None
    assert_identical([first.state, second.state], [saved.state] * 2)


def test_drivers_resume_with_their_optimizer(path):
    saved, loaded = Driver(Driver(optim.Adam(0.1), 1), 2), Driver(Driver(optim.Adam(0.1)))
    advance(network(), saved.optimizer.optimizer, 3)
    checkpoint.save(path, optimizer=saved)
    checkpoint.load(path, optimizer=loaded)
    assert [loaded.state, loaded.optimizer.state] == [{"position": 2}, {"position": 1}]
    assert loaded.optimizer.optimizer.step == 3


MISFITS = {
    r"'layers.0.weight' has shape \(4, 3\) in the file, not \(5, 3\)": {
        "model": lambda: network(5)
    },
    "'layers.0.weight', which the model lacks. Did you mean 'layer.0.weight'": {
        "model": lambda: {"layer": network().layers}
    },
    "'layers.0.weight' is nested differently": {
        "model": lambda: dict(tree_flatten(network().parameters()))
    },
    "'layers.2', which is not an nn.Module": {"model": lambda: network().parameters()},
    "Adam's, not Adamax's": {"optimizer": lambda: optim.Adamax(0.3)},
    "no helper 'dat'. Did you mean 'data'": {"helpers": lambda: {"dat": Cursor()}},
    "does not fit 'data': past the end": {"helpers": lambda: {"data": Cursor(limit=5)}},
}


@pytest.mark.parametrize(("message", "misfit"), MISFITS.items())
def test_one_misfit_leaves_everything_as_it_was(message, misfit, path):
    model, optimizer = network(), optim.Adam(0.1)
    advance(model, optimizer, 2)
    checkpoint.save(path, model, optimizer, helpers={"first": Cursor(1), "data": Cursor(7)})
    run = {"model": network(), "optimizer": optim.Adam(0.3), "helpers": {}}
    run |= {name: make() for name, make in misfit.items()}
    run["helpers"] = {"first": Cursor()} | run["helpers"]
    advance(network(), run["optimizer"])

    def everything():
        states = [helper.state_dict() for helper in run["helpers"].values()]
        optimizer = run["optimizer"]
        return as_numpy([run["model"], optimizer.state, optimizer.lr, states, mx.random.state[0]])

    before = everything()
    with pytest.raises(CheckpointError, match=message):
        checkpoint.load(path, **run)
    assert_identical(everything(), before)


def test_a_failed_load_gives_back_a_schedule_that_the_file_replaced(path):
    checkpoint.save(path, optimizer=optim.Adam(0.1), helpers={"data": Cursor(7)})
    optimizer = optim.Adam(schedule := schedules.cosine_decay(0.1, 10))
    with pytest.raises(CheckpointError), pytest.warns(UserWarning, match="the file's"):
        checkpoint.load(path, optimizer=optimizer, helpers={"data": Cursor(limit=5)})
    assert optimizer.lr is schedule


def test_a_released_optimizer_can_be_loaded(path):
    checkpoint.save(path, optimizer=optim.Adam(0.1), helpers={"data": Cursor(7)})
    optimizer = optim.Adam(0.3)
    optimizer.state = []
    checkpoint.load(path, optimizer=optimizer, helpers={"data": Cursor()})
    assert (optimizer.lr, optimizer.step) == (0.1, 0)


def test_what_the_file_lacks_is_named(path):
    checkpoint.save(path)
    with pytest.raises(CheckpointError, match="without a model"):
        checkpoint.load(path, network())
    with pytest.raises(CheckpointError, match="without an optimizer"):
        checkpoint.load(path, optimizer=optim.Adam(0.1))
    with pytest.raises(CheckpointError, match="without an optimizer"):
        optim.Adam(0.1).load(path)
    with pytest.raises(CheckpointError, match="not saved with this Driver"):
        checkpoint.load(path, optimizer=Driver(optim.Adam(0.1)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"extra": {"loss": mx.array(1.0)}}, "JSON cannot hold `extra`.*tolist"),
        ({"extra": json.loads("[" * 200 + "]" * 200)}, "128 levels"),
        ({"helpers": {"data": Cursor({1})}}, "the state of 'data'"),
        ({"helpers": {"data": 3}}, "'data' is 3"),
        ({"helpers": [Cursor()]}, "must map names"),
        ({"optimizer": mlx.optimizers.Adam(0.1)}, "mlx_optim.compat"),
        ({"model": "weights"}, "A model is an nn.Module"),
    ],
)
def test_what_cannot_be_saved_is_named_and_nothing_is_written(arguments, message, path):
    with pytest.raises(CheckpointError, match=message):
        checkpoint.save(path, **arguments)
    assert not list(path.parent.iterdir())


def test_averaged_weights_can_be_exported_but_are_no_place_to_resume_from(path):
    model, ema = network(), optim.training.Ema(optim.Sgd(0.1))
    advance(model, ema)
    with ema.averaged(model):
        checkpoint.save(path, model)
        with pytest.raises(CheckpointError, match="averaged weights"):
            checkpoint.save(path, model, ema)
        with pytest.raises(CheckpointError, match="averaged weights"):
            checkpoint.load(path, model)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_each_formats_fixture_opens_and_continues(version, either_path):
    expected = json.loads((DATA / f"format{version}.json").read_text())
    run = record_checkpoint.new_run()
    model, optimizer = run["model"], run["optimizer"]
    assert checkpoint.load(DATA / f"format{version}.safetensors", **run) == {"epoch": 3}
    assert record_checkpoint.samples(model) == expected["saved"]
    assert mx.random.randint(0, 1000, [4]).tolist() == expected["next_random"]
    assert (optimizer.step, optimizer.optimizer.optimizers[1].lr) == (3, pytest.approx(0.1 / 8))
    assert trainable(model) == {"layers.0.weight", "layers.2.weight", "layers.2.bias"}
    assert len(parameters.split_optimizer_parameters(model)) == 2
    record_checkpoint.advance(**run)
    samples, following = record_checkpoint.samples(model), expected["after_one_step"]
    if version == 1:
        # Its release drew other noise, so a bfloat16 weight may round the other way. Its moments
        # move to the new encoding, by up to 2⁻⁵, and so does a step of 0.01.
        rounded = [each.pop("layers.0.weight") for each in (samples, following)]
        assert_close(*rounded, rtol=2.0**-7, atol=0.01 * 2.0**-5)
    assert_close(samples, tree_map(float, following))


def test_format_1_quantized_values_keep_their_meaning(tmp_path):
    stored, run = mx.load(str(DATA / "format1.safetensors")), record_checkpoint.new_run()
    checkpoint.load(DATA / "format1.safetensors", **run)
    with pytest.warns(UserWarning, match="drops the counts"):
        run["optimizer"].optimizer.optimizers[0].save(tmp_path / "plain.safetensors", "mlx-rs")
    decoded = mx.load(str(tmp_path / "plain.safetensors"))
    for slot, key, top, power in (("m", "0", 127, 2), ("v", "1", 255, 4)):
        name = f"optimizer.0.0.layers.0.weight.{slot}"
        codes, scales = (as_numpy(stored)[name + part] for part in ("_codes", "_scale"))
        expected = np.sign(codes) * np.abs(codes / top) ** power * scales[:, None]
        assert_close([decoded[f"layers.0.weight.{key}"]], [expected], rtol=1e-6, atol=0)


def test_keys_that_are_not_strings_come_back_as_they_were(tmp_path):
    class Loader(dict):
        state_dict, load_state_dict = dict.copy, dict.update

    path, loader = tmp_path / "run.safetensors", Loader()
    extra = {"by_epoch": [{1: {2.5: "a", None: "b"}, "1": "text"}]}
    checkpoint.save(path, extra=extra, helpers={"loader": Loader({0: 5, 1: 7})})
    assert checkpoint.load(path, helpers={"loader": loader}) == extra
    assert loader == {0: 5, 1: 7}
    contents = json.loads(mx.load(str(path), return_metadata=True)[1]["mlx_optim.contents"])
    assert contents["helpers"] == {"loader": {"mlx_optim.pairs": [[0, 5], [1, 7]]}}


def test_tuples_and_numpys_values_come_back_as_they_were(tmp_path):
    path, order = tmp_path / "run.safetensors", np.array([[2, 0, 1]], np.uint32)
    checkpoint.save(path, extra=[(1, (2.5, None)), order, np.int64(7)])
    nested, array, number = checkpoint.load(path)
    assert nested == (1, (2.5, None)) and number == 7
    np.testing.assert_array_equal(array, order, strict=True)
    contents = json.loads(mx.load(str(path), return_metadata=True)[1]["mlx_optim.contents"])
    assert contents["extra"][:2] == [
        {"mlx_optim.tuple": [1, {"mlx_optim.tuple": [2.5, None]}]},
        {"mlx_optim.numpy": [[2, 0, 1], "uint32", [1, 3]]},
    ]
