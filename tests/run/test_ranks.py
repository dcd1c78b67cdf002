"""Real processes on loopback that differ, fail or die, and signals that Python cannot handle."""

import ctypes
import operator
import os
import signal
from functools import partial
from queue import SimpleQueue
from subprocess import PIPE

import mlx.core as mx
import pytest
import trainer_ranks

from benchmarks.ranks import started, write_hostfile
from mlx_optim.run import links, signals
from support import assert_close


def test_two_ranks_start_alike_or_not_at_all_and_end_together(tmp_path, capfd, uncompiled):
    with started(2, tmp_path, trainer_ranks.__file__, tmp_path, stdin=PIPE) as processes:
        assert [process.wait(120) for process in processes] == [1, -signal.SIGKILL]
    assert capfd.readouterr().err.endswith("same command on all ranks with resume=True.\n")
    assert (tmp_path / "rank0/killed").exists() and not (tmp_path / "rank1").exists()
    trainer_ranks.train_share(tmp_path / "one")
    for name in ("whole", "whole/best", "sharded", "sharded/best"):
        files = (tmp_path / ranks / name / "weights.safetensors" for ranks in ("one", "two"))
        assert_close(*map(mx.load, files))


def test_a_rank_says_that_it_waits_to_connect_and_gives_up(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MLX_HOSTFILE", str(write_hostfile(2, tmp_path)))
    monkeypatch.setenv("MLX_RANK", "0")
    monkeypatch.setattr(links, "CONNECT_SECONDS", 0.05)
    # This process may have a group of one already, which MLX would return for any back end.
    monkeypatch.setattr(mx.distributed, "init", partial(mx.distributed.init, backend="ring"))
    with pytest.raises(SystemExit, match="Rank 0 has given up on connecting"):
        links.Links()
    assert capsys.readouterr().err == "Rank 0 is waiting for the other ranks to connect.\n"


@pytest.mark.parametrize(
    ("context", "numbers", "status"),
    [
        (signals.deferred, [signal.SIGTERM], 143),
        (signals.deferred, [signal.SIGINT] * 2, 130),
        (signals.watched, [signal.SIGINT] * 2, 130),
    ],
)
def test_signals_end_a_process_that_never_returns_to_python(context, numbers, status, monkeypatch):
    exits, seen = SimpleQueue(), []
    monkeypatch.setattr(os, "_exit", exits.put)
    for name in ("_POLL_SECONDS", "_QUIT_SECONDS", "_PATIENCE_SECONDS"):
        monkeypatch.setattr(signals, name, 0.01)
    calls = [partial(ctypes.CDLL(None)["raise"], int(number)) for number in numbers]
    try:
        with context():  # as in `mx.eval`, no Python runs between these calls, and so no handler
            seen.extend(map(operator.call, [*calls, partial(exits.get, timeout=60)]))
    except KeyboardInterrupt:
        assert status == 130
    assert seen[-1] == status


def test_sigterm_waits_for_as_long_as_mlx_is_at_work(monkeypatch):
    exits, sizes = SimpleQueue(), list(range(1, 10))
    monkeypatch.setattr(os, "_exit", lambda _: exits.put(len(sizes)))
    monkeypatch.setattr(mx, "get_active_memory", lambda: sizes.pop() if sizes else 0)
    monkeypatch.setattr(signals, "_POLL_SECONDS", 0.001)
    monkeypatch.setattr(signals, "_PATIENCE_SECONDS", 0)
    with signals.deferred():
        signal.raise_signal(signal.SIGTERM)
        assert exits.get(timeout=60) == 0
