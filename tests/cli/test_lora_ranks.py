"""`mlx_optim lora` on two real processes. One launch serves all, since its imports are slow."""

import json

import mlx.core as mx
import pytest
from lora_ranks import SPLIT
from test_lora_data import LONG_PROMPT, chat

from benchmarks.ranks import launch
from support import assert_close
from tiny_lm import (
    ROOT,
    adapters_of,
    assert_same_run,
    log_of,
    shared_figures,
    sums,
    write_data,
    write_model,
)


@pytest.mark.slow
def test_two_ranks_are_one_run_without_a_shared_folder(train, home, tmp_path, monkeypatch):
    monkeypatch.setenv("MLX_DISABLE_COMPILE", "1")
    rows = [chat("u:q", f"a:{'A' * (n * n)}", "u:more", f"a:{n}") for n in range(9)]
    mixed = write_data(tmp_path / "mixed", train=rows, valid=rows[:3])
    pair = [LONG_PROMPT, *sums([1])]
    long = write_data(tmp_path / "long", train=pair, valid=pair)
    half = write_model(tmp_path / "half", mx.bfloat16)
    launch(2, tmp_path, ROOT / "tests/cli/lora_ranks.py", home, tmp_path)
    first = tmp_path / "rank0"
    assert [folder.name for folder in (tmp_path / "rank1").iterdir()] == ["theirs"]

    theirs = shared_figures(json.loads((first / "theirs.json").read_text()))
    assert shared_figures(log_of(first / "ours")) == pytest.approx(theirs, rel=1e-4)
    assert_close(adapters_of(first / "ours"), adapters_of(first / "theirs"))
    for name in ("ours", "mixed"):
        assert_same_run(first / f"broken {name}", first / name)

    flags = ("--optimizer", "sgd", "--val-batches", -1)
    sizes = ("--batch-size", 4, "--iters", 4)
    masked = ("--mask-prompt", "--max-seq-length", 32, "--iters", 3, "--batches", "mlx_lm")
    alone = {
        "mixed": train("large", *flags, "--data", mixed, "--assistant-only", *sizes),
        "masked": train("one", *flags, "--data", long, *masked),
    }
    for name, expected in alone.items():
        assert_close(adapters_of(first / name), adapters_of(expected))
        loss = log_of(first / name)[0]["val_loss"]
        assert loss == pytest.approx(log_of(expected)[0]["val_loss"], rel=1e-5)

    split = log_of(first / "split"), log_of(train("split", *flags, *SPLIT, "--model", half))
    norms = [record["grad_norm"] for log in split for record in log if "grad_norm" in record]
    assert norms[0] == pytest.approx(norms[1], rel=0.01)

    # Only the second rank was short of memory.
    assert json.loads((first / "tight/adapter_config.json").read_text())["grad_checkpoint"]
    last = log_of(first / "rescued")[-1]
    assert (last["iteration"], last["skipped_steps"]) == (4, 0)
