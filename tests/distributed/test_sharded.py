"""Real processes on loopback against one process that is given the mean gradients."""

import pickle
import shutil
from pathlib import Path

import pytest

import mlx_optim as optim
from benchmarks.ranks import launch, on_ranks
from mlx_optim.distributed import Sharded
from ranks import CLIPPED, SHAPES, gradients, scenarios
from support import assert_close, assert_identical, build, gradient_stream, tensors, train

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_match_one_process(ranks, tmp_path):
    alone, model, optimizer = tmp_path / "alone", tensors(0, SHAPES), build("AdamW", **CLIPPED)
    train(optimizer, model, [gradients(step, SHAPES, ranks, None) for step in range(3)])
    optim.checkpoint.save(tmp_path / "start", model, optimizer)
    alone.mkdir()
    shutil.copy(tmp_path / "start", alone)

    launch(ranks, tmp_path, ROOT / "tests/distributed/ranks.py", tmp_path)
    reports = [pickle.loads((tmp_path / f"rank{rank}").read_bytes()) for rank in range(ranks)]
    expected = scenarios(lambda optimizer: optimizer, ranks, None, alone)
    assert expected["results"]["AdamW.1.skipped_steps"] == 1
    assert_close(reports[0]["results"], expected["results"])
    for report in reports:
        assert_identical(report["results"], reports[0]["results"])
        assert report["held"] == report["planned"] <= 1.15 / ranks * expected["held"]

    gathered, whole = build("AdamW", **CLIPPED), build("AdamW", **CLIPPED)
    gathered.load(tmp_path / "end")
    whole.load(alone / "end")
    assert_close(gathered.state, whole.state, atol=1e-8)


@pytest.mark.once
def test_a_rank_that_dies_fails_the_run(tmp_path):
    with pytest.raises(RuntimeError, match=r"exit codes are \[.*, 3\]"):
        launch(2, tmp_path, ROOT / "tests/distributed/ranks.py", tmp_path, "die")


@pytest.mark.slow
def test_the_example_runs_on_two_ranks(tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("MLX_DISABLE_COMPILE", "1")
    launch(2, tmp_path, ROOT / "examples/sharded.py", "--steps", 40)
    assert float(capfd.readouterr().out.split("accuracy: ")[1].split("%")[0]) > 80


def test_one_process_is_the_plain_optimizer():
    sharded, plain, steps = Sharded(build("AdamW")), build("AdamW"), gradient_stream(3)
    assert_identical(train(sharded, tensors(0), steps), train(plain, tensors(0), steps))
    assert_identical(sharded.clone().state, plain.state)


@pytest.mark.parametrize(
    "optimizer", [optim.training.Ema(optim.Sgd(0.1)), optim.LBFGS()], ids=["Ema", "LBFGS"]
)
def test_what_cannot_be_sharded_says_so(optimizer):
    with pytest.raises(optim.BuildError, match="cannot be sharded"):
        Sharded(optimizer)


def test_sharded_goes_around_a_multi_optimizer():
    with pytest.raises(optim.BuildError, match="not around its parts"):
        optim.MultiOptimizer([Sharded(optim.Sgd(0.1)), optim.Sgd(0.1)], ["a"])


@pytest.mark.slow
def test_the_peaks_on_two_ranks():
    """Data parallelism holds 4.06 bytes for each parameter even at rest."""
    cases = [("Sharded, lazy", "int8", False), ("shard_weights", "int8", True)]
    (lazy, sent), (divided, more_sent) = on_ranks(2, cases, layers=24)
    assert 3.03 < lazy < 4.06 and 2.03 < divided <= 2.9
    assert (sent, more_sent) == pytest.approx((2, 3), rel=0.03)
