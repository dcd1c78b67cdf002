"""One of two ranks that train on rows of mixed length. At the end the second dies."""

import contextlib
import os
import signal
import sys
from pathlib import Path
from unittest import mock

from mlx_optim.cli.lora.tally import Tally
from tiny_lm import flags_for, ours

BY_LENGTH = ["--batches", "by_length", "--assistant-only", "--optimizer", "sgd"]


def after_third_iteration(action):
    def add_and_act(tally, *figures, add=Tally.add):
        add(tally, *figures)
        if os.environ["MLX_RANK"] == "1" and tally.iteration == 3:
            action()

    return mock.patch.object(Tally, "add", add_and_act)


def main(home, scratch):
    os.chdir(scratch)
    common = [*flags_for(home), "--data", "data", "--val-batches", -1]
    flags = [*common, *BY_LENGTH, "--grad-accumulation-steps", 2, "--iters", 8, "--adapter-path"]
    assert ours(*flags, "whole") == 0
    with after_third_iteration(lambda: signal.raise_signal(signal.SIGINT)):
        assert ours(*flags, "broken") == 130
    assert ours("--resume", "--adapter-path", "broken") == 0
    masked = ["--mask-prompt", "--max-seq-length", 32, "--iters", 3, "--optimizer", "sgd"]
    assert ours(*common, *masked, "--data", "long", "--adapter-path", "masked") == 0

    with (
        after_third_iteration(lambda: os._exit(0)),
        open(f"errors{os.environ['MLX_RANK']}", "w") as errors,
        contextlib.redirect_stderr(errors),
    ):
        assert ours(*flags, "lost") == 1


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
