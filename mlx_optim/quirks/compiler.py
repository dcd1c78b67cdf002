"""On the CPU, `mx.compile` builds its kernels with the `g++` on the PATH, at their first use."""

import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import mlx.core as mx

MLX_COMPILER = "g++"
_SHIELD = Path(__file__).parent / "shield"


def build_error() -> str | None:
    """MLX's error if it cannot build and load a kernel. MLX itself checks only `g++ --version`."""
    if (compiler := shutil.which(MLX_COMPILER)) is None:
        return None
    # MLX caches kernels on disk, under names that include their constants. So this test kernel is
    # built once for each compiler and user, and later calls only load it.
    identity = f"{compiler} {os.stat(compiler).st_mtime_ns} {os.geteuid()}"
    constant = zlib.crc32(identity.encode()) >> 1
    try:
        mx.eval(mx.compile(lambda x: -(x ^ constant))(mx.array([1, 2])))
    except RuntimeError as error:
        return str(error)
    return None


@contextmanager
def shielded() -> Iterator[None]:
    """Make MLX's compiler ignore SIGINT and SIGTERM. Their handlers must restart system calls.

    Ctrl-C reaches every process of the job, and an evaluation fails if its compiler is killed.
    """
    if (path := os.environ.get("PATH")) is None or shutil.which(MLX_COMPILER) is None:
        yield
        return
    os.environ["PATH"] = f"{_SHIELD}{os.pathsep}{path}"
    try:
        yield
    finally:
        os.environ["PATH"] = path
