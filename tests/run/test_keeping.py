"""What a run keeps: its last update, its best weights, its log and its curves.

The model is one weight that each update raises by 1, so a file tells which iteration it is from.
"""

import json
import math
import os
import resource
import shutil
import signal
import sys
from unittest import mock

import mlx.core as mx
import pytest
from tensorboardX.proto.event_pb2 import Event

import mlx_optim as optim
from mlx_optim.run import RunConfig, Trainer, report
from mlx_optim.training import Accumulate, Ema

ONES = [(mx.ones(1),)]
LOSSES = [5.0, 4.0, 4.125, 3.0, 3.125, 2.0, 2.125, 2.25, 2.375, 1.0]
"""The validation loss by the weight's value."""


@pytest.fixture(autouse=True)
def _no_plot(monkeypatch):
    monkeypatch.setattr(report, "find_spec", lambda name: None)


def rising(weights, x):
    return -(weights["w"] * x).sum()


def train(folder, optimizer=None, batches=ONES, losses=LOSSES, validation=None, **config):
    often = {"iters": 7, "save_every": 2, "steps_per_eval": 1, "steps_per_report": 1}
    config = RunConfig(**{"folder": folder} | often | config)
    validation = validation or (losses and (lambda weights: losses[round(weights["w"].item())]))
    Trainer(
        {"w": mx.zeros(1)}, optimizer or optim.Sgd(1), rising, batches, config, validation
    ).train()
    return folder


def weight_in(folder):
    return mx.load(str(folder / "weights.safetensors"))["w"].item()


def column(folder, key="val_loss"):
    records = map(json.loads, (folder / "log.jsonl").read_text().splitlines())
    return [(record["iteration"], record[key]) for record in records if key in record]


def curve(folder):
    """Read TFRecords: a length in 8 bytes, a checksum in 4, the event, and its checksum."""
    points = []
    for file in (folder / "tensorboard").glob("events*"):
        data = file.read_bytes()
        while data:
            end = 12 + int.from_bytes(data[:8], "little")
            event, data = Event.FromString(data[12:end]), data[end + 4 :]
            points += [
                (event.step, x.simple_value) for x in event.summary.value if x.tag == "val_loss"
            ]
    return points


def contents(folder):
    files = [file for file in folder.rglob("*") if file.is_file() and file.name[0] != "."]
    return {file.relative_to(folder): file.read_bytes() for file in files}


def test_a_validation_is_of_the_weights_after_its_iteration(tmp_path):
    train(tmp_path, steps_per_eval=3)
    assert column(tmp_path) == [(at, LOSSES[at]) for at in (0, 3, 6, 7)]
    assert weight_in(tmp_path) == 7


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: Ema(x, 0.0)])
def test_the_last_short_update_is_applied_once(wrap, tmp_path):
    batches = [(mx.array([x]),) for x in (1.0, 2.0, 6.0)]
    for _ in range(2):
        optimizer = wrap(Accumulate(optim.Sgd(1), 4))
        train(tmp_path, optimizer, batches, iters=3, steps_per_eval=9, resume=True)
        assert weight_in(tmp_path) == weight_in(tmp_path / "best") == 3
        assert column(tmp_path) == [(0, 5.0), (3, 3.0)]
        assert [at for at, _ in column(tmp_path, "train_loss")] == [1, 2, 3]


def test_a_run_that_ended_with_a_short_update_can_be_extended(tmp_path):
    def run(name, iters):
        batches = [(mx.array([x]),) for x in (1.0, 2.0, 6.0, 3.0, 2.0)]
        return train(
            tmp_path / name, Accumulate(optim.Sgd(1), 4), batches, iters=iters, resume=True
        )

    run("longer", 3)
    longer, whole = run("longer", 5), run("whole", 5)
    assert weight_in(longer) == weight_in(whole) == 3 + 2
    for key in ("val_loss", "train_loss"):
        assert column(longer, key) == column(whole, key)


def test_a_short_update_that_diverges_leaves_the_last_good_checkpoint(tmp_path):
    with pytest.raises(FloatingPointError, match="resume_from=2 "):
        train(tmp_path, Accumulate(optim.Sgd(1), 2), losses=[2, 1, 9], iters=3)


def test_weights_that_blow_up_just_before_a_validation_go_back_one_save(tmp_path):
    optimizer, batches = optim.Sgd(optim.schedules.piecewise([1, 1e38], [2])), [(mx.array([9.0]),)]
    with pytest.raises(FloatingPointError, match="resume_from=2 "):
        train(
            tmp_path, optimizer, batches, validation=ONES, iters=3, steps_per_eval=3, save_every=1
        )


def test_a_diverged_loss_fails_the_run_and_the_last_line_names_the_best(tmp_path):
    with pytest.raises(FloatingPointError, match=r"loss is 9\.000, well above its best") as caught:
        train(tmp_path, losses=[3, 1, 2, 9], iters=3)
    assert f"{tmp_path / 'best'}: those after iteration 1," in str(caught.value).splitlines()[-1]
    assert (weight_in(tmp_path), weight_in(tmp_path / "best")) == (3, 1)


def test_a_diverged_training_loss_fails_a_run_without_validation(tmp_path):
    batches = ONES * 2 + [(mx.array([-9.0]),)] * 5
    with pytest.raises(FloatingPointError, match="The training loss is"):
        train(tmp_path, optim.Sgd(optim.schedules.piecewise([1, 0], [1])), batches, None)
    assert not (tmp_path / "best").exists()


def test_a_loss_that_keeps_most_of_its_gain_is_only_told(tmp_path, capsys):
    train(tmp_path, losses=[1000, 100, 120], iters=2)
    assert "well above its best of 100" in capsys.readouterr().err


def test_the_best_weights_are_averaged_and_never_of_a_loss_that_is_not_finite(tmp_path):
    seen = []

    def validation(weights):
        seen.append(weights["w"].item())
        return [math.nan, 2, 1, -math.inf, 1.1][len(seen) - 1]

    train(tmp_path, Ema(optim.Sgd(1), 0.5), validation=validation, iters=4)
    assert weight_in(tmp_path / "best") == seen[2] < 2


def test_early_stopping_outlasts_a_resume_until_it_is_given_more_patience(tmp_path, capsys):
    train(tmp_path, iters=6, early_stopping_patience=2)
    for _ in range(2):
        train(tmp_path, iters=9, early_stopping_patience=2, resume=True)
        assert "Stopped early: no new best in 2 validations." in capsys.readouterr().out
        assert (weight_in(tmp_path), weight_in(tmp_path / "best")) == (7, 5)
        assert column(tmp_path) == list(enumerate(LOSSES[:8]))
    train(tmp_path, iters=9, early_stopping_patience=4, resume=True)
    assert weight_in(tmp_path / "best") == 9


def test_early_stopping_ends_overfitting_well_and_waits_for_updates(tmp_path):
    train(tmp_path, Accumulate(optim.Sgd(1), 3), losses=[3, 1, 4], early_stopping_patience=1)
    assert (column(tmp_path)[-1], weight_in(tmp_path / "best")) == ((6, 4), 1)


def test_early_stopping_needs_a_validation(tmp_path):
    with pytest.raises(optim.BuildError, match="early_stopping_patience needs a validation"):
        train(tmp_path, losses=None, early_stopping_patience=1)


def test_another_validation_set_has_its_own_best(tmp_path):
    train(tmp_path, validation=[(mx.array([9.0]),)], iters=2)
    train(tmp_path, validation=ONES, iters=5, resume=True, early_stopping_patience=1)
    assert weight_in(tmp_path / "best") == 5


def test_going_back_brings_back_the_best_and_the_curve(tmp_path):
    config = {"keep_checkpoints": 3, "report_to": "tensorboard"}
    train(tmp_path, **config)
    assert [file.name for file in tmp_path.glob("*_best.*")] == ["0000003_best.safetensors"]
    train(tmp_path, resume_from=4, iters=4, **config)
    for folder, best, end in ((tmp_path, 3, 4), (tmp_path / "abandoned_1", 5, 7)):
        assert weight_in(folder / "best") == best
        assert curve(folder) == column(folder) == list(enumerate(LOSSES[: end + 1]))


@pytest.mark.parametrize("start", [{}, {"resume_from": 2}])
@pytest.mark.once
def test_a_kill_at_any_moment_leaves_the_same_result(start, tmp_path, monkeypatch):
    def run(folder, **more):
        config = {"iters": 5, "keep_checkpoints": 3, "report_to": "tensorboard"}
        return train(
            folder, Accumulate(optim.Sgd(1), 2), losses=[3, 1, 1.25, 0.5], **config, **more
        )

    folder, moments = tmp_path / "run", {}
    folder.mkdir()
    if start:
        run(folder)

    def watched(change):
        def copy_and_change(*args, **kwargs):
            if (state := frozenset(contents(folder).items())) not in moments:
                moments[state] = shutil.copytree(folder, tmp_path / f"killed{len(moments)}")
            return change(*args, **kwargs)

        return copy_and_change

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink"):
            patch.setattr(os, name, watched(getattr(os, name)))
        run(folder, **start)
    assert len(moments) > 10
    for killed in moments.values():
        run(killed, resume=True)
        assert weight_in(killed) == weight_in(killed / "best") == 3
        assert curve(killed) == column(killed) == list(enumerate([3, 3, 1, 1, 1.25, 0.5]))
        assert column(killed, "train_loss") == column(folder, "train_loss")


def test_overwriting_leaves_no_best_and_no_curve_but_the_users_files(tmp_path):
    train(tmp_path, keep_checkpoints=3, report_to="tensorboard")
    (tmp_path / "tensorboard/events.out.tfevents.mine").touch()
    train(tmp_path, losses=None, iters=1, overwrite=True)
    left = {"checkpoint.safetensors", "weights.safetensors", "log.jsonl", "run_config.json"}
    assert {file.name for file in contents(tmp_path)} == {*left, "events.out.tfevents.mine"}


def test_a_resume_without_a_checkpoint_sets_the_best_aside(tmp_path):
    for file in train(tmp_path).glob("*.safetensors"):
        file.unlink()
    train(tmp_path, iters=1, resume=True)
    assert (weight_in(tmp_path / "best"), weight_in(tmp_path / "abandoned_1/best")) == (1, 5)


def test_a_users_own_best_folder_is_never_replaced(tmp_path):
    train(tmp_path, losses=None, iters=1)
    (tmp_path / "best").mkdir()
    shutil.copy(tmp_path / "weights.safetensors", tmp_path / "best")
    before = contents(tmp_path)
    with pytest.raises(optim.BuildError, match="best, which holds something else"):
        train(tmp_path, overwrite=True)
    assert contents(tmp_path) == before


def test_a_resume_continues_its_wandb_run_and_going_back_starts_one(tmp_path, monkeypatch):
    def run(**config):
        monkeypatch.setitem(sys.modules, "wandb", wandb := mock.Mock())
        train(
            tmp_path, losses=None, report_to="WandB", project_name="p", keep_checkpoints=2, **config
        )
        given = wandb.init.call_args.kwargs
        assert (given["project"], given["resume"], wandb.finish.call_count) == ("p", "allow", 1)
        return given["id"], [call.kwargs["step"] for call in wandb.log.call_args_list]

    ids, steps = zip(
        run(iters=2),
        run(iters=4, resume=True),
        run(iters=3, resume_from=2),
        run(iters=1, overwrite=True),
    )
    assert ids[0] == ids[1] and len(set(ids)) == 3
    assert steps == ([1, 2], [3, 4], [1, 2, 3], [1])


def test_swanlab_gets_the_log(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "swanlab", swanlab := mock.Mock())
    lines = (train(tmp_path, iters=2, report_to=["swanlab"]) / "log.jsonl").read_text().splitlines()
    assert [call.args[0] for call in swanlab.log.call_args_list] == list(map(json.loads, lines))


class Failing:
    def __iter__(self):
        raise OSError("The data has moved")

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize(
    "arguments, message",
    [({"batches": Failing()}, "has moved"), ({"report_to": "wandb"}, "pip install wandb")],
)
def test_a_run_that_cannot_start_spares_the_earlier_one(arguments, message, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    before = contents(train(tmp_path, iters=1))
    with pytest.raises((OSError, optim.BuildError), match=message):
        train(tmp_path, overwrite=True, **arguments)
    assert contents(tmp_path) == before


def test_a_signal_is_saved_before_a_validation_which_the_resume_makes(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Trainer, "_status_of", lambda *_: 128 + signal.SIGTERM)
        train(tmp_path)
    assert column(tmp_path) == [(0, 5.0)]
    assert column(train(tmp_path, resume=True)) == list(enumerate(LOSSES[:8]))


def test_a_signal_during_the_last_validation_is_not_lost(tmp_path):
    def validation(weights):
        if weights["w"].item() == 2:
            signal.raise_signal(signal.SIGTERM)
        return 1.0

    with pytest.raises(SystemExit, match="143"):
        train(tmp_path, validation=validation, iters=2)
    assert weight_in(train(tmp_path, iters=2, resume=True)) == 2


def test_the_log_is_cut_by_iteration(tmp_path):
    (train(tmp_path, iters=2, keep_checkpoints=9) / "log.jsonl").unlink()
    train(tmp_path, keep_checkpoints=9, resume=True)
    train(tmp_path, keep_checkpoints=9, resume_from=4, iters=5)
    assert [at for at, _ in column(tmp_path)] == [3, 4, 5]


def test_lines_that_are_no_records_are_left_out(tmp_path):
    odd = ["123", "{}", '{"iteration": 1, "changed": 5}', '{"iteration": 1, "val_loss": "low"}']
    log = train(tmp_path, iters=2) / "log.jsonl"
    log.write_text("\n".join([*odd, "[" * 10**5, log.read_text()]))
    train(tmp_path, iters=3, resume=True)
    assert column(tmp_path) == list(enumerate(LOSSES[:4]))


def test_a_cut_checkpoint_names_the_last_whole_one(tmp_path):
    train(tmp_path, keep_checkpoints=3)
    for name in ("checkpoint", "0000006_checkpoint"):
        os.truncate(tmp_path / f"{name}.safetensors", 100)
    for start in ({"resume": True}, {"resume_from": 6}):
        with pytest.raises(optim.CheckpointError, match=r"cut short.*\n.*pass resume_from=4\."):
            train(tmp_path, **start)
    assert weight_in(train(tmp_path, resume_from=0, iters=3)) == 3


@pytest.mark.parametrize(
    "name", ["run_config.json", "log.jsonl", "best/weights", "checkpoint", "tensorboard/events"]
)
def test_a_full_disk_names_the_file(name, tmp_path, monkeypatch):
    """No file may grow while this one is open."""
    limits, real_open = resource.getrlimit(resource.RLIMIT_FSIZE), open

    def opening(file, mode="r", *more, **options):
        if f"/{name}" in str(file).replace("/.", "/") and "r" not in mode:
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
        return real_open(file, mode, *more, **options)

    monkeypatch.setattr("builtins.open", opening)
    monkeypatch.setattr("io.open", opening)
    monkeypatch.setattr("mlx_optim.run.ranks.Ranks.say", lambda *_: None)  # pytest's is a file too
    try:
        with pytest.raises(OSError, match=f"too large: '.*/{name}"):
            train(tmp_path, report_to="tensorboard" if "events" in name else None, iters=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
