"""`mlx_optim check`, on small tensors."""

import subprocess
import sys
from dataclasses import replace

import mlx.core as mx
import pytest

from kernel_support import DIALECTS, use_gpu
from mlx_optim import cli
from mlx_optim.cli import check
from mlx_optim.kernels.gpu import Gpu, device

pytestmark = pytest.mark.usefixtures("kernels", "uncompiled")


@pytest.fixture
def report(monkeypatch, capsys):
    monkeypatch.setattr(check, "_TIMED", [(64, 64)])
    monkeypatch.setattr(check, "_CHECKED", {"matrix": (33, 35)})
    monkeypatch.setattr(check, "_SETUPS", [check._SETUPS[0], (mx.bfloat16, "int8")])
    return lambda: (cli.main(["check"]), capsys.readouterr().out)


@pytest.mark.slow
def test_the_report_is_markdown_with_paths_and_costs(report):
    status, text = report()
    assert status == 0
    assert all(not line or line.startswith(("### ", "| ")) for line in text.splitlines())
    assert f"| {mx.__version__} |" in text and "| mlx.optimizers in mx.compile |" in text
    assert "| AdamW | bfloat16 | int8 | one " in text
    assert "around the rule's graph: it reduces over elements | yes |" in text


def test_it_says_why_the_graph_runs(report, monkeypatch):
    monkeypatch.setenv("MLX_OPTIM_KERNELS", "0")
    status, text = report()
    assert status == 0 and "| graph: MLX_OPTIM_KERNELS is off |" in text


@pytest.mark.parametrize("has_trial", [True, False], ids=["caught at first use", "missed there"])
def test_a_disagreement_is_a_failure(has_trial, report, monkeypatch):
    spellings = DIALECTS[0].spellings | {"divide": "{0} / {1} * 1.5f"}
    use_gpu(Gpu(replace(DIALECTS[0], spellings=spellings)), monkeypatch)
    if not has_trial:
        monkeypatch.setattr(device, "try_kernel", lambda *_: None)
    status, text = report()
    assert status == 1 and "**no**" in text and "the weight differs" in text


def test_it_runs_as_a_module():
    done = subprocess.run([sys.executable, "-m", "mlx_optim"], capture_output=True, text=True)
    assert done.returncode == 2 and "usage: mlx_optim" in done.stderr
