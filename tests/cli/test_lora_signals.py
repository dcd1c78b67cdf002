"""Ctrl-C reaches every process of the job, so also a compiler that is building a kernel."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import mlx.core as mx
import pytest
from test_compilers import with_compiler

from kernel_support import on_cpu_kernels
from mlx_optim.kernels.cpu.build import runtime_library
from tiny_lm import ROOT, assert_same_run, flags_for

pytestmark = on_cpu_kernels


def job(folder, name, condition, *words, **environment):
    """Runs Python in a group of its own, which g++ signals once, when `condition` holds."""
    script = f"{condition} && mkdir {folder}/sent 2>/dev/null && kill -{name} -$JOB"
    return subprocess.run(
        ["sh", "-c", 'JOB=$$ exec "$@"', "sh", sys.executable, *map(str, words)],
        env=os.environ | with_compiler(folder, script) | {"PYTHONPATH": str(ROOT)} | environment,
        start_new_session=True,
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize(("name", "number"), [("INT", 2), ("TERM", 15)])
def test_mlx_finishes_its_kernel(name, number, tmp_path):
    program = """
import mlx.core as mx
from mlx_optim.run import signals
with signals.deferred() as received:
    print(mx.compile(lambda x: 2 * x + 1)(mx.array([1, 2])).tolist(), received.after_iteration())
"""
    done = job(tmp_path, name, '[ "$1" != --version ]', "-c", program)
    assert done.stdout == f"[3, 5] [{number}]\n", done.stderr


def test_our_kernel_is_finished_and_used(tmp_path):
    program = """
import mlx.core as mx, mlx_optim
from benchmarks.launches import launches
from mlx_optim.run import signals
with signals.deferred() as received:
    mlx_optim.Sgd(0.5).update(model := [mx.ones(2)], [mx.ones(2)])
    print(launches(model)["GeneratedKernel"], model[0].tolist(), received.after_iteration())
"""
    (tmp_path / "mlx_optim").mkdir(mode=0o700)
    shutil.copy(runtime_library(), tmp_path / "mlx_optim")
    is_ours = 'echo "$*" | grep -qe -nostdlib'
    done = job(tmp_path, "INT", is_ours, "-Werror", "-c", program, XDG_CACHE_HOME=str(tmp_path))
    assert done.stdout == "1 [0.5, 0.5] [2]\n", done.stderr


@pytest.mark.slow
def test_ctrl_c_during_a_build_saves_and_resumes_exactly(train, home, tmp_path, compiled):
    whole, broken = train("whole", "--iters", 3), tmp_path / "broken"
    # Only the kernels of the model's activation are left to build.
    usual = Path(tempfile.gettempdir(), "mlx", mx.__version__, "cpu")
    for built in Path(os.environ.get("MLX_CPU_CACHE_DIR", usual)).iterdir():
        if "Sigmoid" not in built.name:
            (tmp_path / built.name).symlink_to(built)

    condition = f"[ -e {broken}/adapter_config.json ]"
    words = ["-m", "mlx_optim", "lora", *flags_for(home), "--iters", 3, "--adapter-path", broken]
    done = job(tmp_path, "INT", condition, *words)
    assert done.returncode == 130 and "Saved iteration 1 in" in done.stdout, done.stderr
    assert "fallback" not in done.stderr
    assert_same_run(train("broken", "--iters", 3, "--resume"), whole)
