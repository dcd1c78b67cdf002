"""The trainer on models that are no language models. `tests/cli` covers it through the command."""

import json
import math
import random
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers
import numpy as np
import pytest
from mlx.utils import tree_flatten

import mlx_optim as optim
from mlx_optim.run import RunConfig, Trainer, report
from mlx_optim.training import Accumulate, Ema
from support import assert_close, assert_identical

BATCHES = [(x, x[:, :1]) for x in mx.sin(mx.arange(60.0)).reshape(5, 4, 3)]
SAVED = Path(__file__).parents[1] / "data/trainer_run"


@pytest.fixture(autouse=True)
def _no_plot(monkeypatch):
    monkeypatch.setattr(report, "find_spec", lambda name: None)


def network():
    mx.random.seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm(4), nn.Dropout(0.2), nn.Linear(4, 1))


def loss_fn(model, x, y):
    return nn.losses.mse_loss(model(x), y)


def linear_loss(weights, x, y):
    return mx.square(x @ weights["w"] - y).mean(), "an extra"


def train(folder, optimizer=None, batches=BATCHES, validation=None, loss_fn=loss_fn, **config):
    config = RunConfig(**{"folder": folder, "iters": 7, "save_every": 3} | config)
    Trainer(network(), optimizer or optim.Adam(0.01), loss_fn, batches, config, validation).train()
    return mx.load(str(folder / "weights.safetensors"))


def log_of(folder):
    return [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]


class Loader:
    """Another order in each epoch. It sends these signals as it hands out its nth batch."""

    def __init__(self, nth=0, *signals):
        self.place, self.nth, self.signals = [0, 0], nth, signals

    def __iter__(self):
        while self.place[1] < 5:
            self.place[1] += 1
            for number in self.signals if 5 * self.place[0] + self.place[1] == self.nth else ():
                signal.raise_signal(number)
            yield BATCHES[(self.place[0] + 1) * self.place[1] % 5]
        self.place = [self.place[0] + 1, 0]

    def state_dict(self):
        return self.place

    def load_state_dict(self, state):
        self.place = state


def test_the_weights_are_those_of_a_plain_loop(tmp_path, either_mode):
    model, optimizer = network(), mlx.optimizers.Adam(0.01, eps=1e-3)
    for batch in (BATCHES * 2)[:7]:
        optimizer.update(model, nn.value_and_grad(model, loss_fn)(model, *batch)[1])
    found = train(tmp_path, optim.Adam(0.01, eps=1e-3), validation=BATCHES, steps_per_eval=2)
    assert_close(found, dict(tree_flatten(model.parameters())), atol=1e-5)
    assert log_of(tmp_path)[-1]["trained_examples"] == 28


def test_a_dict_is_a_model_and_validation_counts_each_example_once(tmp_path):
    (x, y), weights = BATCHES[0], {"w": mx.zeros((3, 1))}
    uneven, config = [(x[:1], y[:1]), (x[1:], y[1:])], RunConfig(folder=tmp_path, iters=1)
    Trainer(weights, optim.Sgd(0.1), linear_loss, BATCHES, config, uneven).train()
    assert log_of(tmp_path)[0]["val_loss"] == pytest.approx(float(y.square().mean()))
    assert_close(weights["w"], 0.1 * 2 * x.T @ y / 4)


def test_large_weights_are_no_divergence(tmp_path):
    (x, y), weights = BATCHES[0], {"w": mx.zeros((3, 1))}
    config = RunConfig(folder=tmp_path, iters=1)
    Trainer(weights, optim.Sgd(100), linear_loss, BATCHES, config).train()
    assert_close(weights["w"], 100 * 2 * x.T @ y / 4)


def test_a_loss_may_close_over_its_model_and_batches_may_be_dicts_of_numpy_arrays(tmp_path):
    def closed_loss(batch):
        return loss_fn(model, **batch)

    batches = [({"x": np.array(x), "y": np.array(y)},) for x, y in BATCHES]
    model, config = network(), RunConfig(folder=tmp_path / "closed", iters=7)
    Trainer(model, optim.Adam(0.01), closed_loss, batches, config, batches).train()
    assert_identical(dict(tree_flatten(model.parameters())), train(tmp_path / "plain"))
    assert log_of(tmp_path / "closed")[-1]["trained_examples"] == 28


def test_a_teacher_keeps_its_statistics(tmp_path, compiled):
    def distillation(weights, x, _):
        return linear_loss(weights, x, teacher(x)[:, :1])

    teacher, expected, config = (
        nn.BatchNorm(3),
        nn.BatchNorm(3),
        RunConfig(folder=tmp_path, iters=5),
    )
    Trainer({"w": mx.zeros((3, 1))}, optim.Sgd(0.1), distillation, BATCHES, config).train()
    for x, _ in BATCHES:
        expected(x)
    assert_close(teacher.running_mean, expected.running_mean)


def test_a_teacher_that_an_object_holds_stays_usable_and_current(tmp_path, compiled):
    def distillation(weights, x, _):
        return linear_loss(weights, x, held.teacher(x)[:, :1])

    def validation(_):
        held.teacher.bias += 1
        return 1.0

    held, expected = SimpleNamespace(teacher=nn.BatchNorm(3)), nn.BatchNorm(3)
    config = RunConfig(folder=tmp_path, iters=3, steps_per_eval=1, steps_per_report=1)
    weights = {"w": mx.zeros((3, 1))}
    Trainer(weights, optim.Sgd(0), distillation, BATCHES, config, validation).train()
    losses = [record["train_loss"] for record in log_of(tmp_path) if "train_loss" in record]
    assert losses == pytest.approx([1 + bias**2 for bias in (1, 2, 3)], abs=1e-3)
    for x, _ in BATCHES[:3]:
        expected(x)
    assert_close(held.teacher.running_mean, expected.running_mean)


def test_a_teacher_that_is_replaced_during_a_run_is_followed(tmp_path, compiled):
    def validation(_):
        value = held.teacher.bias + 1
        held.teacher = nn.Linear(3, 1).update({"weight": mx.zeros((1, 3)), "bias": value})
        return 1.0

    def distillation(weights, x, _):
        return linear_loss(weights, x, held.teacher(x))

    held = SimpleNamespace(teacher=SimpleNamespace(bias=mx.zeros(1)))
    config = RunConfig(folder=tmp_path, iters=3, steps_per_eval=1, steps_per_report=1)
    weights, batches = {"w": mx.zeros((3, 1))}, BATCHES[:1]
    validation(None)
    Trainer(weights, optim.Sgd(0), distillation, batches, config, validation).train()
    losses = [record["train_loss"] for record in log_of(tmp_path) if "train_loss" in record]
    assert losses == pytest.approx([2**2, 3**2, 4**2])


@pytest.mark.parametrize("captures_itself", [True, False])
def test_a_compiled_teacher_stays_usable(tmp_path, compiled, captures_itself):
    teacher, (x, _) = nn.Linear(3, 1), BATCHES[0]
    mx.eval(expected := teacher(x))
    call = mx.compile(teacher)
    if captures_itself:
        call = mx.compile(lambda x: teacher(x), inputs=teacher.state)
    config = RunConfig(folder=tmp_path, iters=1, steps_per_report=1)
    run = ({"w": mx.zeros((3, 1))}, optim.Sgd(0), lambda w, x, _: linear_loss(w, x, call(x)))
    Trainer(*run, BATCHES, config, BATCHES[:1]).train()
    (loss,) = [record["train_loss"] for record in log_of(tmp_path) if "train_loss" in record]
    assert loss == pytest.approx(expected.square().mean().item())
    assert_close(teacher(x), expected)


@pytest.mark.parametrize("as_tree", [lambda x: x, lambda x: {"net": x}], ids=["module", "dict"])
def test_a_part_in_eval_mode_stays_so(tmp_path, as_tree):
    model, expected, optimizer = network(), network(), mlx.optimizers.SGD(0.1)
    for each in (model, expected):
        each.layers[1].eval()
        each.layers[2] = nn.BatchNorm(4)
    for batch in BATCHES:
        optimizer.update(expected, nn.value_and_grad(expected, loss_fn)(expected, *batch)[1])

    def loss(tree, x, y):
        return loss_fn(tree.get("net", tree), x, y)

    config = RunConfig(folder=tmp_path, iters=5, steps_per_eval=2)
    Trainer(as_tree(model), optim.Sgd(0.1), loss, BATCHES, config, BATCHES).train()
    assert not model.layers[1].running_mean.any()
    found, wanted = (dict(tree_flatten(x.parameters())) for x in (model, expected))
    assert_close(found, wanted, atol=1e-5)


def test_a_model_in_eval_mode_is_put_in_training_mode(tmp_path):
    config = RunConfig(folder=tmp_path / "eval", iters=7)
    Trainer(model := network().eval(), optim.Adam(0.01), loss_fn, BATCHES, config).train()
    assert_identical(dict(tree_flatten(model.parameters())), train(tmp_path / "plain"))


@pytest.mark.parametrize("nth", [2, 5])
def test_a_loader_goes_on_after_a_signal(nth, tmp_path):
    def optimizer():
        return Accumulate(Ema(optim.Adam(0.01), 0.5), 3)

    with pytest.raises(SystemExit, match="143"):
        train(tmp_path / "broken", optimizer(), Loader(nth, signal.SIGTERM))
    resumed = train(tmp_path / "broken", optimizer(), Loader(), resume=True)
    assert_identical(resumed, train(tmp_path / "whole", optimizer(), Loader()))


def test_the_same_trainer_goes_on_after_a_second_ctrl_c(tmp_path):
    loader = Loader(5, signal.SIGINT, signal.SIGINT)
    config = RunConfig(folder=tmp_path / "broken", iters=7, save_every=3, resume=True)
    trainer = Trainer(model := network(), optim.Adam(0.01), loss_fn, loader, config)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    loader.signals = ()
    trainer.train()
    assert_identical(dict(tree_flatten(model.parameters())), train(tmp_path / "a", None, Loader()))


def test_a_resume_uses_and_logs_a_new_learning_rate(tmp_path):
    train(tmp_path / "run", optim.Adam(0.01), iters=3)
    resumed = train(tmp_path / "run", optim.Adam(0.1), resume=True)
    schedule = optim.schedules.piecewise([0.01, 0.1], [3])
    assert_close(resumed, train(tmp_path / "whole", optim.Adam(schedule)))
    changed = {"Adam.lr": {"from": 0.01, "to": 0.1}}
    assert {"iteration": 3, "changed": changed} in log_of(tmp_path / "run")


def test_weights_that_are_unfrozen_during_a_run_are_trained_from_then_on(tmp_path, compiled):
    model, biases = nn.Linear(1, 1).freeze(keys="bias"), []

    def validation(model):
        biases.append(model.bias.item())
        if len(biases) == 2:
            model.unfreeze()
        return 0.0

    config = RunConfig(folder=tmp_path, iters=4, steps_per_eval=2)
    batches = [(mx.ones((1, 1)),)]
    Trainer(model, optim.Sgd(0.25), lambda m, x: m(x).sum(), batches, config, validation).train()
    assert biases == pytest.approx([biases[0], biases[0], biases[0] - 2 * 0.25])


def test_a_resume_says_that_it_keeps_what_the_run_had_frozen(tmp_path, capsys):
    for iters, model in enumerate([network().freeze(keys="bias"), network()], start=1):
        assert not capsys.readouterr().err
        config = RunConfig(folder=tmp_path, iters=iters, resume=True)
        Trainer(model, optim.Sgd(0.1), loss_fn, BATCHES, config).train()
    assert "differs from this model for layers.0.bias" in capsys.readouterr().err


def test_a_bad_batch_is_named_and_spoils_no_statistics(tmp_path, capsys):
    batches = [BATCHES[0], (BATCHES[1][0] * math.nan, BATCHES[1][1])]
    weights = train(tmp_path, optim.Adam(0.01, skip_nonfinite=True), batches, iters=3)
    assert "skipped the update on the batch of iteration 2. The" in capsys.readouterr().out
    assert all(mx.isfinite(x).all() for x in weights.values())


def test_explaining_a_skip_changes_no_number(tmp_path, monkeypatch, compiled):
    def run(name):
        batches = [BATCHES[0], (BATCHES[1][0], BATCHES[1][1] * math.nan)]
        return train(tmp_path / name, optim.Adam(0.01, skip_nonfinite=True), batches, iters=3)

    told = run("told")
    monkeypatch.setattr("mlx_optim.run.step.Stepper._cause_of_skipped_update", lambda _: "")
    assert_identical(told, run("silent"))


def test_a_run_that_diverges_raises_and_can_go_back(tmp_path):
    rates = optim.schedules.piecewise([0.01, 1e30], [4])
    with pytest.raises(FloatingPointError, match="pass resume_from=3 and a lower"):
        train(tmp_path / "run", optim.Sgd(rates))
    rescued = train(tmp_path / "run", optim.Sgd(0.01), resume_from=3)
    assert_close(rescued, train(tmp_path / "whole", optim.Sgd(0.01)))


@pytest.mark.parametrize("kind", [optim.Adam, optim.Lion, lambda lr: Accumulate(optim.Sgd(lr), 3)])
def test_nan_in_weights_or_state_ends_the_run_at_once(tmp_path, kind):
    batches = [*BATCHES[:4], (BATCHES[4][0], BATCHES[4][1] * math.nan)]
    with pytest.raises(FloatingPointError, match=r"resume_from=3 .* skip_nonfinite=True"):
        train(tmp_path, kind(0.01), batches, iters=1000, steps_per_report=1)
    assert log_of(tmp_path)[-1]["iteration"] == 5


def test_a_loss_of_another_model_is_refused(tmp_path):
    other = network()
    with pytest.raises(optim.BuildError, match="none of the model's trainable"):
        train(tmp_path / "run", loss_fn=lambda _, *batch: loss_fn(other, *batch))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("flat", [mx.argmax, mx.round, mx.stop_gradient, lambda x: x > 0])
def test_a_loss_with_no_gradient_is_refused(flat, tmp_path):
    with pytest.raises(optim.BuildError, match="gradient is zero for any weights"):
        train(tmp_path / "run", loss_fn=lambda model, x, y: (flat(model(x)) - y).square().mean())
    assert not (tmp_path / "run").exists()


def test_a_gradient_may_happen_to_be_zero_or_ignore_its_cotangent(tmp_path):
    total = mx.custom_function(lambda x: x.sum())
    total.vjp(lambda x, *_: mx.ones_like(x))
    train(tmp_path / "custom", loss_fn=lambda model, x, _: total(model(x)), iters=1)
    train(tmp_path / "hinge", loss_fn=lambda model, x, _: mx.maximum(model(x), 99).mean(), iters=1)


def test_a_stopped_run_says_that_its_best_is_older(tmp_path, capsys):
    with pytest.raises(SystemExit):
        train(tmp_path, batches=Loader(2, signal.SIGTERM), validation=BATCHES)
    assert capsys.readouterr().out.endswith("The latest were not validated.\n")


def test_a_negative_loss_is_no_trouble(tmp_path, capsys):
    train(tmp_path, validation=lambda model: -50.0)
    assert not capsys.readouterr().err


def test_a_failing_loss_leaves_the_model_usable(tmp_path, compiled):
    model, config = nn.Linear(3, 1), RunConfig(folder=tmp_path)
    before = model.weight.tolist()
    with pytest.raises(ZeroDivisionError):
        Trainer(model, optim.Sgd(1), lambda *_: 1 / 0, Loader(), config).train()
    assert model.weight.tolist() == before


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"save_every": 0}, "save_every must be an integer"),
        ({"resume": True, "overwrite": True}, "either resume or overwrite"),
        ({"optimizer": mlx.optimizers.SGD(1)}, "counterparts in mlx_optim.compat"),
        ({"batches": iter(BATCHES)}, "cannot find its place again in a list_iterator"),
        ({"batches": []}, "no batches"),
        ({"batches": [mx.ones((2, 3))]}, "A batch is a tuple"),
        ({"validation": iter(BATCHES)}, "validation must be"),
        ({"validation": BATCHES[0]}, "A batch is a tuple"),
        ({"loss_fn": lambda model, x, y: model(x) - y}, r"0-d array, not shape \(4, 1\)"),
    ],
)
def test_bad_arguments_are_named_and_spare_an_earlier_run(arguments, message, tmp_path):
    train(tmp_path, iters=1)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(optim.BuildError, match=message):
        train(tmp_path, **{"overwrite": True} | arguments)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_folder_that_holds_a_run_is_refused(tmp_path):
    train(tmp_path, iters=0)
    with pytest.raises(optim.BuildError, match=r"Add resume=True .* or overwrite=True"):
        train(tmp_path)


def test_a_stored_folder_resumes(tmp_path):
    """`train(SAVED, iters=2)` wrote it."""
    resumed = train(shutil.copytree(SAVED, tmp_path / "run"), resume=True)
    expected = train(tmp_path / "whole")
    del expected["layers.0.bias"], expected["layers.1.running_mean"]  # rounding errors move these
    assert_close({name: resumed[name] for name in expected}, expected, atol=1e-5)


def test_a_loss_reads_the_optimizers_present_step(tmp_path, compiled):
    weights, optimizer = {"w": mx.zeros(())}, optim.Sgd(1.0)
    config = RunConfig(folder=tmp_path, iters=4)
    Trainer(weights, optimizer, lambda w, *_: w["w"] * optimizer.step, BATCHES, config).train()
    assert weights["w"].item() == -(0 + 1 + 2 + 3)


class Shuffling:
    """Its state has the tuples of Python's generator, and an array of NumPy's."""

    def __init__(self):
        self.generator, self.left = random.Random(0), np.arange(0)

    def __iter__(self):
        if not self.left.size:
            self.left = np.array(self.generator.sample(range(5), 5))
        while self.left.size:
            index, self.left = self.left[0], self.left[1:]
            yield BATCHES[index]

    def state_dict(self):
        return {"generator": self.generator.getstate(), "left": self.left}

    def load_state_dict(self, state):
        self.generator.setstate(state["generator"])
        self.left = state["left"]


def test_a_loader_with_pythons_and_numpys_state_resumes_exactly(tmp_path):
    whole = train(tmp_path / "whole", batches=Shuffling())
    train(tmp_path / "broken", batches=Shuffling(), iters=3)
    assert_identical(train(tmp_path / "broken", batches=Shuffling(), resume=True), whole)


class Unsavable(Shuffling):
    def state_dict(self):
        return {"seen": {1, 2}}


class ShufflingWithoutState:
    __iter__, __getitem__, __len__ = Shuffling.__iter__, BATCHES.__getitem__, BATCHES.__len__


class OnePass:
    __len__, __next__ = BATCHES.__len__, iter(BATCHES).__next__

    def __iter__(self):
        return self


def storing_loss(model, x, y):
    model.kl = loss_fn(model, x, y)
    return model.kl


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batches": Unsavable()}, "JSON cannot hold the loader's state"),
        ({"batches": ShufflingWithoutState()}, "cannot find its place again"),
        ({"validation": OnePass()}, "validation must be a list"),
        ({"validation": BATCHES[0]}, r"as in \[\(x, y\)\]"),
        ({"loss_fn": storing_loss}, "stores 'kl' in the model"),
    ],
)
def test_what_would_fail_later_is_refused_before_training(tmp_path, arguments, message):
    with pytest.raises(ValueError, match=message):
        train(tmp_path / "run", **arguments)
    assert not (tmp_path / "run/log.jsonl").exists()


def test_a_validation_may_return_more_than_its_loss(tmp_path):
    train(tmp_path, validation=lambda _: (0.25, "accuracy"), iters=1)
    assert {record["val_loss"] for record in log_of(tmp_path) if "val_loss" in record} == {0.25}
