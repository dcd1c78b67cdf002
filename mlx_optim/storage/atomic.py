"""Replaces a file so that a crash at any moment leaves the old one or the new one, whole."""

import errno
import fcntl
import os
import re
import secrets
import shutil
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from mlx_optim.errors import CheckpointError

Location = str | os.PathLike[str]

# Earlier releases left the machine and the process out.
_DRAFT = re.compile(
    r"\.(?P<stem>.+)\.((?P<machine>[0-9a-f]{8})(?P<pid>[0-9a-f]{6}))?[0-9a-f]{16}\.partial", re.S
)
_STALE_SECONDS = 24 * 60 * 60


def destination(location: Location) -> Path:
    """Return the absolute path of the file to replace, with symbolic links resolved."""
    path = Path(os.path.realpath(location))
    if not path.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such folder", str(path.parent))
    if path.exists() and not path.is_file():
        raise CheckpointError(f"Cannot save to {os.fspath(location)!r}: it is not a regular file.")
    return path


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Add the file to an error that names none, such as that of a full disk."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(path)
        raise


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` once all of it is on the disk."""
    stem = path.name[:48]  # a name may have only 255 bytes
    for old in path.parent.glob(".*.partial"):  # left by killed saves, of this file or another
        with suppress(OSError):
            if (name := _DRAFT.fullmatch(old.name)) and _is_abandoned(old, name, stem):
                old.unlink()
    draft = path.with_name(f".{stem}.{_machine()}{os.getpid():06x}{secrets.token_hex(8)}.partial")
    try:
        with naming(path), draft.open("xb") as file:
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
    with _where_supported(), ExitStack() as stack:
        stack.callback(os.close, folder := os.open(path.parent, os.O_RDONLY))
        _sync(folder)


def _machine() -> str:
    """Return an id shared by the processes that can see each other's process ids and locks."""
    name = os.uname().nodename
    with suppress(OSError):
        name += os.readlink("/proc/self/ns/pid")  # containers may share a host's name
    return f"{zlib.crc32(os.fsencode(name)):08x}"


def _is_abandoned(draft: Path, name: re.Match[str], stem: str) -> bool:
    status, is_released = draft.stat(), False
    with draft.open("r+b") as file, suppress(OSError):  # some file systems have no locks
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        is_released = status.st_size > 0  # a save locks its draft before it writes to it
    if name["machine"] == _machine():
        return is_released or not _is_running(int(name["pid"], 16))
    # Another machine's locks may be invisible here, but it should not be saving the same file.
    is_stale = time.time() - status.st_mtime > _STALE_SECONDS
    return is_stale or (is_released and name["stem"] == stem)


def _is_running(pid: int) -> bool:
    try:
        os.getpgid(pid)
    except ProcessLookupError:
        return False
    return True


def _sync(descriptor: int) -> None:
    os.fsync(descriptor)
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):  # macOS's fsync stops at the drive's cache
        with _where_supported():
            fcntl.fcntl(descriptor, full_sync)


@contextmanager
def _where_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOTTY, errno.EACCES):
            raise
