"""Saves and loads by file name: picks the format and thread, and names the file in errors."""

import os
import stat
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager

import mlx.core as mx

from mlx_optim.errors import CheckpointError, suggest
from mlx_optim.storage import foreign, native
from mlx_optim.storage.atomic import Location, destination, replacing
from mlx_optim.storage.background import submit, wait_for_saves
from mlx_optim.storage.container import Reader, Writer
from mlx_optim.storage.native import Checkpoint
from mlx_optim.storage.shards import ShardCutter
from mlx_optim.storage.snapshot import Remote, Snapshot
from mlx_optim.tree.paths import Tree
from mlx_optim.tree.shards import Shardings

_PACKERS: dict[str, Callable[[Snapshot], Writer]] = {
    "mlx_optim": lambda snapshot: native.pack(Checkpoint(optimizer=snapshot)),
    "mlx": foreign.pack_mlx,
    "mlx-rs": foreign.pack_rust,
}


def save_optimizer(
    location: Location, snapshot: Snapshot, format: str, background: bool
) -> Future[None] | None:
    if format not in _PACKERS:
        raise CheckpointError(f"There is no format {format!r}. {suggest(format, _PACKERS)}")
    for part in snapshot.walk() if format != "mlx_optim" else ():
        for slots in part.slots.values():
            slots |= {name: x.whole() for name, x in slots.items() if isinstance(x, Remote)}
    writer = _PACKERS[format](snapshot)
    if format == "mlx_optim":  # other formats dequantize slots, one at a time as they write
        mx.eval(writer.arrays)
    return _save(location, writer, background)


def save_run(location: Location, run: Checkpoint, background: bool) -> Future[None] | None:
    writer = native.pack(run)
    mx.eval(writer.arrays)
    return _save(location, writer, background)


def _save(location: Location, writer: Writer, background: bool) -> Future[None] | None:
    path = destination(location)

    def write() -> None:
        with replacing(path) as file:
            writer.write(file)

    wait_for_saves()  # keeps saves in order, and old states from piling up on a slow disk
    if background and any(isinstance(array, Remote) for array in writer.arrays):
        write()  # write now, since the other ranks are waiting to send their arrays
        return submit(lambda: None, path)
    if background:
        mx.eval(writer.arrays)  # a lazy array belongs to the thread that made it
        return submit(write, path)
    write()
    return None


def load_optimizer(
    location: Location, header: Snapshot, read: Callable[[Tree], Snapshot], shardings: Shardings
) -> Snapshot:
    """`header` describes the optimizer that is loading, and `read` understands its state tree."""
    with _opened(location) as reader:
        if not native.is_native(reader):
            return ShardCutter(shardings).snapshot(foreign.unpack(reader, header, read))
        snapshot = native.unpack(reader, shardings, model=False, optimizer=True).optimizer
        if snapshot is None:
            raise CheckpointError("It is a checkpoint that was saved without an optimizer.")
        return snapshot


def load_run(
    location: Location, shardings: Shardings | None = None, *, model: bool, optimizer: bool
) -> Checkpoint:
    with _opened(location) as reader:
        if not native.is_native(reader):
            raise CheckpointError(
                "It is a safetensors file, but not a checkpoint of mlx_optim. Load weights with "
                "`model.load_weights`, and a state from MLX or mlx-rs with `optimizer.load`."
            )
        return native.unpack(reader, shardings or {}, model=model, optimizer=optimizer)


@contextmanager
def _opened(location: Location) -> Iterator[Reader]:
    wait_for_saves()
    try:
        if not stat.S_ISREG(os.stat(location).st_mode):
            raise CheckpointError("It is not a regular file.")
        with open(location, "rb") as file:
            yield Reader(file)
    except CheckpointError as error:
        raise CheckpointError(f"Cannot load {os.fspath(location)!r}. {error}") from None
