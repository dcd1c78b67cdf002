"""What the command leaves in its folder, and what it says about that."""

import os
import re
import shlex
import shutil
import sys

import mlx.core as mx
import mlx_lm
import pytest
from mlx_lm import fuse

from support import assert_close
from tiny_lm import ROOT, adapters_of, assert_same_run, flags_for, log_of, ours, theirs, write_model

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("planned_once")]

SHORT = ["--iters", 2, "--val-batches", 0]


def validations(records):
    return [(record["iteration"], record["val_loss"]) for record in records if "val_loss" in record]


def logits(model, **options):
    return mlx_lm.load(model, **options)[0](mx.array([[30, 77, 1, 72, 1, 78, 10, 77]]))


@pytest.mark.parametrize("every", [1, 2])
def test_batches_come_in_the_order_of_mlx_lm_between_validations(every, train, home, tmp_path):
    flags = ["--batches", "mlx_lm", "--learning-rate", 0, "--iters", 6, "--val-batches", 1]
    flags += ["--steps-per-eval", every, "--steps-per-report", 1]
    expected = theirs(*flags_for(home), *flags[2:], "--adapter-path", tmp_path / "theirs")
    losses = [
        [record["train_loss"] for record in records if "train_loss" in record]
        for records in (log_of(train("run", *flags)), expected)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_a_short_update_is_scheduled_and_the_run_can_be_extended(train):
    flags = ["--grad-accumulation-steps", 4, "--batches", "mlx_lm", "--val-batches", 1]
    flags += ["--steps-per-report", 1, "--lr-scheduler-type", "constant"]
    short = train("run", *flags, "--iters", 3)
    exact = train("exact", *flags, "--iters", 3, "--grad-accumulation-steps", 3)
    assert_close(adapters_of(short), adapters_of(exact), atol=1e-5)
    longer = train("run", *flags, "--iters", 6, "--resume")
    assert_same_run(longer, train("whole", *flags, "--iters", 6))
    falling = train("falling", *flags, "--iters", 5, "--lr-scheduler-type", "linear")
    assert log_of(falling)[-1]["learning_rate"] == pytest.approx(1e-2 / 2)


@pytest.mark.parametrize("flags", [[], ["--train-embeddings"]])
def test_mlx_lm_opens_the_best_of_a_diverged_run(flags, train, home, monkeypatch, capsys):
    losses, flags = iter([3.0, 1.0, 9.0, 3.0, 1.0]), [*flags, "--steps-per-eval", 1]
    monkeypatch.setattr("mlx_optim.cli.lora.training.mean_loss", lambda *_: next(losses))
    folder = train("run", *flags, "--iters", 2, status=1)
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert last_line.startswith(
        f"The best weights are in {folder / 'best'}: those after iteration 1,"
    )
    good = train("good", *flags, "--iters", 1) / ("merged" if "--train-embeddings" in flags else "")
    assert_close(*(logits(home / "model", adapter_path=x) for x in (folder / "best", good)))


def test_a_test_of_other_weights_than_the_best_says_so(train, monkeypatch, capsys):
    losses = iter([3.0, 1.0, 1.1, 3.0, 1.0])
    monkeypatch.setattr("mlx_optim.cli.lora.training.mean_loss", lambda *_: next(losses))
    flags = ["--steps-per-eval", 1, "--test", "--test-batches", 1]
    folder = train("run", *flags, "--iters", 2)
    notice = capsys.readouterr().out.splitlines()[-2]
    assert notice.startswith("Testing the last weights.") and str(folder / "best") in notice
    train("good", *flags, "--iters", 1)
    assert "last weights" not in (said := capsys.readouterr().out)
    train("run/best", "--no-train", *flags[2:])
    assert capsys.readouterr().out.splitlines()[-1] == said.splitlines()[-1]


@pytest.mark.parametrize("part", ["", "best"])
def test_a_test_alone_reads_the_rows_as_its_run_did(part, train, tmp_path, capsys):
    def last_line(*words):
        assert ours("--test", "--adapter-path", folder / part, *words) == 0
        return capsys.readouterr().out.splitlines()[-1]

    (data := tmp_path / "data").mkdir()
    for split in ("train", "valid", "test"):
        (data / f"{split}.jsonl").write_text('{"q": "a table", "a": "for two"}')
    flags = ["--prompt-feature", "q", "--completion-feature", "a", "--mask-prompt"]
    folder = train("run", "--data", data, *flags, "--iters", 1, "--test")
    in_the_run = capsys.readouterr().out.splitlines()[-1]
    assert last_line() == in_the_run != last_line("--no-mask-prompt")
    config = folder / "adapter_config.json"
    config.write_text(config.read_text().replace('"mask_prompt": true', '"mask_prompt": "ture"'))
    assert ours("--test", "--adapter-path", folder / part) == 2
    assert "mask_prompt must be true or false" in capsys.readouterr().err


def test_a_file_or_a_flag_of_a_similar_name_is_named(train, tmp_path, capsys):
    (tmp_path / "train.csv").touch()
    train("run", "--data", tmp_path, status=2)
    assert "(train.csv is not read)" in capsys.readouterr().err
    train("run", "--lr", 0.1, status=2)
    assert "Did you mean '--learning-rate'?" in capsys.readouterr().err


def test_the_printed_fuse_command_keeps_the_tuning_of_qlora(train, tmp_path, monkeypatch, capsys):
    model = write_model(tmp_path / "4 bits", bits=4)
    folder = train("a run", *SHORT, "--model", model, "--learning-rate", 1e-4)
    words = shlex.split(capsys.readouterr().out.splitlines()[-1])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", words)
    fuse.main()
    tuned = logits(model, adapter_path=folder)
    assert words[0] == "mlx_lm.fuse" and mx.abs(tuned - logits(model)).max() > 0.01
    assert_close(logits(tmp_path / "fused_model"), tuned, atol=1e-4)


def test_a_cut_checkpoint_gets_a_command_that_goes_on(train, capsys):
    folder = train("a run", *SHORT, "--save-every", 1, "--keep-checkpoints", 2)
    whole = (folder / "adapters.safetensors").read_bytes()
    os.truncate(folder / "checkpoint.safetensors", 1000)
    assert ours("--resume", "--adapter-path", folder) == 2
    words = shlex.split(capsys.readouterr().err.splitlines()[-1])
    assert words[-2:] == ["--resume-from", "1"] and ours(*words[2:]) == 0
    assert (folder / "adapters.safetensors").read_bytes() == whole
    assert ours("--resume", "--overwrite", "--adapter-path", folder) == 2
    assert "either --resume or --overwrite" in capsys.readouterr().err


def test_the_config_of_a_changed_run_says_that_it_is_no_repeat(train, tmp_path, capsys):
    train("run", *SHORT, "--iters", 1, "--lr-scheduler-type", "linear")
    folder = train("run", *SHORT, "--resume", "--learning-rate", 1e-3)
    config = shutil.copy(folder / "adapter_config.json", tmp_path)
    assert ours("-c", config, "--adapter-path", tmp_path / "again", "--iters", 1) == 0
    said = capsys.readouterr().out
    assert re.search(r"not repeat .* learning_rate from 0.01 to 0.001 after iteration 1\.", said)
    assert "changed iters from 1 to 2 after iteration 1." in said  # which stretched the schedule


def test_overwriting_spares_the_starting_weights_under_another_name(train, interrupt, tmp_path):
    """A hard link is a second name of one file, as another letter case is on a Mac."""
    file = train("run", *SHORT) / "adapters.safetensors"
    os.link(file, start := tmp_path / "ADAPTERS.safetensors")
    interrupt(1, 2, 2)
    train("run", *SHORT, "--overwrite", "--resume-adapter-file", start, status=130)
    assert file.read_bytes() == start.read_bytes()


def test_overwriting_from_the_best_keeps_no_earlier_best(train):
    flags = ["--iters", 2, "--val-batches", 1, "--steps-per-eval", 1, "--save-every", 1]
    folder = train("run", *flags, "--learning-rate", 1e-3, "--keep-checkpoints", 2)
    assert (folder / "0000001_best.safetensors").exists()
    start = folder / "best/adapters.safetensors"
    mx.eval(weights := adapters_of(start.parent))
    train("run", *flags, "--iters", 0, "--overwrite", "--resume-adapter-file", start)
    assert_close(adapters_of(start.parent), weights)
    assert not (folder / "0000001_best.safetensors").exists()


@pytest.mark.parametrize(
    "layout, flags, expected",
    [
        (1, ["--iters", 6, "--steps-per-eval", 3], [0, 2, 6]),
        (2, ["--iters", 5, "--steps-per-eval", 4], [0, 1, 2, 4, 5]),
        (2, [], [0, 1, 2, 3]),
    ],
)
def test_an_earlier_layout_gets_each_validation_once(
    layout, flags, expected, tmp_path, monkeypatch
):
    """These runs ended at iteration 3, and validated before its update."""
    monkeypatch.chdir(runs := shutil.copytree(ROOT / "tests/data/fine_tunes", tmp_path / "runs"))
    monkeypatch.setattr("mlx_optim.run.report.find_spec", lambda name: None)
    for _ in range(2):
        assert ours("--resume", "--adapter-path", folder := runs / f"layout{layout}", *flags) == 0
        assert [iteration for iteration, _ in validations(log_of(folder))] == expected
