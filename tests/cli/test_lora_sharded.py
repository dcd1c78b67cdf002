"""`mlx_optim lora` on several real processes, against one."""

import json
import re
import shutil

import mlx.core as mx
import pytest

from benchmarks.ranks import launch
from mlx_optim.memory.queues import MetalQueue
from support import assert_close
from tiny_lm import ROOT, adapters_of, assert_same_run, figures, flags_for, log_of, write_model

BY_TOKENS = ["--batches", "by_length", "--batch-size", 4, "--iters", 6, "--save-every", 3]
SGD = [*BY_TOKENS, "--optimizer", "sgd", "--learning-rate", 0.1, "--max-grad-norm", 0.1]
FULL = [*SGD, "--fine-tune-type", "full"]


@pytest.fixture
def on_ranks(home, tmp_path, monkeypatch):
    """`on_ranks(n, {name: flags})` runs them in turn, and returns the first rank's folder."""
    monkeypatch.setenv("MLX_DISABLE_COMPILE", "1")

    def run(ranks, runs, killed_at=None):
        commands = [
            (
                [*map(str, [*flags_for(home), *flags]), "--adapter-path", name],
                killed_at.get(name) if killed_at else None,
            )
            for name, flags in runs.items()
        ]
        launch(ranks, tmp_path, ROOT / "tests/cli/sharded_ranks.py", tmp_path, json.dumps(commands))
        return tmp_path / "rank0"

    return run


def assert_alike(folder, expected):
    assert figures(log_of(folder)) == pytest.approx(figures(log_of(expected)), rel=1e-4)
    assert_close(adapters_of(folder), adapters_of(expected), 1e-3, 1e-5)


@pytest.mark.slow
def test_sharded_runs_match_one_process_and_survive_a_kill(on_ranks, train, tmp_path):
    quantized = ["--model", write_model(tmp_path / "4 bits", bits=4), *SGD, "--test"]
    int8 = [*BY_TOKENS, "--fine-tune-type", "full", "--precision", "int8", "--shard-weights"]
    int8 += ["--model", write_model(tmp_path / "wide", mx.bfloat16, hidden_size=64)]
    kinds = {
        "qlora": [*quantized, "--grad-accumulation-steps", 2],
        "muon": [*FULL, "--optimizer", "muon", "--learning-rate", 0.01],
    }
    runs = {name: [*flags, "--shard-weights"] for name, flags in kinds.items()}
    with pytest.raises(RuntimeError, match="-9"):
        on_ranks(2, runs | {"whole": int8, "killed": int8}, {"killed": 5})
    first = tmp_path / "rank0"
    for name, flags in kinds.items():
        assert_alike(first / name, train(name, *flags))
    assert [file.name for file in (tmp_path / "rank1").iterdir()] == ["sent.txt"]

    shutil.copytree(first / "killed", first / "on four")
    summed = [*FULL, "--iters", 8, "--grad-accumulation-steps", 4]
    runs = {"saved within": summed, "summed": [*summed, "--save-every", 8]}
    on_ranks(2, {"killed": [*int8, "--resume"]} | runs)
    assert_same_run(first / "killed", first / "whole")

    # Accumulated gradients are exchanged once for each update.
    values = sum(x.size for x in adapters_of(first / "summed").values())
    assert int((first / "sent.txt").read_text().split()[-1]) / values == pytest.approx(2, rel=0.05)
    assert_alike(first / "summed", alone := train("alone", *summed))
    assert_alike(first / "saved within", alone)

    full = [*FULL, "--train-embeddings", "--per-tensor"]
    on_ranks(4, {"on four": [*int8, "--resume"], "four": [*full, "--shard-weights"]})
    losses = (figures(log_of(first / x), ["train_loss"]) for x in ("on four", "whole"))
    assert next(losses) == pytest.approx(next(losses), rel=0.02)  # bfloat16 sums in another order
    assert_alike(first / "four", train("full", *full))


@pytest.mark.parametrize("device", ["this one", "Metal"])
def test_one_process_plans_for_more_and_cannot_train(device, train, capsys, monkeypatch):
    if device == "Metal":
        monkeypatch.setattr("mlx_optim.memory.plan.queue_of_device", lambda _: MetalQueue(40, 40))
    flags = ["--fine-tune-type", "full", "--num-layers", -1, "--shard-weights", "--batch-size", 1]
    train("plan", *flags, "--plan")
    found = re.findall(r"On (\d) ranks, each would peak at ([\d.]+) (.)B", capsys.readouterr().out)
    assert [ranks for ranks, _, _ in found] == ["2", "4", "8"]
    two, four, eight = (float(size) * {"k": 1e3, "M": 1e6}[unit] for _, size, unit in found)
    assert two > four > eight
    train("alone", *flags, status=2)
    assert "needs several processes" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--optimizer", "soap"], "SOAP needs whole"), (["--train-embeddings"], "needs --fine-tune")],
)
def test_what_cannot_be_sharded_is_refused_at_once(flags, message, train, capsys):
    assert not train("run", "--shard-weights", *flags, status=2).exists()
    assert message in capsys.readouterr().err


def test_checkpointing_keeps_the_numbers_of_a_run_with_dropout(train, monkeypatch):
    from mlx_lm.models import llama

    monkeypatch.setattr(llama.TransformerBlock, "__call__", llama.TransformerBlock.__call__)
    flags = ["--lora-parameters", "{dropout: 0.5}", "--iters", 3, *SGD]
    plain = train("plain", *flags)
    assert_alike(train("checkpointed", *flags, "--grad-checkpoint"), plain)
