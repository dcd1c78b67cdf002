"""Real processes on loopback against one process that is given the mean gradients."""

import json
import os
import pickle
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

import mlx_optim as optim
from mlx_optim.distributed import Sharded
from ranks import CLIPPED, SHAPES, gradients, scenarios
from support import assert_close, assert_identical, build, gradient_stream, tensors, train

ROOT = Path(__file__).parents[2]


def launch(ranks, folder, *arguments):
    """Runs the ranks. As soon as one fails, or time is up, the others are killed."""
    with ExitStack() as stack:
        listeners = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(ranks)
        ]
        hosts = [[f"127.0.0.1:{listener.getsockname()[1]}"] for listener in listeners]
    (folder / "hosts.json").write_text(json.dumps(hosts))
    imports = os.pathsep.join(map(str, (ROOT, ROOT / "tests")))
    environment = os.environ | {"MLX_HOSTFILE": str(folder / "hosts.json"), "PYTHONPATH": imports}
    command = [sys.executable, *map(str, arguments)]
    processes = [
        subprocess.Popen(command, env=environment | {"MLX_RANK": str(r)}) for r in range(ranks)
    ]
    deadline = time.monotonic() + 180
    try:
        while (codes := [process.poll() for process in processes]) != [0] * ranks:
            if any(codes) or time.monotonic() > deadline:
                raise RuntimeError(f"The ranks' exit codes are {codes}.")
            time.sleep(0.05)
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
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
