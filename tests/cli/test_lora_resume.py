"""A run that is stopped in any way goes on bit for bit, and no run is lost by accident."""

import fcntl
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys

import mlx.core as mx
import pytest

from support import assert_close
from tiny_lm import (
    ROOT,
    adapters_of,
    assert_same_run,
    flags_for,
    log_of,
    ours,
    sums,
    write_data,
    write_model,
)

pytestmark = pytest.mark.usefixtures("planned_once")

DROPOUT = ["--lora-parameters", "{dropout: 0.2, rank: 32}"]
EVERYTHING = DROPOUT + shlex.split(
    "--optimizer adamw_8bit --max-grad-norm 0.5 --lora-plus-ratio 2 --ema-decay 0.3 "
    "--grad-accumulation-steps 2 --lr-scheduler-type cosine --warmup-steps 1"
)


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.once
def test_a_run_that_was_killed_resumes_to_identical_files(train, home, tmp_path):
    words = [*flags_for(home), *DROPOUT, "--iters", 10**6, "--adapter-path", tmp_path / "killed"]
    command = [sys.executable, "-m", "mlx_optim", "lora", *map(str, words)]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "MLX_DISABLE_COMPILE": "1"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any(line.startswith("Iteration 6: loss") for line in process.stdout)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    iters = log_of(tmp_path / "killed")[-1]["iteration"] + 7
    mx.disable_compile()  # as in the killed process
    assert ours("--resume", "--adapter-path", tmp_path / "killed", "--iters", iters) == 0
    assert_same_run(tmp_path / "killed", train("whole", *DROPOUT, "--iters", iters))


@pytest.mark.parametrize(
    "flags, step, number",
    [
        (EVERYTHING, 2, signal.SIGINT),  # it stops in the middle of a batch and of a report
        (DROPOUT, 3, signal.SIGTERM),  # at the end of an epoch
        (["--optimizer", "schedule_free_adamw"], 5, signal.SIGINT),
        (["--optimizer", "sgld", "--learning-rate", 1e-6], 4, signal.SIGINT),
        (["--optimizer", "muon_with_adamw", "--fine-tune-type", "full"], 6, signal.SIGINT),
    ],
)
@pytest.mark.once
def test_a_signal_saves_first(flags, step, number, train, interrupt, capsys):
    handler, whole = signal.getsignal(number), train("whole", *flags)
    interrupt(step, number)
    train("broken", *flags, status=128 + number)
    assert f"Saved iteration {step + 1} in" in capsys.readouterr().out
    assert signal.getsignal(number) is handler
    assert_same_run(train("broken", *flags, "--resume"), whole)


def test_ctrl_c_saves_though_the_reader_of_the_output_is_gone(train, interrupt, monkeypatch):
    def write(*_, **__):
        raise BrokenPipeError

    monkeypatch.setattr("tqdm.tqdm.write", write)
    interrupt(2)
    assert (train("run", status=130) / "checkpoint.safetensors").exists()


def test_a_second_ctrl_c_quits_at_once_and_the_last_save_holds(train, usual_run, interrupt, capsys):
    interrupt(7, signal.SIGINT, signal.SIGINT)
    with (train("broken", status=130) / "log.jsonl").open("a") as log:
        log.write('{"iteration": 8, "train_')
    assert_same_run(train("broken", "--resume"), usual_run)
    assert "Resuming after iteration 4." in capsys.readouterr().out


def test_a_run_that_died_before_its_first_save_starts_again(train, interrupt):
    whole = train("whole", "--seed", 5, "--iters", 5)
    interrupt(3, signal.SIGINT, signal.SIGINT)
    broken = train("broken", "--seed", 5, "--iters", 5, status=130)
    assert ours("--resume", "--adapter-path", broken) == 0
    assert_same_run(broken, whole)


def test_a_failure_between_the_checkpoint_and_the_adapters_loses_no_file(
    train, usual_run, monkeypatch, capsys
):
    def fail(*_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("mlx_optim.run.trainer.save_weights", fail)
        train("broken", status=2)
    assert "No space left" in capsys.readouterr().err
    assert_same_run(train("broken", "--resume"), usual_run)


def test_a_finished_run_can_be_given_more_iterations(train, usual_run):
    train("longer", "--iters", 4)
    assert adapters_bytes(train("longer", "--resume")) == adapters_bytes(usual_run)


def adapters_bytes(folder):
    return (folder / "adapters.safetensors").read_bytes()


def test_the_model_and_the_data_may_move(train, usual_run, interrupt, home, tmp_path):
    interrupt(2)
    train("broken", status=130)
    moved = shutil.copytree(home, tmp_path / "moved")
    resumed = train("broken", "--resume", "--model", moved / "model", "--data", moved / "data")
    assert_same_run(resumed, usual_run)


@pytest.mark.parametrize("layout", [1, 2, 3])
def test_a_folder_of_each_layout_resumes(layout, tmp_path, monkeypatch, capsys):
    """The release that had layout 1 wrote that folder, and the adapters that it finishes with."""
    monkeypatch.chdir(runs := shutil.copytree(ROOT / "tests/data/fine_tunes", tmp_path / "runs"))
    monkeypatch.setattr("mlx_optim.run.report.find_spec", lambda name: None)
    folder = runs / f"layout{layout}"
    words = ["--resume", "--adapter-path", folder, "--iters", 6]
    assert ours(*words, "--per-tensor") == 2
    assert "started with per_tensor False" in capsys.readouterr().err
    assert ours(*words, "--no-chat-template") == 2
    assert "started with chat_template True" in capsys.readouterr().err
    assert ours(*words) == 0
    assert_close(adapters_of(folder), mx.load(f"layout{layout}-finished.safetensors"))
    config = json.loads((folder / "adapter_config.json").read_text())
    assert (config["mlx_optim_run"], config["chunked_loss"]) == (3, layout > 1)
    (folder / "adapter_config.json").write_text(json.dumps(config | {"mlx_optim_run": 4}))
    assert ours(*words) == 2
    assert "Upgrade mlx_optim" in capsys.readouterr().err


def test_what_would_spoil_a_run_is_refused_and_changes_nothing(train, tmp_path, capsys):
    folder = train("run", "--iters", 4)
    before = contents(folder)
    other_data = write_data(tmp_path / "other data", train=sums(range(1, 10)))
    for flags, message in [
        ([], "already holds a run"),
        (["--resume", "--overwrite"], "either --resume or --overwrite"),
        (["--resume", "--seed", 3], "started with seed 0, and cannot resume with 3"),
        (["--resume-from", 3], "no checkpoint of iteration 3. --resume-from can go back to 0 or 4"),
        (["--resume-from", 0, "--data", other_data], "The data is not the one"),
        (["--resume-from", 0, "--overwrite"], "either --resume or --overwrite"),
        (["--resume", "--optimizer-config", "{epsilon: -1, betta: 1}"], "betta"),
        (["--resume", "--optimizer", "lion"], "started with optimizer 'adam'"),
        (["--resume", "--data", other_data], "The data is not the one"),
        (["--resume", "--model", write_model(tmp_path / "other", seed=1)], "The model is not"),
        (["--overwrite", "--num-layers", 3], "the model has only 2"),
        (["--overwrite", "--resume-adapter-file", folder / "checkpoint.safetensors"], "--resume."),
    ]:
        train("run", *flags, status=2)
        assert message in capsys.readouterr().err
        assert contents(folder) == before


def test_a_damaged_or_missing_checkpoint_leaves_the_adapters(train, capsys):
    folder = train("run", "--iters", 4)
    file, adapters = folder / "checkpoint.safetensors", adapters_bytes(folder)
    file.write_bytes(file.read_bytes()[:-1])
    train("run", "--resume", status=2)
    assert "cut short" in capsys.readouterr().err
    file.unlink()
    train("run", "--resume", status=2)
    assert "checkpoint.safetensors is gone" in capsys.readouterr().err
    (folder / "adapter_config.json").write_text(json.dumps({"fine_tune_type": "lora"}))
    train("run", "--resume", status=2)
    assert "holds no run that can be resumed" in capsys.readouterr().err
    assert adapters_bytes(folder) == adapters


def test_overwriting_removes_the_old_run_and_nothing_else(train, usual_run):
    longer = ("--iters", 12, "--seed", 1, "--keep-checkpoints", 2, "--val-batches", 1)
    (train("run", *longer) / "notes.txt").write_text("mine")
    assert_same_run(folder := train("run", "--overwrite"), usual_run)
    assert (folder / "notes.txt").read_text() == "mine"
    assert not list(folder.glob("*_checkpoint.safetensors"))


def test_overwriting_keeps_the_file_that_the_run_starts_from(train, interrupt):
    start = train("run", "--iters", 1) / "adapters.safetensors"
    flags = ("--iters", 3, "--resume-adapter-file", start)
    before, whole = start.read_bytes(), train("whole", *flags)
    interrupt(1, signal.SIGINT, signal.SIGINT)
    train("run", "--overwrite", *flags, status=130)
    assert start.read_bytes() == before
    assert_same_run(train("run", "--resume", "--iters", 3), whole)


def test_two_runs_cannot_share_a_folder(train, capsys):
    descriptor = os.open(train("run", "--iters", 1), os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        train("run", "--resume", status=2)
    finally:
        os.close(descriptor)
    assert "Another process is training" in capsys.readouterr().err
