"""Compiles the runtime and the kernels with `CXX`, and caches each under all that it depends on.

The cached libraries will be executed, so each is checked before use.
"""

import fcntl
import hashlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import mlx.core as mx

from mlx_optim.kernels.backend import KernelFailure, warn_once
from mlx_optim.quirks.compiler import MLX_COMPILER

STANDARD = "-std=c++20"
# No fast math, which would hide NaN from the guard. No fused multiply-add either, so that results
# match the fallback bit for bit on any processor.
FLAGS = [
    STANDARD, "-shared", "-fPIC", "-pipe", "-march=native", "-fwrapv",
    "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off",
]  # fmt: skip
_FOR_KERNELS = ["-O2"]
# A block has more vectors than there are registers, so instruction order decides how many spill.
_GCC_SCHEDULING = ["-fno-tree-ter", "-fschedule-insns", "-fsched-pressure"]
_FOR_RUNTIME = ["-O1", "-DNDEBUG", "-pthread", "-fvisibility=hidden"]  # -O2 takes seconds more

_HERE = Path(__file__).parent
_SOURCES = (".h", ".cpp", ".S")
_TIMEOUT_SECONDS = 300
# MLX's headers use `atomic::notify_all`. g++ 10 accepts the flag for C++20, but lacks that method.
_NEWEST_FEATURE = "#include <atomic>\nvoid wake(std::atomic<int>& x) { x.notify_all(); }\n"
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def kernel_library(source: str) -> Path:
    flags = _FOR_KERNELS + ([] if _is_clang() else _GCC_SCHEDULING)

    def build(path: Path) -> None:
        files = ["-nostdlib", "-x", "c++", "-", "-lm", "-o", str(path)]
        _compile([*FLAGS, *flags, *files], f"{_compiler_name()} failed", source)

    return cached([*_toolchain(), *flags, source], build)


def runtime_library() -> Path:
    """Build the runtime, and test it in a child process, where a crash can do no harm."""
    bindings = Path(mx.__file__)
    include, mlx = bindings.parent / "include", bindings.parent / "lib" / "libmlx.so"
    if not (include.is_dir() and mlx.is_file()):
        raise KernelFailure(f"this MLX has no headers and library in {bindings.parent}.")
    release = mx.__version__  # type: ignore[attr-defined]
    unlike = f"they do not work with MLX {release}"

    def build(path: Path) -> None:
        files = ["-isystem", str(include), str(_HERE / "runtime.cpp"), str(mlx), "-o", str(path)]
        files = [str(_HERE / "waiters.S"), *files] if _is_clang() else files
        _compile([*FLAGS, *_FOR_RUNTIME, *files], f"{unlike} and {_compiler_name()}")
        run([sys.executable, "-m", f"{__package__}.proof", str(path)], unlike)

    sources = [file.read_text() for file in sorted(_HERE.glob("*.*")) if file.suffix in _SOURCES]
    versions = [sys.version, release, _identity(bindings), _identity(mlx)]
    return cached([*_toolchain(), *_FOR_RUNTIME, *versions, *sources], build)


@cache
def _toolchain() -> list[str]:
    """The compiler's version, and then all else that its output depends on."""
    # Machines may share a home folder, and -march=native differs between them.
    first_processor = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
    features = [line for line in first_processor if line.startswith(("flags", "Features", "model"))]
    return [compiler_version(), *compiler_command(), *FLAGS, *features]


def _is_clang() -> bool:
    return "clang" in _toolchain()[0]


def _identity(path: Path) -> str:
    status = path.stat()
    return f"{path.resolve()} {status.st_size} {status.st_mtime_ns}"


def compiler_command() -> list[str]:
    """As in make, `CXX` may hold several words, such as `ccache g++`."""
    setting = os.environ.get("CXX", "")
    try:
        words = shlex.split(setting) or [MLX_COMPILER]
    except ValueError as error:
        raise KernelFailure(f"CXX is {setting!r}, which is not a command ({error}).") from None
    if shutil.which(words[0]) is None:
        origin = ", which CXX names," if setting else ""
        raise KernelFailure(f"{words[0]}{origin} is not installed.")
    return words


def _compiler_name() -> str:
    return shlex.join(compiler_command())


def compiler_version() -> str:
    return run([*compiler_command(), "--version"], f"{_compiler_name()} failed")


def _compile(arguments: list[str], meaning: str, source: str = "") -> None:
    """Run the compiler. A failure is reported as `meaning`, unless the compiler is unusable."""
    try:
        run([*compiler_command(), *arguments], meaning, source)
    except KernelFailure as failure:
        raise KernelFailure(why_unusable(compiler_command()) or failure) from None


def why_unusable(compiler: list[str]) -> str | None:
    """Why this compiler can build no kernel at all, if that is so."""
    who = shlex.join(compiler)
    trial = [*compiler, "-x", "c++", "-c", "-", "-o", os.devnull]
    too_old = f"{who} is too old. The kernels need C++20, as in g++ 11 or newer"
    try:
        run(trial, f"{who} cannot compile", "#include <cstddef>\n")
        run([*trial, STANDARD], too_old, _NEWEST_FEATURE)
    except KernelFailure as failure:
        return str(failure)
    return None


def run(words: list[str], meaning: str, given: str = "", retries: int = 2) -> str:
    """Return the command's output, or raise `KernelFailure` with `meaning` and its error."""
    paths = [str(Path(__file__).parents[3]), *sys.path]
    try:
        done = subprocess.run(
            words,
            input=given,
            capture_output=True,
            errors="replace",
            env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
            timeout=_TIMEOUT_SECONDS,
            start_new_session=True,  # Ctrl-C is for this process, which may want to finish its step
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise KernelFailure(f"{meaning} ({error}).") from None
    if retries and -done.returncode in (signal.SIGINT, signal.SIGTERM):
        return run(words, meaning, given, retries - 1)  # Slurm signals every process of a job
    if done.returncode:
        cause = error_summary(done.stderr) or f"exit status {done.returncode}"
        raise KernelFailure(f"{meaning} ({cause}).")
    return done.stdout


def error_summary(output: str) -> str:
    """The first line that reports an error, or else the last line."""
    lines = output.strip().splitlines() or [""]
    return next((line for line in lines if "error" in line.lower()), lines[-1]).strip()[:300]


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
