"""Saves and loads by file name: picks the format and thread, and names the file in errors."""

import logging
import os
import stat
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path

import mlx.core as mx

from mlx_optim.errors import CheckpointError, suggest
from mlx_optim.options.checks import count
from mlx_optim.storage import foreign, native
from mlx_optim.storage.atomic import Location, destination, replacing
from mlx_optim.storage.container import Reader, Writer
from mlx_optim.storage.native import Checkpoint
from mlx_optim.storage.shards import ShardCutter
from mlx_optim.storage.snapshot import Remote, Snapshot
from mlx_optim.tree.paths import Tree
from mlx_optim.tree.shards import Shardings

_FOREIGN = {"mlx": foreign.pack_mlx, "mlx-rs": foreign.pack_rust}
_WRITER = ThreadPoolExecutor(1, "mlx_optim-save")  # Python lets it finish before it exits
_PENDING: set[Future[None]] = set()


def save_optimizer(
    location: Location, snapshot: Snapshot, format: str, background: bool
) -> Future[None] | None:
    if format == "mlx_optim":
        return save_run(location, Checkpoint(optimizer=snapshot), background)
    if format not in _FOREIGN:
        hint = suggest(format, ["mlx_optim", *_FOREIGN])
        raise CheckpointError(f"There is no format {format!r}. {hint}")
    for slots in (slots for part in snapshot.walk() for slots in part.slots.values()):
        slots |= {name: x.whole() for name, x in slots.items() if isinstance(x, Remote)}
    # Nothing is evaluated yet, so that slots are dequantized one at a time as they are written.
    return _save(location, _FOREIGN[format](snapshot), background)


def save_run(location: Location, run: Checkpoint, background: bool) -> Future[None] | None:
    writer = native.pack(run)
    mx.eval(writer.arrays)
    return _save(location, writer, background)


def save_weights(location: Location, weights: Mapping[str, mx.array]) -> None:
    """Write the weights atomically. Each lazy array is evaluated just before it is written."""
    _write(destination(location), Writer(weights, {"format": "mlx"}))


def _save(location: Location, writer: Writer, background: bool) -> Future[None] | None:
    path = destination(location)
    wait_for_saves()  # keeps saves in order, and old states from piling up on a slow disk
    # Other ranks are waiting to send the remote arrays.
    if not background or any(isinstance(array, Remote) for array in writer.arrays):
        _write(path, writer)
        return _WRITER.submit(lambda: None) if background else None
    mx.eval(writer.arrays)  # a lazy array belongs to the thread that made it
    _PENDING.add(future := _WRITER.submit(_write_or_log, path, writer))
    future.add_done_callback(_PENDING.discard)
    return future


def _write(path: Path, writer: Writer) -> None:
    with replacing(path) as file:
        writer.write(file)


def _write_or_log(path: Path, writer: Writer) -> None:
    try:
        _write(path, writer)
    except Exception as error:  # the caller may never check the future
        logging.getLogger("mlx_optim").error("Could not save %s: %s", path, error)
        raise


def wait_for_saves() -> None:
    wait(_PENDING.copy())


def load_optimizer(
    location: Location,
    header: Snapshot,
    read: Callable[[Tree], Snapshot],
    shardings: Shardings,
    step: int | None,
) -> Snapshot:
    """`header` describes the optimizer that is loading, and `read` understands its state tree."""
    step = None if step is None else count("step", step)
    with opened(location) as reader:
        if native.is_native(reader):
            snapshot = native.unpack(reader, shardings, model=False, optimizer=True).optimizer
        else:
            snapshot = ShardCutter(shardings).snapshot(foreign.unpack(reader, header, read, step))
        if snapshot is None:
            raise CheckpointError("It is a checkpoint that was saved without an optimizer.")
        steps = (part.scalars["step"] for part in snapshot.walk() if "step" in part.scalars)
        saved = next(steps, mx.array(0))
        if step is not None and not mx.array_equal(saved, mx.array(step)):
            raise CheckpointError(f"It is at step {saved.tolist()}, but step={step} was given.")
        return snapshot


def load_run(
    location: Location, shardings: Shardings | None = None, *, model: bool, optimizer: bool
) -> Checkpoint:
    with opened(location) as reader:
        return native.unpack(reader, shardings or {}, model=model, optimizer=optimizer)


@contextmanager
def opened(location: Location) -> Iterator[Reader]:
    wait_for_saves()
    try:
        if not stat.S_ISREG(os.stat(location).st_mode):
            raise CheckpointError("It is not a regular file.")
        with open(location, "rb") as file:
            modified = os.fstat(file.fileno()).st_mtime_ns
            yield Reader(file)
            if os.fstat(file.fileno()).st_mtime_ns != modified:  # after its checksum was verified
                raise CheckpointError("It was overwritten while it was being read.")
    except CheckpointError as error:
        raise CheckpointError(f"Cannot load {os.fspath(location)!r}. {error}") from None
