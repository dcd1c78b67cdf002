"""The demo and the benchmarks in their shortest forms. Nothing here judges a time."""

import json
from pathlib import Path

import pytest

from benchmarks import (
    choosing,
    fit,
    language,
    memory,
    metal,
    peaks,
    precision,
    sizes,
    soak,
    speed,
    workloads,
)
from benchmarks.entrants import Entrant


def test_the_demo_learns(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "examples")
    import digits

    assert digits.main(tmp_path, iters=110) > 0.9


@pytest.fixture
def results(tmp_path, monkeypatch):
    monkeypatch.setenv("MLX_DISABLE_COMPILE", "1")  # for the contenders' own processes
    monkeypatch.setitem(workloads.SHAPES, "lora", [(4, 2)] * 3)
    monkeypatch.setattr(language, "BATCH", 2)
    text, held_out = language.corpus.__wrapped__()
    monkeypatch.setattr(language, "corpus", lambda: (text, held_out[:2]))

    def run(module, *arguments):
        module.main([*arguments, "--out", str(tmp_path)])
        (file,) = tmp_path.glob("*.json")
        return json.loads(file.read_text())["results"]

    return run


@pytest.mark.slow
def test_speed_reports_every_contender(results, tmp_path, uncompiled):
    (case,) = results(speed, "--only", "Adafactor, lora", "--rounds", "1").values()
    assert len([name for name in case if "mlx" in name]) == 5
    assert case["mlx.optimizers"]["launches per tensor"] > 30
    assert (tmp_path / "speed.png").exists()


def test_precision_reports_each_setups_state(results):
    rows = results(precision, "--steps", "2", "--seeds", "1")
    assert [row["state bytes"] for row in rows] == pytest.approx(
        [8, 10, 4, 2.13, 1.14, 4], abs=0.01
    )


@pytest.mark.slow
def test_memory_reports_every_path(results, monkeypatch, uncompiled):
    monkeypatch.setattr(memory, "PRECISIONS", ["int4"])
    monkeypatch.setattr(memory, "TOKENS", 1)
    rows = results(memory, "--layers", "1")
    assert [row["path"] for row in rows] == [None, "kernels", "no reuse", "fallback"]
    assert all(row["at rest"] < row["peak"] for row in rows)


@pytest.mark.slow
def test_fit_reports_both_commands_and_both_losses(results, monkeypatch, uncompiled):
    monkeypatch.setitem(fit.KEPT, "num_hidden_layers", 1)
    names = ("Full, defaults", "Full, with embeddings")
    tables = results(fit, "--scale", "32", "--updates", "1", "--rounds", "1", "--only", *names)
    (peaks,), (times,) = tables["peaks"], tables["times"]
    weights = 2 * fit.DIVIDED["hidden_size"] * fit.DIVIDED["vocab_size"] / 1e9
    assert peaks[fit.OURS] > weights and peaks[fit.THEIRS] > weights
    assert list(times) == ["Seconds", "mlx-lm's loss", "in chunks", "ratio"]


@pytest.mark.slow
def test_sizes_plans_each_setting_for_metal(results, monkeypatch, compiled):
    monkeypatch.setitem(sizes.MODELS, "3B", ((256, 16, 1024, 2, 2), 64, True))
    monkeypatch.setattr(sizes, "TOKENS", 32)
    names = ["Full, float32", "Full, int4, per tensor", "QLoRA"]
    monkeypatch.setattr(sizes, "RUNS", {name: sizes.RUNS[name] for name in names})
    full, quantized, adapters = results(sizes, "--models", "3B")["3B"].values()
    parameters = 16 * (4 * 256**2 + 3 * 256 * 1024) / 1e9
    assert full > 14 * parameters > quantized > 3 * parameters > adapters > parameters / 2


def test_choosing_trains_each_run_once(results, tmp_path, monkeypatch):
    monkeypatch.setattr(choosing, "BASELINES", {"AdamW": choosing.BASELINES["AdamW"]})
    monkeypatch.setattr(choosing, "_TIMED_STEPS", 2)
    arguments = ("--steps", "3", "--seeds", "1", "--rounds", "1", "--only", "Lion")
    first = results(choosing, *arguments)
    runs = (tmp_path / "choosing-runs.jsonl").read_text()
    assert first["AdamW"]["steps"] == 3
    assert results(choosing, *arguments)["Lion"]["sweep"] == first["Lion"]["sweep"]
    assert (tmp_path / "choosing-runs.jsonl").read_text() == runs


def test_a_sweep_grows_until_its_best_rate_is_inside():
    losses = choosing.sweep(Entrant("Sgd", 1.0), lambda rate: abs(rate - 8))
    assert list(losses) == [0.5, 1, 2, 4, 8, 16]


@pytest.mark.parametrize(
    ("needed", "claimed"), [(1, 30), (51, 55), (100, 100), (101, 110), (126, 150), (151, None)]
)
@pytest.mark.parametrize("start", [60, 100])
def test_the_steps_claimed_are_those_of_a_run_that_reached_the_target(needed, claimed, start):
    assert choosing.steps_to_reach(1.0, 100, start, lambda steps: needed / steps) == claimed


@pytest.mark.slow
def test_soak_sees_no_growth(results):
    assert all(row["array bytes gained"] < 4096 for row in results(soak, "--steps", "100"))


@pytest.mark.slow
def test_metal_reports_peaks_launches_and_operations(results, monkeypatch, compiled):
    monkeypatch.setitem(metal.MODELS, "1.1B", ((128, 1, 128, 2), 64, False))
    memory, launches, operations = results(metal, "--models", "1.1B")
    assert len(memory) == len(metal.OPTIMIZERS) and len(operations) == 4
    assert all(row["launches"] > 0 for row in launches)


def test_peaks_reports_the_drop_in_beside_mlx(results, monkeypatch, uncompiled):
    monkeypatch.setitem(metal.MODELS, "1.1B", ((128, 1, 128, 2), 64, False))
    monkeypatch.setattr(memory, "TOKENS", 1)
    monkeypatch.setattr(peaks, "DROP_INS", {"Lion": peaks.DROP_INS["Lion"]})
    monkeypatch.setattr(peaks, "REDUCING", ["Novograd"])
    monkeypatch.setattr(peaks, "SHAPES", {"dense": [(64, 64)], "lora": [(8, 8)] * 3})
    (step,), (update,) = results(peaks, "--layers", "1")
    assert all(float(x) > 4 for x in step["CPU"].split(", "))  # the weights and one slot
    assert update["launches on Metal for lora, predicted"] > 0
