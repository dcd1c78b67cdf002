"""A run that goes wrong says where, and can be taken back."""

import math
import os
import re
import resource
import shlex
import shutil

import mlx.core as mx
import mlx.nn as nn
import pytest

from mlx_optim.cli.lora import optimizers, rescue, training
from mlx_optim.cli.lora.learning_rates import learning_rate
from mlx_optim.cli.lora.parsing import given_by
from mlx_optim.cli.lora.rules import complete
from mlx_optim.run import log
from mlx_optim.run.folder import Folder
from mlx_optim.run.health import Health, largest_ratios, sample
from support import assert_identical
from tiny_lm import adapters_of, assert_same_run, log_of, ours

pytestmark = pytest.mark.usefixtures("planned_once")

QUICK = ["--val-batches", 0, "--save-every", 2, "--steps-per-report", 1]


def kept(folder):
    return [int(file.name[:7]) for file in sorted(folder.glob("*_checkpoint.safetensors"))]


def contents(folder):
    files = [file for file in folder.iterdir() if file.is_file() and file.name[0] != "."]
    return {file.name: file.read_bytes() for file in files}


def printed_command(capsys, says):
    errors = capsys.readouterr().err
    assert says in errors
    (command,) = re.findall(r"^  mlx_optim lora (.*)", errors, re.M)
    return shlex.split(command)


def test_going_back_repeats_the_run_and_deletes_nothing(train):
    flags = ["--lora-parameters", "{dropout: 0.2}", "--save-every", 2, "--keep-checkpoints", 4]
    folder = train("run", *flags)
    assert kept(folder) == [4, 6, 8]
    before = contents(folder)
    train("run", *flags, "--resume-from", 4, "--iters", 5)
    assert kept(folder) == [4] and not (folder / "0000006_adapters.safetensors").exists()
    early = ("0000002_adapters", "0000004_adapters", "0000004_checkpoint")
    later = {name: data for name, data in before.items() if not name.startswith(early)}
    assert contents(folder / "abandoned_1") == later

    train("run", *flags, "--resume-from", 4)
    for name in ("0000006_adapters.safetensors", "adapters.safetensors"):
        assert (folder / name).read_bytes() == before[name]
    untimed = [
        [{k: x for k, x in r.items() if k == "iteration" or "loss" in k or "/" in k} for r in each]
        for each in (log_of(folder), log_of(folder / "abandoned_1"))
    ]
    assert untimed[0] == untimed[1]
    assert ours("--resume", "--adapter-path", folder / "abandoned_2") == 0


@pytest.mark.parametrize("iteration", [0, 2])
@pytest.mark.once
def test_a_kill_at_any_moment_of_going_back_leaves_a_run(iteration, train, tmp_path, monkeypatch):
    flags = [*QUICK, "--iters", 4, "--keep-checkpoints", 2]
    folder, moments = train("run", *flags), {}
    before = contents(folder)

    def watched(change):
        def copy_and_change(*args, **kwargs):
            if (state := frozenset(contents(folder).items())) not in moments:
                moments[state] = shutil.copytree(folder, tmp_path / f"killed{len(moments)}")
            return change(*args, **kwargs)

        return copy_and_change

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink"):
            patch.setattr(os, name, watched(getattr(os, name)))
        train("run", *flags, "--resume-from", iteration, "--iters", iteration + 1)
    assert len(moments) > 4
    for killed in moments.values():
        held = contents(killed).items() | (
            contents(killed / "abandoned_1").items() if (killed / "abandoned_1").exists() else set()
        )
        assert before.items() - held <= {(n, x) for n, x in before.items() if "0000002" in n}
        assert ours("--resume", "--adapter-path", killed, "--iters", 4) == 0
        assert contents(killed)["adapters.safetensors"] == before["adapters.safetensors"]
        assert [record["iteration"] for record in log_of(killed)] == [1, 2, 3, 4]


def test_an_earlier_checkpoint_stands_in_for_a_lost_one(train, monkeypatch, capsys):
    def refuse(*_):
        raise PermissionError("This file system has no links")

    monkeypatch.setattr(os, "link", refuse)
    flags = [*QUICK, "--iters", 4, "--keep-checkpoints", 2]
    (train("run", *flags) / "checkpoint.safetensors").unlink()
    train("run", *flags, "--resume", status=2)
    assert "is gone. --resume-from can go back to 0 or 2." in capsys.readouterr().err
    assert_same_run(train("run", *flags, "--resume-from", 2), train("whole", *flags))


def test_weights_that_blow_up_get_a_command_that_works(train, capsys):
    folder = train("a run", "--learning-rate", 1e6, status=1)
    assert ours(*printed_command(capsys, "The weights have blown up")) == 0
    assert not capsys.readouterr().err
    assert_identical(adapters_of(folder), adapters_of(train("sane", "--learning-rate", 1e-4)))


def test_the_last_good_checkpoint_is_kept_unasked(train, capsys):
    schedule = "{name: piecewise, values: [0.01, 1000], boundaries: [5]}"
    folder = train("run", *QUICK, "--lr-schedule", schedule, status=1)
    assert kept(folder) == [4]
    words = printed_command(capsys, "Warning: The weights have blown up")
    assert words[words.index("--resume-from") + 1] == "4"
    assert ours(*words) == 0
    assert kept(folder) == [] and kept(folder / "abandoned_1") == []
    assert log_of(folder)[-1]["learning_rate"] == pytest.approx(1e-4)


def test_the_command_does_not_go_above_a_rate_that_worked(train, capsys):
    train("run", *QUICK, "--iters", 2, "--learning-rate", 1e-5)
    train("run", *QUICK, "--iters", 4, "--learning-rate", 1e6, "--resume", status=1)
    assert printed_command(capsys, "blown up")[-4:] == [
        "--resume-from",
        "2",
        "--learning-rate",
        "1e-05",
    ]


def test_a_run_that_replaces_its_starting_file_can_go_back(train, capsys):
    start = train("run", *QUICK, "--iters", 2) / "adapters.safetensors"
    flags = [*QUICK, "--iters", 2, "--resume-adapter-file", start]
    sane = train("sane", *flags, "--learning-rate", 1e-4)
    folder = train("run", *flags, "--overwrite", "--learning-rate", 1e6, status=1)
    assert ours(*printed_command(capsys, "blown up")) == 0
    assert_identical(adapters_of(folder), adapters_of(sane))
    assert ours("--adapter-path", folder, "--resume-from", 0) == 2


def test_a_loss_that_ends_above_its_best_is_told(train, monkeypatch, capsys):
    losses = iter([3.0, 1.0, 1.1, 2.0])  # at iterations 0, 3, 6 and 9
    monkeypatch.setattr(training, "mean_loss", lambda *_: next(losses))
    train("run", "--keep-checkpoints", 3, status=1)
    words = printed_command(capsys, "The validation loss is 2.000, well above its best of 1.000.")
    assert " ".join(words).endswith("--resume-from 4 --learning-rate 0.0001")


@pytest.mark.parametrize(
    "losses, is_bad, good",
    [
        ([3, 2, 1] + [0.2, 1.6] * 20, False, None),
        ([1] * 20 + [9] * 5 + [1] * 20, False, None),
        ([1] * 20 + [math.nan] + [1] * 3, False, None),
        ([1] * 20 + [5] * 5, True, 19),
        ([1] * 20 + [math.nan] * 10, True, 19),
        ([3, 12, 11], True, 0),
        ([0.2] + [9, 0.2] * 20, False, None),
    ],
)
def test_the_training_loss_is_judged_past_its_noise(losses, is_bad, good):
    health = Health()
    for iteration, loss in enumerate(losses, start=1):
        health.add_loss(iteration, loss)
    assert (health.trouble(len(losses)) is not None) == is_bad
    assert not is_bad or health.last_good_iteration() == good


@pytest.mark.parametrize(
    "flags",
    [
        "--lr-scheduler-type polynomial --lr-scheduler-kwargs '{lr_end: 5e-6}'",
        "--lr-schedule '{name: cosine_decay, arguments: [1e-3, 9, 1e-4], warmup: 2}'",
        "--lr-schedule '{name: with_warmup, warmup_steps: 2,"
        " schedule: {name: constant, value: 1e-3}}'",
        "--optimizer muon_with_adamw --learning-rate 0.02 --optimizer-config '{adamw_lr: 1e-3}'",
    ],
)
def test_the_command_lowers_the_whole_schedule(flags):
    before = complete(given_by(shlex.split(f"--train --iters 9 {flags}")))
    words = shlex.split(rescue.command_for(before, 0))[2:]
    after = complete(given_by(words) | {"resume": True}, vars(before))
    for update in map(mx.array, range(9)):
        old, new = (x(update) if callable(x) else x for x in map(learning_rate, (before, after)))
        assert float(new) == pytest.approx(float(old) / 10)
    assert after.optimizer_config in ({}, {"adamw_lr": 1e-4})
    optimizers.build(after, {})


@pytest.fixture
def poison(monkeypatch):
    """`poison(n)` makes one gradient NaN in a batch with the sum n+n, and with None in all."""
    checked_loss_for = training.checked_loss_for

    def arrange(token):
        def poisoned_loss_for(*arguments):
            loss, notice = checked_loss_for(*arguments)

            def poisoned(model, tokens, *rest):
                mean, count = loss(model, tokens, *rest)
                is_clean = ~mx.any(tokens[:, 2] == token) if token is not None else False
                zero = 0 * model.layers[-1].mlp.up_proj.lora_a.sum()
                return mean + 0 * mx.sqrt(zero + is_clean), count  # finite, unlike its gradient

            return poisoned, notice

        monkeypatch.setattr(training, "checked_loss_for", poisoned_loss_for)

    return arrange


CULPRIT = "The gradient was not finite for model.layers.1.mlp.up_proj.lora_a."


@pytest.mark.parametrize(
    "flags, notice",
    [
        ([], "the update on examples 5, 6"),
        (["--grad-accumulation-steps", 4], "the update on examples 5, 6"),
        (["--per-tensor"], "1 tensor on examples 5, 6"),
    ],
)
def test_a_skip_names_its_examples_and_tensors(flags, notice, train, poison, capsys):
    poison(5)  # the sixth example is 5+5
    train("run", *QUICK, "--iters", 4, "--batches", "mlx_lm", *flags)
    skips = [line for line in capsys.readouterr().out.splitlines() if ": skipped" in line]
    assert [line.partition(": ")[2] for line in skips] == [
        f"skipped {notice} of the train set. {CULPRIT}"
    ]


def test_finding_the_cause_changes_no_number(train, poison, monkeypatch):
    poison(5)
    flags = [*QUICK, "--iters", 6, "--lora-parameters", "{dropout: 0.2}"]
    told = train("told", *flags)
    monkeypatch.setattr("mlx_optim.run.step.Stepper._cause_of_skipped_update", lambda *_: "unknown")
    assert_same_run(told, train("silent", *flags))


def test_a_tensor_that_is_always_skipped_stops_the_run(train, poison, interrupt, capsys):
    poison(None)
    flags = [*QUICK, "--per-tensor", "--max-skipped-steps", 3]
    interrupt(1)
    train("run", *flags, status=130)
    folder = train("run", *flags, "--resume", status=1)
    printed_command(
        capsys,
        "Stopped at iteration 3, after 3 updates in a row with NaN or infinite gradients for "
        "model.layers.1.mlp.up_proj.lora_a. Only the other tensors were updated",
    )
    start = adapters_of(train("start", "--iters", 0))
    same = [name for name, x in adapters_of(folder).items() if mx.array_equal(x, start[name])]
    assert same == ["model.layers.1.mlp.up_proj.lora_a"]


@pytest.mark.parametrize("steps", [1, 2])
def test_a_validation_logs_the_largest_ratios_of_the_last_update(steps, train):
    flags = ["--save-every", 1, "--iters", 6, "--grad-accumulation-steps", steps]
    folder, last = train("run", *flags), 6
    old, new = (mx.load(str(folder / f"{n:07d}_adapters.safetensors")) for n in (last - 1, last))
    exact = {
        f"update_ratio/{name}": float(mx.linalg.norm(new[name] - x) / mx.linalg.norm(x))
        for name, x in old.items()
    }
    record = next(r for r in log_of(folder) if "val_loss" in r and r["iteration"] == 6)
    logged = {key: x for key, x in record.items() if key in exact}
    assert list(logged) == sorted(exact, key=exact.get, reverse=True)[:3]
    assert logged == pytest.approx({key: exact[key] for key in logged}, rel=1e-5)


def test_a_large_tensor_is_sampled_without_a_copy():
    layer = nn.Linear(1024, 512, bias=False)
    layer.weight = layer.weight.T
    mx.eval(layer.weight)
    mx.synchronize()
    mx.reset_peak_memory()
    at_rest, before = mx.get_active_memory(), sample(layer)
    assert mx.get_peak_memory() - at_rest < layer.weight.nbytes / 20
    layer.weight += 0.01 * mx.sqrt(mx.mean(layer.weight**2)) * mx.random.normal((1024, 512))
    (ratio,) = largest_ratios(before, sample(layer)).values()
    assert ratio == pytest.approx(0.01, rel=0.1)


def test_a_short_write_to_the_log_is_an_error(tmp_path):
    folder, limits = Folder(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    log.append(folder.log, {"iteration": 1})
    resource.setrlimit(resource.RLIMIT_FSIZE, (folder.log.stat().st_size + 5, limits[1]))
    try:
        with pytest.raises(OSError, match=r"too large.*log\.jsonl"):
            log.append(folder.log, {"iteration": 2})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert log.read(folder.log) == [{"iteration": 1}]


def test_weights_that_are_not_finite_fail_the_run(train, poison, capsys):
    poison(None)
    train("run", *QUICK, "--iters", 1, "--no-skip-nonfinite", status=1)
    printed_command(capsys, "to nan.")


@pytest.mark.parametrize("steps", [1, 2])
def test_a_run_of_skipped_updates_stops_with_a_command(steps, train, poison, capsys):
    poison(None)
    flags = [*QUICK, "--grad-accumulation-steps", steps]
    folder = train("run", *flags, "--max-skipped-steps", 2, status=1)
    printed_command(capsys, f"Stopped at iteration {2 * steps}, after 2 updates")
    assert_identical(adapters_of(folder), adapters_of(train("start", *flags, "--iters", 0)))
