"""One rank of `test_lora_sharded.py`: it runs each of some commands, in a folder of its own."""

import json
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import mlx.core as mx

from mlx_optim.run import report
from mlx_optim.run.tally import Tally
from tiny_lm import ours


def main(scratch, commands):
    rank, sent = int(os.environ["MLX_RANK"]), []
    (own := scratch / f"rank{rank}").mkdir(exist_ok=True)
    os.chdir(own)
    report.find_spec = lambda name: None  # no plot
    for name in ("all_sum", "all_gather"):

        def counted(array, *, real=getattr(mx.distributed, name), **options):  # noqa: B008
            sent.append(array.size * (array.dtype == mx.float32))
            return real(array, **options)

        setattr(mx.distributed, name, counted)

    for words, killed_at in json.loads(commands):

        def add_and_die(tally, *figures, add=Tally.add, killed_at=killed_at):
            add(tally, *figures)
            if rank == 1 and tally.iteration == killed_at:
                signal.raise_signal(signal.SIGKILL)

        with mock.patch.object(Tally, "add", add_and_die):
            if status := ours(*words):
                sys.exit(status)
        with open("sent.txt", "a") as file:
            print(sum(sent), file=file)
        sent.clear()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
