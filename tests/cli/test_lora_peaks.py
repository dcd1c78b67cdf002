"""The peaks of a 1.5B model at 2,048 tokens a row, in GB, on the benchmark's scaled models."""

import gc

import mlx.core as mx
import pytest

from benchmarks import fit
from mlx_optim.run import report
from tiny_lm import ours

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(mx.default_device() != mx.cpu, reason="a GPU's queue holds other arrays"),
]
WEIGHTS = 3.1


@pytest.fixture
def measure(tmp_path, monkeypatch, compiled):
    """`measure(name, scale)` gives a run's peak, and what it holds between steps."""
    at_rest = []

    def note(*_):
        mx.synchronize()
        at_rest.append(mx.get_active_memory())

    monkeypatch.setattr(report.Report, "advance", note)
    monkeypatch.setattr(report, "find_spec", lambda name: None)  # no plot

    def run(name, scale, *flags):
        fit.write_inputs(tmp_path, scale)
        words = fit.words_for(tmp_path, " ".join(fit.RUNS[name]))
        gc.collect()
        mx.synchronize()
        mx.reset_peak_memory()
        others = mx.get_active_memory()
        assert ours(*words, *flags, "--adapter-path", tmp_path / "run") == 0
        return [fit.real_gigabytes(x - others, scale) for x in (mx.get_peak_memory(), at_rest[-1])]

    return run


def test_full_fine_tuning_in_int8(measure):
    peak, _ = measure("Full, int8, per tensor", 12.8, "--val-batches", 0)
    assert WEIGHTS < peak <= 7.7


@pytest.mark.parametrize(("name", "bound"), [("LoRA", 4.8), ("LoRA, 4 rows", 8.2)])
def test_lora_with_its_validation(name, bound, measure):
    """The quick scale overstates the adapters, so the bound is on what a step adds to them."""
    peak, at_rest = measure(name, 32, "--iters", 1)
    assert 0 < peak - at_rest <= bound - WEIGHTS
