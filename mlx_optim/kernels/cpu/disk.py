"""The disk cache of built libraries. They will be executed, so each is checked before use."""

import fcntl
import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from mlx_optim.kernels.backend import KernelFailure, warn_once

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cached(ingredients: list[str], build: Callable[[Path], None]) -> Path:
    """The library that `build` makes from these ingredients, built now if it must be."""
    name = hashlib.sha256(repr(ingredients).encode()).hexdigest()[:32]
    try:
        path = _folder() / f"{name}.so"
        if not _is_valid(path):
            with path.with_suffix(".lock").open("w") as lock:
                # With the lock, concurrent processes build once. If locking fails, each builds.
                with suppress(OSError):
                    fcntl.flock(lock, fcntl.LOCK_EX)
                if not _is_valid(path):
                    _replace(path, build)
    except (OSError, RuntimeError) as error:
        raise KernelFailure(f"{error}. XDG_CACHE_HOME sets the cache folder.") from None
    return path


def _folder() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mlx_optim"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not _is_private(folder):
        raise KernelFailure(f"other users can write to the kernel cache. Run: chmod 700 {folder}")
    return folder.absolute()


def _is_private(path: Path) -> bool:
    status = path.stat()
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def _checksum(path: Path, library: bytes) -> bytes:
    """The hash that is appended to a library's file, where the loader ignores it."""
    return hashlib.sha256(path.name.encode() + library).digest()


def _is_valid(path: Path) -> bool:
    if not (path.exists() and _is_private(path)):
        return False
    contents = path.read_bytes()
    return contents[-_CHECKSUM_BYTES:] == _checksum(path, contents[:-_CHECKSUM_BYTES])


def _replace(path: Path, build: Callable[[Path], None]) -> None:
    was_damaged = path.exists()
    with tempfile.TemporaryDirectory(dir=path.parent) as temporary:
        draft = Path(temporary) / path.name
        build(draft)
        library = draft.read_bytes()
        draft.write_bytes(library + _checksum(path, library))
        draft.chmod(0o700)
        draft.replace(path)
    if was_damaged:
        warn_once("cache", f"The kernel cache {path.parent} was damaged, and is being rebuilt.")
