"""`mlx_optim check`, on small tensors."""

import subprocess
import sys
from dataclasses import replace
from importlib import metadata

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten

from kernel_support import DIALECTS, use_gpu
from mlx_optim import __version__, cli
from mlx_optim.cli.check import agreement, costs, transformer
from mlx_optim.kernels.gpu import Gpu, device

pytestmark = pytest.mark.usefixtures("kernels", "uncompiled")


@pytest.fixture
def report(monkeypatch, capsys):
    monkeypatch.setattr(transformer, "size_for_device", lambda: transformer.Size(64, 1, 2))
    monkeypatch.setattr(agreement, "_CHECKED", {"matrix": (33, 35)})
    for name, value in {"UPDATED_LAYERS": 0, "_WARM_UPS": 1, "_ROUNDS": 1}.items():
        monkeypatch.setattr(costs, name, value)
    monkeypatch.setattr(costs, "bandwidth", lambda: 1e9)
    for module in (agreement, costs):
        monkeypatch.setattr(module, "SETUPS", [(mx.float32, "float32"), (mx.bfloat16, "int8")])
    return lambda: (cli.main(["check"]), capsys.readouterr().out)


@pytest.mark.slow
def test_the_report_is_markdown_with_paths_and_costs(report):
    status, text = report()
    assert status == 0
    assert all(not line or line.startswith(("### ", "| ")) for line in text.splitlines())
    assert f"| {mx.__version__} |" in text and "| LoRA | mlx.optimizers, compiled |" in text
    assert "| AdamW | bfloat16 | int8 | generated " in text
    assert "| Adafactor | bfloat16 | int8 | generated " in text and "**no**" not in text


def test_it_says_why_the_fallback_runs_and_needs_no_installed_package(report, monkeypatch):
    monkeypatch.setattr(metadata.Distribution, "discover", lambda **_: iter(()))
    monkeypatch.setenv("MLX_OPTIM_KERNELS", "0")
    status, text = report()
    assert status == 0 and "| fallback: MLX_OPTIM_KERNELS is off |" in text
    assert f"| {mx.__version__} | {__version__} |" in text


@pytest.mark.slow
@pytest.mark.parametrize("has_trial", [True, False], ids=["caught at first use", "missed there"])
def test_a_disagreement_is_a_failure(has_trial, report, monkeypatch):
    spellings = DIALECTS[0].spellings | {"divide": "{0} / {1} * 1.5f"}
    use_gpu(Gpu(replace(DIALECTS[0], spellings=spellings)), monkeypatch)
    if not has_trial:
        monkeypatch.setattr(device, "try_kernel", lambda *_: None)
    for table in ("updates", "steps"):
        monkeypatch.setattr(costs, table, lambda *_: [{"ms": ""}])
    status, text = report()
    assert status == 1 and "**no**" in text and "the weight differs" in text


@pytest.mark.parametrize(("fallback", "is_said"), [(1.0, True), (3.0, False)])
def test_it_says_when_a_kernel_is_slower_than_the_fallback(fallback, is_said, monkeypatch):
    times = iter([2.0, fallback])
    monkeypatch.setattr(costs, "_update_cost", lambda *_: (next(times), 50))
    row = next(costs.updates(None, bandwidth=100))
    assert ("slower" in row["The fallback, ms"]) == is_said and row["Of the bandwidth"] == "25%"


def test_the_model_has_the_size_that_is_reported():
    size = transformer.Size(128, 3, 2)
    weights = tree_flatten(transformer.Transformer(size).parameters())
    assert sum(x.size for _, x in weights) == pytest.approx(size.parameters(3), rel=0.01)
    adapters = tree_flatten(transformer.Transformer(size, True).trainable_parameters())
    assert len(adapters) == 3 * 7 * 2 and {x.dtype for _, x in adapters} == {mx.float32}


def test_it_runs_as_a_module():
    done = subprocess.run([sys.executable, "-m", "mlx_optim"], capture_output=True, text=True)
    assert done.returncode == 2 and "usage: mlx_optim" in done.stderr
