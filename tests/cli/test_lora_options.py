"""What the command adds to mlx-lm's, and what it shows."""

import io
import math
import re
import shlex
import string
import subprocess
import sys

import mlx.core as mx
import pytest
from mlx_lm.tuner.trainer import default_loss

from mlx_optim import cli
from mlx_optim.cli import lora
from mlx_optim.cli.lora import training
from mlx_optim.storage import files
from support import NAMES, assert_close, assert_identical
from tiny_lm import ROOT, adapters_of, flags_for, log_of, ours, sums, write_data

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("planned_once")]

ONE_STEP = ["--optimizer", "sgd", "--iters", 1, "--val-batches", 0]


def column(folder, key):
    return [record[key] for record in log_of(folder) if key in record]


def saved_optimizer(folder):
    return files.load_run(folder / "checkpoint.safetensors", model=False, optimizer=True).optimizer


@pytest.mark.filterwarnings("ignore:.*relative_step")
@pytest.mark.parametrize(
    "name", [*NAMES, "muon_with_adamw", "paged_lion_8bit", "torch.optim.AdamW"]
)
def test_every_optimizer_trains(name, train):
    narrow = ["--lora-parameters", "{keys: [mlp.up_proj]}", "--val-batches", 0, "--iters", 2]
    brief = ["--optimizer-config", "{max_iter: 2}"] * (name == "LBFGS")
    blows_up = name == "PSGLD"  # its noise is large where the gradients are still zero
    folder = train("run", "--optimizer", name, *narrow, *brief, status=int(blows_up))
    (trained,) = (x for key, x in adapters_of(folder).items() if key.endswith("lora_b"))
    assert 0 < mx.abs(trained).max() < math.inf
    special = {"muon_with_adamw": "MultiOptimizer", "paged_lion_8bit": "Lion"}
    assert saved_optimizer(folder).kind == special.get(name, name.rpartition(".")[2])


def test_options_reach_the_optimizer_and_its_wrappers(train):
    flags = "--optimizer AdamW --precision int4 --ema-decay 0.1 --grad-accumulation-steps 2"
    config = (
        "{cautious: true, weight_decay: 1e-1, transforms: [{name: clip_by_value, max_value: 1}]}"
    )
    folder = train("run", *flags.split(), "--optimizer-config", config, "--fine-tune-type", "full")
    accumulate, ema, adamw = saved_optimizer(folder).walk()
    assert (accumulate.options, ema.options) == ({"steps": 2}, {"decay": 0.1})
    assert (adamw.options["cautious"], adamw.options["weight_decay"]) == (True, 0.1)
    assert "clip_by_value" in str(adamw.options["transforms"])
    for part in (accumulate, ema, adamw):
        assert any(key.endswith(":nibbles") for stored in part.slots.values() for key in stored)


def test_prodigy_s_learning_rate_is_one_unless_it_is_given(home, tmp_path):
    words = [word for word in flags_for(home) if word not in ("--learning-rate", "1e-2")]
    assert ours(*words, "--optimizer", "prodigy", "--iters", 1, "--adapter-path", tmp_path) == 0
    assert saved_optimizer(tmp_path).options["lr"] == 1.0


def test_adamw_follows_the_schedule_of_muon(train):
    flags = "--optimizer muon_with_adamw --fine-tune-type full --warmup-steps 4 --iters 3"
    with pytest.warns(UserWarning, match="takes 4 updates, but the run has only 3"):
        parts = saved_optimizer(train("run", *flags.split())).parts
    learning_rates = [part.scalars["learning_rate"].item() for part in parts]
    assert learning_rates == pytest.approx([0.01 * 2 / 4, 0.015 * 0.01 * 2 / 4])


def test_clipping_bounds_the_step(train):
    # A first step moves only the B matrices, which start at zero.
    folder = train("run", *ONE_STEP, "--max-grad-norm", 0.25)
    moved = [x for key, x in adapters_of(folder).items() if key.endswith("lora_b")]
    assert column(folder, "grad_norm")[0] > 1
    assert math.sqrt(sum(x.square().sum() for x in moved)) == pytest.approx(0.01 * 0.25, rel=1e-4)


def test_lora_plus_speeds_up_only_the_b_matrices(train):
    decaying = [*ONE_STEP, "--optimizer-config", "{weight_decay: 1}"]  # so that A moves too
    plain = adapters_of(train("plain", *decaying))
    expected = {key: x * (16 if key.endswith("lora_b") else 1) for key, x in plain.items()}
    assert_close(
        adapters_of(train("plus", *decaying, "--lora-plus-ratio", 16)), expected, atol=1e-9
    )


LEARNING_RATES = {
    "--lr-schedule '{name: piecewise, values: [3e-3, 1e-3], boundaries: [1]}'": [3, 1, 1, 1],
    "--lr-schedule '{name: linear, peak: 3e-3, warmup_steps: 1, total_steps: 4}'": [0, 3, 2, 1],
    "--lr-schedule '{name: polynomial, arguments: [4e-3, 0, 2, 2]}'": [4, 1, 0, 0],
    "--lr-scheduler-type linear": [10, 7.5, 5, 2.5],
    "--lr-scheduler-type Cosine --warmup-ratio 0.3": [0, 5, 10, 5],
    "--lr-scheduler-type cosine --lr-scheduler-kwargs '{num_cycles: 1}'": [10, 5, 0, 5],
    "--warmup-steps 2": [0, 5, 10, 10],
    "--lr-scheduler-type linear --grad-accumulation-steps 2": [10, 10, 10, 5],
}


@pytest.mark.parametrize("words, learning_rates", LEARNING_RATES.items(), ids=list(LEARNING_RATES))
def test_schedules(words, learning_rates, train):
    flags = shlex.split(words)
    folder = train("run", "--iters", 4, "--steps-per-report", 1, "--val-batches", 0, *flags)
    assert column(folder, "learning_rate") == pytest.approx(
        [1e-3 * r for r in learning_rates], abs=1e-8
    )


def test_the_adapters_hold_the_average_and_the_checkpoint_both(train, tmp_path):
    start, plain = train("start", "--iters", 0), train("plain", "--iters", 3, "--save-every", 1)
    expected = adapters_of(start)
    for file in sorted(plain.glob("0*")):
        expected = {key: 0.4 * expected[key] + 0.6 * x for key, x in mx.load(str(file)).items()}
    expected = {k: (x - 0.4**3 * adapters_of(start)[k]) / (1 - 0.4**3) for k, x in expected.items()}
    folder = train("ema", "--iters", 3, "--ema-decay", 0.4)
    assert_close(adapters_of(folder), expected)
    assert column(folder, "val_loss")[-1] != column(plain, "val_loss")[-1]
    for name, flags, like in (("raw", ["--no-averaged"], plain), ("mean", [], folder)):
        out = str(tmp_path / f"{name}.safetensors")
        assert cli.main(["export", str(folder / "checkpoint.safetensors"), out, *flags]) == 0
        assert_identical(mx.load(out), adapters_of(like))


@pytest.fixture
def poisoned(tmp_path, monkeypatch):
    """Flags for data in which so many examples have a loss of NaN."""

    def loss(model, batch, spans):
        mean, count = default_loss(model, batch, spans)
        return mean * mx.where(mx.any(batch == string.printable.index("x")), math.nan, 1), count

    def flags(bad):
        rows = sums(range(4 - bad)) + [{"prompt": "x", "completion": "y"}] * bad
        return ["--data", write_data(tmp_path / "bad", train=rows, valid=[]), "--batch-size", 1]

    monkeypatch.setattr(training, "checked_loss_for", lambda *_: (loss, None))
    return flags


def test_the_guard_leaves_out_bad_batches(train, poisoned):
    flags = [*poisoned(1), "--iters", 12, "--steps-per-report", 1, "--max-skipped-steps", 3]
    folder = train("guarded", *flags)
    assert column(folder, "skipped_steps")[-1] == column(folder, "train_loss").count(None) == 3
    assert all(mx.isfinite(x).all() for x in adapters_of(folder).values())
    spoilt = train("unguarded", *flags, "--no-skip-nonfinite", status=1)
    assert any(mx.isnan(x).any() for x in adapters_of(spoilt).values())


def test_the_guard_stops_a_run_of_bad_losses(train, poisoned, capsys):
    flags = [*poisoned(4), "--grad-accumulation-steps", 2, "--max-skipped-steps", 3]
    folder = train("run", *flags, "--iters", 100, status=1)
    assert "Stopped at iteration 6, after 3 updates" in capsys.readouterr().err
    assert not any(x.any() for name, x in adapters_of(folder).items() if "lora_b" in name)


def test_a_terminal_gets_a_bar_and_the_folder_a_plot(home, tmp_path, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr(sys, "stdout", sys.stderr)
    assert ours(*flags_for(home), "--adapter-path", tmp_path) == 0
    bar = r"4/9 [^\r]*loss \d\.\d+, lr 1.00e-02, norm [\d.]+, skipped 0, peak [\d.]+ GB"
    assert re.search(bar, sys.stderr.getvalue())
    assert (tmp_path / "losses.png").read_bytes().startswith(b"\x89PNG")


def test_without_the_extra_it_says_how_to_get_it(monkeypatch, capsys):
    monkeypatch.setattr(lora, "find_spec", lambda name: None)
    assert ours("--train") == 2
    assert 'pip install ".[lm]"' in capsys.readouterr().err


def test_the_other_commands_import_no_extra():
    code = "import sys, mlx_optim.cli; print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    loaded = set(result.stdout.split())
    assert "mlx_optim.cli.lora" in loaded
    assert not loaded & {"matplotlib", "mlx_lm", "numpy", "tqdm", "yaml"}
