"""What each rank runs for `test_muon_with_adamw.py`: a new run, and one from the released file."""

import pickle
import sys
from pathlib import Path

import mlx.core as mx

import mlx_optim as optim
from support import as_numpy
from tools.record_routing import FILE, advance, new_run


def final_weights(wrap):
    mx.random.seed(0)
    fresh, released = (
        run | {"optimizer": wrap(run["optimizer"])} for run in (new_run(), new_run())
    )
    optim.checkpoint.load(FILE, **released)
    for run in (fresh, released):
        advance(**run)
    return as_numpy([run["model"].parameters() for run in (fresh, released)])


if __name__ == "__main__":
    mx.disable_compile()
    group = mx.distributed.init(strict=True, backend="ring")
    weights = final_weights(lambda optimizer: optim.distributed.Sharded(optimizer, group))
    Path(sys.argv[1], f"rank{group.rank()}").write_bytes(pickle.dumps(weights))
