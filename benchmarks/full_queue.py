"""Makes a peak on the CPU the same on any machine, under any load.

MLX allocates an operation's outputs when the main thread queues it, and frees its inputs once the
stream's worker has run it. So the peak depends on how far ahead the main thread happens to get.
"""

import ctypes
import hashlib
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import mlx.core as mx

from mlx_optim.kernels.cpu import build

_SOURCE = Path(__file__).with_suffix(".cpp")


@contextmanager
def full_queue():
    """Keep the CPU's queue as full as MLX lets it be, which is what the plan supposes.

    It does nothing on a GPU, or outside Linux.
    """
    if mx.default_device() != mx.cpu or sys.platform != "linux":
        yield
        return
    if not _library().hold():
        raise RuntimeError(f"{_SOURCE.name} does not match this MLX's scheduler.")
    try:
        yield
    finally:
        _library().release()
        mx.synchronize()


@cache
def _library():
    mlx = Path(mx.__file__).parent
    key = hashlib.sha256(_SOURCE.read_bytes() + mx.__version__.encode()).hexdigest()[:16]
    built = Path(__file__).parent / "__pycache__" / f"full_queue-{key}.so"
    if not built.exists():
        built.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=built.parent) as folder:
            flags = [build.STANDARD, "-shared", "-fPIC", "-fno-access-control"]
            paths = [f"-I{mlx / 'include'}", f"-L{mlx / 'lib'}", "-o", draft := Path(folder, "so")]
            subprocess.run(
                [*build.compiler_command(), *flags, _SOURCE, *paths, "-lmlx"], check=True
            )
            os.replace(draft, built)
    library = ctypes.CDLL(str(built))
    library.hold.restype = ctypes.c_bool
    return library
