"""One rank of the test of `mlx_optim lora` on two. Each works in a folder of its own."""

import json
import os
import signal
import sys
from pathlib import Path
from unittest import mock

from mlx_optim.cli.lora.tally import Tally
from tiny_lm import flags_for, ours, theirs


def main(home, scratch):
    rank = int(os.environ["MLX_RANK"])
    (own := scratch / f"rank{rank}").mkdir()
    os.chdir(own)
    flags = [
        *flags_for(home),
        "--learning-rate",
        1e-3,
        "--grad-accumulation-steps",
        2,
        "--adapter-path",
    ]
    records = theirs(*flags, "theirs")
    if rank == 0:
        Path("theirs.json").write_text(json.dumps(records))
    assert ours(*flags, "whole") == 0
    assert ours(*flags, "whole") == 2
    assert ours(*flags, "uneven", "--batch-size", 3) == 2

    def add_and_interrupt(tally, *figures, add=Tally.add):
        add(tally, *figures)
        if rank == 1 and tally.iteration == 4:
            signal.raise_signal(signal.SIGINT)

    with mock.patch.object(Tally, "add", add_and_interrupt):
        assert ours(*flags, "broken") == 130
    assert ours("--resume", "--adapter-path", "broken") == 0

    device = {"max_recommended_working_set_size": 1000 if rank else 10**9, "memory_size": 10**9}
    with (
        mock.patch("mlx.core.device_info", return_value=device),
        mock.patch("mlx.core.set_wired_limit"),
    ):
        assert ours(*flags, "tight", "--num-layers", 2, "--iters", 2) == 0


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
