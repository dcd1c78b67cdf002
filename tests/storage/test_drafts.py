"""A save removes the partial files of killed saves in its folder, and never a live one."""

import errno
import fcntl
import os
import subprocess
import sys
from pathlib import Path

import pytest

from mlx_optim import checkpoint
from mlx_optim.storage import atomic

WRITER = """
import sys, pathlib
from mlx_optim.storage.atomic import replacing
folder = pathlib.Path(sys.argv[1])
with replacing(folder / "empty"), replacing(folder / "b") as file:
    file.write(b"half"), file.flush(), print(flush=True), input()
"""


def no_locks(*_):
    raise OSError(errno.ENOLCK, "No locks available")


@pytest.mark.parametrize("flock", [fcntl.flock, no_locks], ids=["locks", "no locks"])
def test_drafts_of_other_files_go_once_their_writer_is_dead(flock, tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", flock)
    command, pipes = [sys.executable, "-c", WRITER, tmp_path], {"stdin": -1, "stdout": -1}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes) as writer:
        try:
            assert writer.stdout.readline()
            checkpoint.save(tmp_path / "a")
            assert len(list(tmp_path.glob(".*.partial"))) == 2
        finally:
            writer.kill()
    checkpoint.save(tmp_path / "a")
    assert os.listdir(tmp_path) == ["a"]


def test_another_machines_draft_stays_for_a_day_though_its_lock_is_not_seen(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    with monkeypatch.context() as patch:
        patch.setattr(atomic, "_machine", lambda: "0" * 8)
        file = (saving := atomic.replacing(tmp_path / "b")).__enter__()
    file.write(b"half"), file.flush()
    checkpoint.save(tmp_path / "a")
    saving.__exit__(None, None, None)
    assert (tmp_path / "b").read_bytes() == b"half"

    stale, same_file = tmp_path / f".b.{'0' * 30}.partial", tmp_path / f".a.{'0' * 16}.partial"
    for path in (stale, same_file, tmp_path / ".notes.partial"):
        path.write_bytes(b"half")
    os.utime(stale, (0, 0)), os.utime(tmp_path / ".notes.partial", (0, 0))
    checkpoint.save(tmp_path / "a")
    assert sorted(os.listdir(tmp_path)) == [".notes.partial", "a", "b"]
