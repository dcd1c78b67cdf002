"""What each of the two ranks of `test_lora_ranks.py` runs, in a folder of its own."""

import contextlib
import io
import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

from mlx_optim.run import report
from mlx_optim.run.tally import Tally
from tiny_lm import flags_for, ours, sums, theirs, write_data, write_model

SPLIT = ("--fine-tune-type", "full", "--batch-size", 4, "--micro-batch-size", 1, "--iters", 1)


def run(name, *flags, status=0):
    """Returns what it printed."""
    with contextlib.redirect_stdout(said := io.StringIO()), contextlib.redirect_stderr(said):
        found = ours(*flags_for(HOME), "--adapter-path", name, *flags)
    assert found == status, said.getvalue()
    return said.getvalue()


def after_iteration(number, action):
    def add_and_act(tally, *figures, add=Tally.add):
        add(tally, *figures)
        if RANK == 1 and tally.iteration == number:
            action()

    return mock.patch.object(Tally, "add", add_and_act)


def whole_and_broken(name, *flags, interrupted_at):
    run(name, *flags)
    with after_iteration(interrupted_at, lambda: signal.raise_signal(signal.SIGINT)):
        run(f"broken {name}", *flags, status=130)
    assert ours("--resume", "--adapter-path", f"broken {name}") == 0


def as_mlx_lm():
    flags = ["--learning-rate", 1e-3, "--grad-accumulation-steps", 3]
    records = theirs(*flags_for(HOME), *flags, "--adapter-path", "theirs")
    if RANK == 0:
        Path("theirs.json").write_text(json.dumps(records))
    whole_and_broken("ours", *flags, "--batches", "mlx_lm", interrupted_at=4)
    assert "already holds a run" in run("ours", status=2)
    assert "cannot share evenly" in run("uneven", "--batch-size", 3, status=2)


def short_of_memory():
    device = {"max_recommended_working_set_size": 1000 if RANK else 10**9, "memory_size": 10**9}
    with (
        mock.patch("mlx.core.device_info", return_value=device),
        mock.patch("mlx.core.set_wired_limit"),
    ):
        run("tight", "--num-layers", 2, "--iters", 2)


def with_idle_rows():
    flags = ["--val-batches", -1, "--optimizer", "sgd"]
    answers = ["--assistant-only", "--grad-accumulation-steps", 2, "--iters", 8]
    whole_and_broken("mixed", *flags, *answers, "--data", "../mixed", interrupted_at=3)
    masked = ["--mask-prompt", "--max-seq-length", 32, "--iters", 3, "--batches", "mlx_lm"]
    run("masked", *flags, *masked, "--data", "../long")
    # In a batch of three rows, only the first rank has two micro-batches.
    run("split", *flags, *SPLIT, "--model", "../half")


def going_back():
    flags = ["--iters", 4, "--save-every", 1, "--steps-per-report", 1, "--steps-per-eval", 2]
    schedule = "{name: piecewise, values: [0.01, 1e30], boundaries: [2]}"
    said = run("rescued", *flags, "--lr-schedule", schedule, "--learning-rate", 1e30, status=1)
    assert RANK or re.search(r"Iteration 4: skipped the update on examples \d, \d of", said)
    assert RANK or "--resume-from 2 " in said
    lower = ["--learning-rate", 1e-3, "--batch-size", 4]
    assert ours("--resume-from", 2, *lower, "--adapter-path", "rescued") == 0


def with_stale_copies():
    def refused(message, *flags, common=()):
        said = run("refused", *common, *(flags if RANK else ()), status=2)
        assert re.search(message, said), said
        assert not Path("refused").exists()

    def edited(name, file, old, new):
        folder = shutil.copytree(HOME / "model", copies / name)
        (folder / file).write_text((folder / file).read_text().replace(old, new))
        return folder

    (copies := Path(f"../copies{RANK}")).mkdir()
    refused("learning_rate: 0.01 on rank 0; 0.02 on rank 1", "--learning-rate", 0.02)
    refused("Rank 1 has failed: There is no flag '--itres'", "--itres", 3)
    refused("Rank 1 has failed: Cannot load the model", "--model", copies)
    stale = write_data(copies / "stale", train=sums(range(1, 10)))
    refused(r"the train set: 9 rows .* on rank 0; 9 rows .* on rank 1", "--data", stale)
    ((lacking := write_data(copies / "lacking")) / "valid.jsonl").unlink()
    refused(r"the valid set: 6 rows .* on rank 0; none on rank 1", "--data", lacking)
    template = edited("template", "tokenizer_config.json", "}};", "}}!")
    refused("the train set's tokens", "--model", template)
    config = edited("config", "config.json", "1e-05", "0.001")
    refused("the model's rms_norm_eps: 1e-05 on rank 0; 0.001", "--model", config)
    other, quantized = write_model(copies / "other", seed=1), write_model(copies / "4 bits", bits=4)
    for common in (["--shard-weights"], ["--no-train", "--test", "--adapter-path", ""]):
        refused("the checksum of .*embed_tokens.weight", "--model", other, common=common)
    refused("the shape of .*embed_tokens.weight", "--model", quantized, common=["--shard-weights"])

    own = ["--model", write_model(copies / "model"), "--data", write_data(copies / "data")]
    run("moved", *own, "--iters", 1)


def losing_a_rank():
    with after_iteration(3, lambda: os._exit(0)):
        assert run("lost", status=1).endswith("on all ranks with --resume.\n")


if __name__ == "__main__":
    RANK, HOME = int(os.environ["MLX_RANK"]), Path(sys.argv[1])
    (own := Path(sys.argv[2], f"rank{RANK}")).mkdir()
    os.chdir(own)
    report.find_spec = lambda name: None  # no plot
    with_stale_copies()
    as_mlx_lm()
    short_of_memory()
    with_idle_rows()
    going_back()
    losing_a_rank()
