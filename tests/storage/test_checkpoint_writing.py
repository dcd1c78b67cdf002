"""Saving is atomic, durable and streamed, also in the background."""

import os
import random
import resource
import signal
import stat
import subprocess
import sys
import threading
import time
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from safetensors import safe_open

import mlx_optim as optim
from mlx_optim import checkpoint
from support import as_numpy, assert_identical, gradient_stream, tensors, train


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ck.tmp"


def test_the_exact_path_is_written_and_other_readers_open_it(path):
    optimizer = optim.Adam(0.1)
    optimizer.update({"a": [{"w": mx.ones(3)}]}, {"a.0.w": mx.full(3, 2.0)})
    optimizer.save(path)
    assert os.listdir(path.parent) == ["ck.tmp"]
    with safe_open(path, "np") as file:
        assert file.metadata()["mlx_optim.version"] == "2"
        np.testing.assert_allclose(file.get_tensor("optimizer.a.0.w.m"), [0.2] * 3, 1e-6)
    assert mx.load(str(path), format="safetensors")["optimizer.step"] == 1


def test_every_dtype_shape_and_stride_is_stored_as_mlx_reads_it(path):
    base = mx.arange(24).reshape(2, 3, 4)
    dtypes = "bool_ uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 complex64"
    model = {name: (base - 3).astype(getattr(mx, name)) for name in dtypes.split()}
    model |= {"scalar": mx.array(2.5, mx.bfloat16), "empty": mx.zeros((0, 3)), "turned": base.T}
    model |= {"reversed": base[::-1, ::2], "spread": mx.broadcast_to(mx.array(1.5), (2, 3))}
    checkpoint.save(path, model)
    loaded = {name: mx.zeros(array.shape) for name, array in model.items()}
    checkpoint.load(path, loaded)
    by_mlx = mx.load(str(path), format="safetensors")
    for name, array in model.items():
        for other in (loaded[name], by_mlx[f"model.{name}"]):
            assert other.dtype == array.dtype and mx.array_equal(other, array), name


def test_a_load_keeps_no_tie_to_the_file(path):
    checkpoint.save(path, {"w": mx.ones(100)})
    checkpoint.load(path, model := {"w": mx.zeros(100)})
    path.write_bytes(bytes(path.stat().st_size))
    assert model["w"].sum() == 100


def test_no_second_copy_of_the_state_is_made(path):
    model = {str(i): mx.random.normal((1 << 16,)) for i in range(32)}
    optimizer = optim.Sgd(0.1, momentum=0.9, precision="int8")
    optimizer.update(model, model)
    mx.eval(model, optimizer.state)
    actions = [
        lambda: optimizer.save(path, "mlx-rs"),  # which decodes to float32
        lambda: checkpoint.save(path, model),
        lambda: checkpoint.load(path),
    ]
    for action in actions:
        mx.reset_peak_memory()
        held = mx.get_active_memory()
        tracemalloc.start()
        action()
        on_the_host = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert on_the_host + mx.get_peak_memory() - held < 32 * model["0"].nbytes / 2


SAVING_FOREVER = """
import itertools, os, sys
import mlx.core as mx
from mlx_optim import checkpoint

for version in itertools.count():
    checkpoint.save(sys.argv[1], {"w": mx.full(1 << 18, version)}, extra=version)
    if version == 0:
        print(flush=True)
"""


def test_a_save_killed_at_any_moment_leaves_a_whole_file(path):
    """A stopped process leaves on disk just what a killed one would, and can be tried again."""
    command, moments = [sys.executable, "-c", SAVING_FOREVER, path], random.Random(0)
    versions, caught_writing = set(), 0
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]) as saver:
        try:
            assert saver.stdout.readline()
            for _ in range(5000):
                time.sleep(moments.uniform(0, 0.005))
                saver.send_signal(signal.SIGSTOP)
                os.waitpid(saver.pid, os.WUNTRACED)
                versions.add(version := checkpoint.load(path, model := {"w": mx.zeros(1 << 18)}))
                assert mx.all(model["w"] == version)
                drafts = [draft for draft in path.parent.glob(".*") if draft.stat().st_size]
                caught_writing += bool(drafts)
                if drafts and caught_writing >= 30 and len(versions) >= 10:
                    break
                saver.send_signal(signal.SIGCONT)
            checkpoint.save(path, model, extra=version)
            assert drafts[0].exists()  # its writer is alive
        finally:
            saver.kill()
    assert caught_writing >= 30
    assert checkpoint.load(path, model) == version
    checkpoint.save(path)
    assert os.listdir(path.parent) == [path.name]


@contextmanager
def room_for(size):
    """Writes beyond this size fail in the kernel, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("background", [False, True])
def test_a_full_disk_is_reported_and_leaves_the_old_file(background, path, caplog):
    checkpoint.save(path, extra="old")
    with room_for(1 << 20), pytest.raises(OSError, match="too large"):
        checkpoint.save(path, {"w": mx.ones(1 << 19)}, background=background).result()
    assert checkpoint.load(path) == "old"
    assert os.listdir(path.parent) == [path.name]
    assert ("Could not save" in caplog.text) == background


def test_the_file_is_synced_before_its_rename_and_the_folder_after(path, monkeypatch):
    events = []

    def fsync(descriptor):
        events.append((stat.S_ISDIR(os.fstat(descriptor).st_mode), path.exists()))

    monkeypatch.setattr(os, "fsync", fsync)
    checkpoint.save(path)
    assert events == [(False, False), (True, True)]


def test_a_link_and_the_files_mode_survive(path):
    checkpoint.save(path, extra=1)
    path.chmod(0o600)
    (link := path.with_name("latest")).symlink_to(path)
    checkpoint.save(link, extra=2)
    assert (checkpoint.load(path), stat.S_IMODE(path.stat().st_mode)) == (2, 0o600)
    assert link.is_symlink()


def test_a_bad_destination_or_format_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="No such folder"):
        checkpoint.save(tmp_path / "absent" / "run", background=True)
    with pytest.raises(optim.CheckpointError, match="not a regular file"):
        checkpoint.save(tmp_path)
    with pytest.raises(optim.CheckpointError, match="Did you mean 'mlx-rs'"):
        optim.Adam(0.1).save(tmp_path / "state", "mlx_rs")


@pytest.fixture
def slow_disk(monkeypatch):
    """The writing thread does not begin until this event is set."""
    ready, flock = threading.Event(), optim.storage.atomic.fcntl.flock

    def held_up(*arguments):
        assert threading.current_thread() is threading.main_thread() or ready.wait(60)
        flock(*arguments)

    monkeypatch.setattr("fcntl.flock", held_up)
    yield ready
    ready.set()


def test_a_background_save_holds_its_moment_while_training_goes_on(path, slow_disk):
    model, optimizer, steps = tensors(0), optim.Adam(0.1), gradient_stream(6)
    optimizer.update(model, steps[0])  # left lazy
    extra = {"losses": [1]}
    future = checkpoint.save(path, model, optimizer, extra, background=True)
    expected = as_numpy([model, optimizer.state])
    model["vector"] += 1
    extra["losses"].append(2)
    train(optimizer, model, steps[1:])
    assert not future.done()
    slow_disk.set()
    assert checkpoint.load(path, model, optimizer) == {"losses": [1]}
    assert_identical(as_numpy([model, optimizer.state]), expected)


def test_a_later_save_is_not_overtaken_by_a_slow_one(path, slow_disk):
    earlier = optim.Adam(0.1).save(path, background=True)
    threading.Timer(0.05, slow_disk.set).start()
    checkpoint.save(path, extra="later")
    assert earlier.result() is None
    assert checkpoint.load(path) == "later"
