"""Replaces a file so that a crash at any moment leaves the old one or the new one, whole."""

import errno
import fcntl
import glob
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from mlx_optim.errors import CheckpointError

Location = str | os.PathLike[str]

_TOKEN_DIGITS = 16


def destination(location: Location) -> Path:
    """The file to replace, whatever the working folder is later. A link is written through."""
    path = Path(os.path.realpath(location))
    if not path.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such folder", str(path.parent))
    if path.exists() and not path.is_file():
        raise CheckpointError(f"Cannot save to {os.fspath(location)!r}: it is not a regular file.")
    return path


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` once all of it is on the disk."""
    stem = f".{path.name[:48]}."  # a name may have only 255 bytes
    _sweep(path.parent, stem)
    draft = path.with_name(f"{stem}{secrets.token_hex(_TOKEN_DIGITS // 2)}.partial")
    try:
        with draft.open("xb") as file:
            with suppress(OSError):  # some file systems have no locks, and some no modes
                fcntl.flock(file, fcntl.LOCK_EX)
            with suppress(OSError):
                shutil.copymode(path, draft)
            yield file
            file.flush()
            _sync(file.fileno())
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    _sync_folder(path.parent)


def _sweep(folder: Path, stem: str) -> None:
    """Remove the drafts of killed saves. A live save locks its draft before it writes to it."""
    for draft in folder.glob(f"{glob.escape(stem)}{'[0-9a-f]' * _TOKEN_DIGITS}.partial"):
        with suppress(OSError), draft.open("r+b") as file:
            if draft.stat().st_size:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                draft.unlink()


def _sync(descriptor: int) -> None:
    os.fsync(descriptor)
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):  # macOS's fsync stops at the drive's cache
        with _where_supported():
            fcntl.fcntl(descriptor, full_sync)


def _sync_folder(folder: Path) -> None:
    with _where_supported():
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _where_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOTTY, errno.EACCES):
            raise
