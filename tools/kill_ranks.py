"""Kills one rank of `mlx_optim lora` at a random moment, and checks that no other is left waiting.

    python -m tools.kill_ranks --trials 20

The ranks are forked after the imports, which take longer than a trial. That needs Linux.
"""

import argparse
import fcntl
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import mlx.core as mx
import transformers

import mlx_optim.cli.lora.command  # noqa: F401
from benchmarks.ranks import write_hostfile
from tests.cli.tiny_lm import flags_for, ours, write_data, write_model


def forked(action, *arguments):
    if pid := os.fork():
        return pid
    sys.exit(action(*arguments))  # not os._exit, since a process may hang while it exits


def write_inputs(home):
    write_model(home / "model")
    write_data(home / "data")


def run_rank(rank, folder, words):
    os.environ.update(MLX_HOSTFILE=str(folder / "hosts.json"), MLX_RANK=str(rank))
    output = os.open(folder / f"output{rank}", os.O_WRONLY | os.O_CREAT)
    os.dup2(output, 1)
    os.dup2(output, 2)
    mx.disable_compile()
    sys.modules["matplotlib"] = None  # no plot
    return ours(*words, "--adapter-path", folder / "run")


def start(ranks, folder, words):
    folder.mkdir()
    write_hostfile(ranks, folder)
    pids = []
    for rank in range(ranks):
        pids.append(forked(run_rank, rank, folder, words))
        time.sleep(0.1)  # MLX sleeps for a second if the next rank is not listening yet
    return pids


def status_of(pid, deadline):
    """The exit status, or "waiting" for a process that had to be killed."""
    while time.monotonic() < deadline:
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)
        time.sleep(0.02)
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    return "waiting"


def is_locked(folder):
    if not folder.exists():
        return False
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False


def trial(options, folder, words, latest):
    """Return whether every other rank exited with 1 and a message."""
    victim, moment = random.randrange(options.ranks), random.uniform(0, latest)
    pids = start(options.ranks, folder, [*words, "--iters", 1_000_000])
    time.sleep(moment)
    os.kill(pids[victim], signal.SIGKILL)
    killed = time.monotonic()
    statuses = [status_of(pid, killed + options.seconds) for pid in pids]
    others = [rank for rank in range(options.ranks) if rank != victim]
    is_good = not is_locked(folder / "run") and all(
        statuses[rank] == 1 and "\nmlx_optim: " in (folder / f"output{rank}").read_text()
        for rank in others
    )
    log = folder / "run/log.jsonl"
    lines = log.read_text().split("\n")[:-1] if log.exists() else []
    when = f"after iteration {json.loads(lines[-1])['iteration']}" if lines else "before training"
    print(
        f"{folder.name}: killed rank {victim} {when}; the statuses were {statuses} within "
        f"{time.monotonic() - killed:.1f} s{'' if is_good else ', FAILED'}",
        flush=True,
    )
    return is_good


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--trials", type=int, default=20, help="with --shard-weights, and without")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=150, help="how long a rank may wait")
    options = parser.parse_args()
    transformers.AutoTokenizer, transformers.PreTrainedTokenizerFast  # noqa: B018, imported lazily
    home, failures = Path(tempfile.mkdtemp()), 0
    os.waitpid(forked(write_inputs, home), 0)  # MLX's threads would not survive a fork
    common = [*flags_for(home), "--batch-size", options.ranks, "--save-every", 3]
    for name, flags in {"sharded": ["--shard-weights"], "whole": []}.items():
        words, started = [*common, "--fine-tune-type", "full", *flags], time.monotonic()
        pids = start(options.ranks, home / name, [*words, "--iters", 20])
        if any([status_of(pid, started + options.seconds) for pid in pids]):  # noqa: C419
            sys.exit(f"A run fails even if no rank is killed. See {home / name}.")
        latest = time.monotonic() - started
        for number in range(options.trials):
            failures += not trial(options, home / f"{name} {number + 1}", words, latest)
    if failures:
        sys.exit(f"{failures} of {2 * options.trials} trials failed. See {home}.")
    shutil.rmtree(home)
    print(f"All {2 * options.trials} trials passed.")


if __name__ == "__main__":
    main()
