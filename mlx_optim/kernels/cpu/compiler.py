"""Runs the C++ compiler that `CXX` names, and says why it failed."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from mlx_optim.kernels.backend import KernelFailure
from mlx_optim.quirks.compiler import MLX_COMPILER

STANDARD = "-std=c++20"
_TIMEOUT_SECONDS = 300
# MLX's headers use `atomic::notify_all`. g++ 10 accepts the flag for C++20, but lacks that method.
_NEWEST_FEATURE = "#include <atomic>\nvoid wake(std::atomic<int>& x) { x.notify_all(); }\n"


def command() -> list[str]:
    """As in make, `CXX` may hold several words, such as `ccache g++`."""
    setting = os.environ.get("CXX", "")
    try:
        words = shlex.split(setting) or [MLX_COMPILER]
    except ValueError as error:
        raise KernelFailure(f"CXX is {setting!r}, which is not a command ({error}).") from None
    if shutil.which(words[0]) is None:
        raise KernelFailure(f"{words[0]}{', which CXX names,' * bool(setting)} is not installed.")
    return words


def name() -> str:
    return shlex.join(command())


def version() -> str:
    return run([*command(), "--version"], f"{name()} failed")


def compile_with(arguments: list[str], meaning: str, source: str = "") -> None:
    """Run the compiler. A failure is reported as `meaning`, unless the compiler is unusable."""
    try:
        run([*command(), *arguments], meaning, source)
    except KernelFailure as failure:
        raise KernelFailure(why_unusable(command()) or failure) from None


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
        raise KernelFailure(
            f"{meaning} ({error_summary(done.stderr) or f'exit status {done.returncode}'})."
        )
    return done.stdout


def error_summary(output: str) -> str:
    """The first line that reports an error, or else the last line."""
    lines = output.strip().splitlines() or [""]
    return next((line for line in lines if "error" in line.lower()), lines[-1]).strip()[:300]
