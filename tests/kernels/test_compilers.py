"""Compilers, folders and locks as other machines have them, each in a process of its own."""

import errno
import fcntl
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from test_paths import outcome, start

from kernel_support import on_cpu_kernels
from mlx_optim.kernels.backend import KernelFailure
from mlx_optim.kernels.cpu import build

pytestmark = on_cpu_kernels

ROOT = Path(__file__).parents[2]


def with_compiler(folder, script):
    """An environment whose g++ runs `script` before the real one."""
    (folder / "g++").write_text(f'#!/bin/sh\n{script}\nexec {shutil.which("g++")} "$@"\n')
    (folder / "g++").chmod(0o755)
    return {"PATH": f"{folder}:{os.environ['PATH']}", "MLX_CPU_CACHE_DIR": str(folder), "CXX": ""}


def test_a_compiler_that_only_knows_its_version(tmp_path):
    script = '[ "$1" = --version ] || { echo "error: cannot execute cc1plus" >&2; exit 1; }'
    environment = with_compiler(tmp_path, script)
    del environment["MLX_CPU_CACHE_DIR"]  # what a sound compiler has left there must not hide it
    kernels, [message] = outcome(start(tmp_path, **environment))
    assert kernels == 0 and "g++ cannot compile (error: cannot execute cc1plus)" in message


def test_a_temporary_folder_from_which_nothing_can_be_loaded(tmp_path):
    """As with noexec, MLX's build succeeds and dlopen fails."""
    script = 'for last; do :; done; case "$*" in *c++17*) : >"$last"; exit; esac'
    kernels, [message] = outcome(start(tmp_path, **with_compiler(tmp_path, script)))
    assert kernels == 0 and "MLX_CPU_CACHE_DIR" in message and "noexec" in message


def test_a_compiler_that_is_too_old(tmp_path):
    with_compiler(tmp_path, 'case "$*" in *c++20*) echo "error: unrecognized" >&2; exit 1; esac')
    kernels, [message] = outcome(start(tmp_path, CXX=str(tmp_path / "g++")))
    assert kernels == 0 and "too old" in message and "g++ 11 or newer" in message


@pytest.mark.parametrize(
    ("setting", "message"), [("no-such++ -O1", "which CXX names"), ("g++ '", "not a command")]
)
def test_a_bad_cxx_is_named(setting, message, monkeypatch):
    monkeypatch.setenv("CXX", setting)
    with pytest.raises(KernelFailure, match=message):
        build.compiler_version()


@pytest.mark.slow
def test_clang_builds_kernels_with_the_fallbacks_bits(tmp_path):
    zig = Path(find_spec("ziglang").origin).parent
    target = f"--target={os.uname().machine}-linux-gnu -resource-dir {zig}/lib"
    environment = {"CXX": f"{zig}/zig clang --driver-mode=g++ {target}"}
    tests = "paths_agree and (float32-float32 or int4 or int8) or norm_is or norm_shows"
    command = [sys.executable, "-m", "pytest", "-qx", "tests/kernels/test_cpu.py", "-k", tests]
    environment |= {"XDG_CACHE_HOME": str(tmp_path)}
    subprocess.run(command, cwd=ROOT, env=os.environ | environment, check=True, timeout=280)
    libraries = [path.read_bytes() for path in tmp_path.glob("mlx_optim/*.so")]
    assert len(libraries) > 3 and all(b"clang version" in library for library in libraries)
    # With a table of waiters of its own, the runtime would only sometimes fail to wake MLX.
    runtime = max(tmp_path.glob("mlx_optim/*.so"), key=lambda path: path.stat().st_size)
    assert " u _ZZNSt8__detail18__waiter" in subprocess.check_output(
        ["nm", "-D", runtime], text=True
    )


def test_a_cache_without_locks(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(fcntl, "flock", flock)
    assert build.cached(["a"], lambda path: path.write_text("code")).read_bytes()[:4] == b"code"


def test_a_build_that_was_signalled_is_run_again(tmp_path):
    script = f"mkdir {tmp_path}/once 2>/dev/null && kill -TERM $$; echo built"
    assert build.run(["sh", "-c", script], "it failed") == "built\n"
