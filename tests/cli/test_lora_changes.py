"""A resumed run takes new settings, says so, and keeps its state."""

import math
import shutil

import mlx.core as mx
import pytest

from mlx_optim.cli.lora import old_runs
from mlx_optim.cli.lora.batches import Batches
from mlx_optim.cli.lora.optimizers import build
from mlx_optim.cli.lora.rules import complete
from mlx_optim.errors import BuildError
from mlx_optim.storage import files
from support import assert_close
from tiny_lm import ROOT, adapters_of, assert_same_run, log_of, ours

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("planned_once")]

SHORT = ["--iters", 4, "--val-batches", 0, "--steps-per-report", 1]


def from_update_3(before, after):
    return f"{{name: piecewise, values: [{before}, {after}], boundaries: [2]}}"


def column(folder, key):
    return [record[key] for record in log_of(folder) if key in record]


@pytest.mark.parametrize(
    "flags, change, scheduled",
    [
        ([], ["--learning-rate", 1e-3], ["--lr-schedule", from_update_3(1e-2, 1e-3)]),
        (
            ["--optimizer", "muon_with_adamw", "--fine-tune-type", "full", "--ema-decay", 0.3],
            ["--lr-schedule", "{name: constant, value: 1e-3}"],
            ["--lr-schedule", from_update_3(1e-2, 1e-3)],
        ),
        (
            ["--optimizer", "lion", "--optimizer-config", "{weight_decay: 0.1}"],
            ["--optimizer-config", "{weight_decay: 5}"],
            ["--optimizer-config", f"{{weight_decay: {from_update_3(0.1, 5)}}}"],
        ),
    ],
)
def test_a_change_equals_a_schedule_that_makes_it(flags, change, scheduled, train):
    train("run", *SHORT, *flags, "--iters", 2)
    folder = train("run", *SHORT, *flags, *change, "--resume")
    assert_close(adapters_of(folder), adapters_of(train("whole", *SHORT, *flags, *scheduled)))


def test_a_change_is_logged_once_and_outlasts_a_kill(train, interrupt, capsys):
    for name in ("whole", "killed"):
        schedule = ["--lr-schedule", "{name: constant, value: 0.01}", "--learning-rate", 0.01]
        train(name, *SHORT, "--iters", 2, *schedule)
    new = ["--learning-rate", 1e-3, "--max-grad-norm", 0.5]
    whole = train("whole", *SHORT, *new, "--resume")
    assert "Changed learning_rate from 0.01 to 0.001." in capsys.readouterr().out
    interrupt(1, 2, 2)
    killed = train("killed", *SHORT, *new, "--resume", status=130)
    assert ours("--resume", "--adapter-path", killed) == 0
    assert_same_run(killed, whole)
    assert column(killed, "changed") == [
        {
            "learning_rate": {"from": 0.01, "to": 0.001},
            "lr_schedule": {"from": {"name": "constant", "value": 0.01}, "to": None},
            "max_grad_norm": {"from": 0, "to": 0.5},
        }
    ]
    assert column(killed, "learning_rate") == pytest.approx([1e-2, 1e-2, 1e-3, 1e-3])


def test_new_clipping_bounds_the_next_step(train):
    before = adapters_of(train("run", *SHORT, "--optimizer", "sgd", "--iters", 1))
    mx.eval(before)
    flags = ["--optimizer", "sgd", "--iters", 2, "--max-grad-norm", 0.1, "--resume"]
    after = adapters_of(train("run", *SHORT, *flags))
    step = math.hypot(*(float(mx.linalg.norm(after[name] - x)) for name, x in before.items()))
    assert step == pytest.approx(0.1 * 1e-2, rel=1e-3)


def test_a_new_precision_or_flag_converts_the_state(train):
    def slots(folder):
        saved = files.load_run(folder / "checkpoint.safetensors", model=False, optimizer=True)
        return saved.optimizer.slots

    flags = [*SHORT, "--learning-rate", 0, "--lora-parameters", "{rank: 128}"]
    exact = slots(train("whole", *flags))
    train("run", *flags, "--iters", 3)
    new = ["--precision", "bfloat16", "--optimizer-config", "{bias_correction: true}"]
    for path, rounded in slots(train("run", *flags, *new, "--resume")).items():
        assert rounded["m"].dtype == mx.bfloat16
        # Two stochastic roundings, each by less than one part in 128 of the largest value.
        assert abs(rounded["m"] - exact[path]["m"]).max() <= abs(exact[path]["m"]).max() / 64


def test_a_state_that_cannot_be_converted_changes_nothing(train, capsys):
    flags = [*SHORT, "--optimizer", "lbfgs", "--optimizer-config", "{history_size: 2, max_iter: 2}"]
    folder = train("run", *flags, "--iters", 1)
    before = {file: file.read_bytes() for file in folder.iterdir()}
    train("run", *flags, "--resume", "--optimizer-config", "{history_size: 3}", status=2)
    assert "cannot take the changed settings" in capsys.readouterr().err
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


@pytest.mark.parametrize("steps", [1, 2])
def test_micro_batches_that_wait_make_one_update(steps, train, interrupt):
    flags = [*SHORT, "--optimizer", "sgd", "--batches", "mlx_lm", "--grad-accumulation-steps"]
    interrupt(1)
    train("run", *flags, 3, status=130)
    folder = train("run", *flags, steps, "--resume")
    train("whole", *flags, 2, "--iters", 2)
    assert_close(adapters_of(folder), adapters_of(train("whole", *flags, steps, "--resume")))


def test_a_schedule_still_ends_with_the_run(train, interrupt):
    flags = [*SHORT, "--iters", 10, "--lr-scheduler-type", "linear"]
    interrupt(3)
    train("run", *flags, status=130)
    interrupt(2)
    folder = train("run", *flags, "--grad-accumulation-steps", 2, "--resume", status=130)
    assert ours("--resume", "--adapter-path", folder) == 0
    # Four updates were made, and six iterations make three more.
    expected = [1e-2 * (1 - update / 7) for update in (4, 5, 6)]
    assert column(folder, "learning_rate")[5::2] == pytest.approx(expected)


def test_a_run_of_layout_1_takes_changes(tmp_path, monkeypatch, interrupt):
    monkeypatch.chdir(runs := shutil.copytree(ROOT / "tests/data/fine_tunes", tmp_path / "runs"))
    monkeypatch.setattr("mlx_optim.run.report.find_spec", lambda name: None)
    load, states = Batches.load_state_dict, []
    monkeypatch.setattr(
        Batches,
        "load_state_dict",
        lambda self, state: (load(self, state), states.append(self.state_dict())),
    )
    words = ["--resume", "--adapter-path", folder := runs / "layout1", "--iters", 6]
    interrupt(1, 2, 2)
    assert ours(*words, "--learning-rate", 1e-5, "--batch-size", 1) == 130
    assert ours(*words) == 0
    assert [state["earlier"] for state in states] == [[({"batch_size": 2}, 3)]] * 2
    assert [list(each) for each in column(folder, "changed")] == [["batch_size", "learning_rate"]]
    assert column(folder, "learning_rate")[-1] == pytest.approx(1e-5)


def test_the_default_learning_rate_replaces_a_schedule_when_it_is_given():
    earlier = vars(complete({"train": True, "lr_schedule": {"name": "constant", "value": 0.1}}))
    assert complete({"resume": True, "learning_rate": 1e-5}, earlier).lr_schedule is None
    with pytest.raises(BuildError, match="give --learning-rate too"):
        complete({"resume": True, "lr_scheduler_type": "constant"}, earlier)


def test_no_warmup_steps_end_a_warmup_ratio():
    earlier = vars(complete({"train": True, "warmup_ratio": 0.5}))
    assert complete({"resume": True, "warmup_steps": 0}, earlier).warmup_ratio is None


def test_a_config_does_not_undo_a_change(train, tmp_path, capsys):
    (config := tmp_path / "run.yaml").write_text("learning_rate: 0.01")
    folder = train("run", *SHORT, "--iters", 1)
    train("run", *SHORT, "--resume", "--iters", 2, "--learning-rate", 1e-4, "--batch-size", 1)
    assert "with the old batch size, use --iters 3." in capsys.readouterr().out
    assert ours("-c", config, "--adapter-path", folder, "--resume", "--iters", 3) == 0
    assert "To change it back, use --learning-rate" in capsys.readouterr().out
    assert column(folder, "learning_rate") == pytest.approx([1e-2, 1e-4, 1e-4])


def test_adafactor_steps_by_the_learning_rate(train, capsys):
    flags = [*SHORT, "--optimizer", "adafactor", "--iters", 1]
    moved = [x for name, x in adapters_of(train("run", *flags)).items() if "lora_b" in name]
    # B starts at zero, and the first update is clipped to a root mean square of at most 1.
    assert max(float(x.square().mean().sqrt()) for x in moved) == pytest.approx(1e-2, rel=1e-3)
    train("relative", *flags, "--optimizer-config", "{relative_step: true}", status=2)
    assert "Leave out learning_rate" in capsys.readouterr().err


def test_a_run_that_saved_no_switches_of_adafactor_keeps_those_of_mlx():
    given = {"train": True, "optimizer": "adafactor", "learning_rate": 1e-3}
    earlier = old_runs.settings_in(vars(complete(given)) | {"optimizer_config": {}})
    optimizer = build(complete(given | {"resume": True}, earlier), {})
    assert optimizer.relative_step and optimizer.scale_parameter
