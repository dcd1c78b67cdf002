"""Each fused kernel takes half a second to build on the CPU, so compilation is opt-in here."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import mlx.core as mx
import pytest

from mlx_optim.kernels import paths

# Recent GPUs would round the factors of a float32 product to 11 bits. MLX reads this at first use.
os.environ["MLX_ENABLE_TF32"] = "0"


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores Ctrl-C
    if sys.platform == "linux" and shutil.which("g++") and not hasattr(config, "workerinput"):
        precompile_preamble()
        preload_waiting_recv(config)


def preload_waiting_recv(config):
    """On two cores, it makes the tests of several ranks twice as fast."""
    folder = tempfile.TemporaryDirectory()
    config.add_cleanup(folder.cleanup)
    source, built = Path(__file__).with_name("waiting_recv.c"), f"{folder.name}/recv.so"
    subprocess.run(["gcc", "-shared", "-fPIC", source, "-o", built], check=True)
    os.environ["LD_PRELOAD"] = f"{os.environ.get('LD_PRELOAD', '')} {built}"


def precompile_preamble():
    """Reading MLX's header is most of the time that g++ takes to build one of MLX's CPU kernels.

    g++ looks for a precompiled one beside the kernel's source, and ignores one that does not fit.
    """
    include, header = Path(mx.__file__).parent / "include", "mlx/backend/cpu/compiled_preamble.h"
    default = Path(tempfile.gettempdir(), "mlx", mx.__version__, "cpu")
    built = Path(os.environ.get("MLX_CPU_CACHE_DIR", default), f"{header}.gch")
    if not built.exists():
        built.parent.mkdir(parents=True, exist_ok=True)
        flags = ["-std=c++17", "-O3", "-fPIC", "-w", f"-I{include}", "-x", "c++-header"]
        subprocess.run(["g++", *flags, include / header, "-o", draft := f"{built}.{os.getpid()}"])
        os.replace(draft, built)


def pytest_addoption(parser):
    parser.addoption("--compile-all", action="store_true", help="compile in every test (slow)")


def pytest_collection_modifyitems(config, items):
    """--compile-all leaves out the quick tests that it would not change: `make test` ran them."""
    if config.getoption("--compile-all"):
        items[:] = [x for x in items if x.get_closest_marker("slow") or is_changed_by_compiling(x)]


def is_changed_by_compiling(item):
    has_mode = {"compiled", "uncompiled", "either_mode"}.intersection(item.fixturenames)
    path = getattr(item, "callspec", None) and item.callspec.params.get("either_path")
    return not (has_mode or path == "kernels" or item.get_closest_marker("once"))


@pytest.fixture(autouse=True)
def _seeded_and_uncompiled(request):
    mx.random.seed(0)
    if not request.config.getoption("--compile-all"):
        mx.disable_compile()
    yield
    mx.enable_compile()


@pytest.fixture
def compiled(_seeded_and_uncompiled):
    mx.enable_compile()


@pytest.fixture
def uncompiled(_seeded_and_uncompiled):
    """Off even with `--compile-all`, for a test that watches what a rule calls."""
    mx.disable_compile()


@pytest.fixture(params=["uncompiled", "compiled"])
def either_mode(request, _seeded_and_uncompiled):
    if request.param == "compiled":
        mx.enable_compile()
    else:
        mx.disable_compile()


@pytest.fixture
def kernels(monkeypatch):
    """Generated kernels even while compilation is off, which spares MLX's slower builds."""
    monkeypatch.delenv(paths.SWITCH, raising=False)
    monkeypatch.setattr(paths, "is_compiling_on", lambda: True)


@pytest.fixture
def fallback_only(monkeypatch):
    monkeypatch.setenv(paths.SWITCH, "0")


@pytest.fixture(params=["fallback_only", "kernels"])
def either_path(request):
    request.getfixturevalue(request.param)
