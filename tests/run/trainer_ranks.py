"""What each of the two ranks of `test_ranks.py` runs. It ends with the second one's death."""

import os
import signal
import sys
import time
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import pytest

import mlx_optim as optim
from mlx_optim.distributed import shard_weights
from mlx_optim.run import RunConfig, Trainer, links, report
from mlx_optim.training import Accumulate

RANK = int(os.environ.get("MLX_RANK", 0))


def network(stale=None):
    """On rank 1, the last value of the weight in layer `stale` is another."""
    mx.random.seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model.layers[0].freeze()
    if stale is not None and RANK == 1:
        model.layers[stale].weight[-1, -1] += 1
    return model


def loss_fn(model, x):
    return model(x).square().mean()


def train(name, model=None, lr=0.1, batches=None, validation=None, **config):
    """Each rank has batches of its own, and not as many."""
    batches = batches or [(mx.full((2, 4), RANK + 1.0),)] * (RANK + 1)
    config = RunConfig(folder=FOLDER / f"rank{RANK}" / name, **{"iters": 2} | config)
    Trainer(model or network(), optim.Sgd(lr), loss_fn, batches, config, validation).train()


def refused(message, **arguments):
    with pytest.raises(optim.BuildError, match=message):
        train("refused", **arguments)
    assert not (FOLDER / "rank0/refused").exists()


def differences():
    for layer in (0, 1):
        message = rf"seed.\n  the checksum of layers.{layer}.weight: \w+ on rank 0; \w+ on rank 1$"
        refused(message, model=network(layer))
        refused(message, model=shard_weights(network(layer)))
    refused("Sgd.lr: 0.1 on rank 0; 0.2 on rank 1", lr=0.1 * (RANK + 1))
    refused("iters: 2 on rank 0; 3 on rank 1", iters=RANK + 2)
    refused("iters: 0 on rank 0; 1 on rank 1", iters=RANK)
    refused("validation: none on rank 0", validation=(lambda _: 1.0) if RANK else None)
    refused(r"layers.0.bias: frozen .* trainable", model=network().unfreeze() if RANK else None)
    uneven = [(mx.ones((2, 4)),)] * (RANK + 1)
    refused("validation: 1 .* on rank 0; 2 ", model=shard_weights(network()), validation=uneven)

    # What counts is the weights that training starts from.
    train("resumed", shard_weights(network()))
    train("resumed", shard_weights(network(1)), resume=True, iters=3)


def failures_of_one_rank():
    refused("^Rank 1 has failed: validation must be", validation=[] if RANK else None)
    refused(r"^Rank 0 has failed: ValueError\(", batches=None if RANK else [(mx.ones((2, 3)),)])


def own_places():
    """The ranks' lists differ in length, so each must resume at its own place."""
    batches = [(mx.full((2, 4), x),) for x in (1.0, 2.0, 3.0)[: RANK + 2]]
    train("whole", whole := network(), batches=batches, iters=5)
    train("broken", batches=batches, iters=3)
    train("broken", resumed := network(), batches=batches, iters=5, resume=True)
    assert resumed.layers[1].weight.tolist() == whole.layers[1].weight.tolist()


def slow_rank():
    def validation(_):
        time.sleep(RANK * 10 * (links._GRACE_SECONDS + links._POLL_SECONDS))
        return 1.0

    train("slow", validation=validation, iters=0)


def train_share(folder):
    """Each run ends with a short update."""
    group, x = mx.distributed.init(), mx.random.normal((3, 4, 4), key=mx.random.key(0))
    own = [(batch[group.rank() :: group.size()],) for batch in x]
    for name, model in {"whole": network(), "sharded": shard_weights(network())}.items():
        config = RunConfig(folder=folder / name, iters=5)
        Trainer(model, Accumulate(optim.Sgd(0.1), 3), loss_fn, own, config, own).train()


def death_inside_eval():
    def validation(_):
        if RANK == 1:
            if os.fork() == 0:  # a loader's worker, which outlives its rank
                sys.stdin.read()
                os._exit(0)
            signal.raise_signal(signal.SIGKILL)
        x = mx.ones(4)
        for _ in range(20):
            x = mx.distributed.all_sum(x)
        return x.sum().item()

    train("killed", validation=validation)


if __name__ == "__main__":
    FOLDER = Path(sys.argv[1])
    mx.disable_compile()
    mx.distributed.init(strict=True)
    report.find_spec = lambda name: None  # no plot
    links._GRACE_SECONDS = links._POLL_SECONDS = 0.01
    differences()
    failures_of_one_rank()
    own_places()
    slow_rank()
    train_share(FOLDER / "two")
    death_inside_eval()
