"""The peaks of a 1.5B model at 2,048 tokens a row, on the benchmark's smaller scale."""

import gc

import mlx.core as mx
import pytest
from mlx_lm.models import llama

from benchmarks import fit
from mlx_optim.cli.lora import report
from tiny_lm import ours

SCALE = 32
BOUNDS = {  # in GB at the real size: the most for the peak, and what is held between steps
    "Full, int8, per tensor": (7.7, 5.9),
    "Full, int8, per tensor, 4 rows": (10.3, 5.9),
    "LoRA": (4.8, 3.1),
    "LoRA, 4 rows": (8.2, 3.1),
}


@pytest.fixture(scope="module")
def scaled(tmp_path_factory):
    fit.write_inputs(home := tmp_path_factory.mktemp("scaled"), SCALE)
    return home


@pytest.mark.slow
@pytest.mark.skipif(mx.default_device() != mx.cpu, reason="a GPU's queue holds other arrays")
@pytest.mark.parametrize("name", BOUNDS)
def test_a_run_adds_no_more_than_its_bound_leaves(name, scaled, tmp_path, monkeypatch, compiled):
    """What is held between steps is left out: this scale overstates the state and the adapters."""
    at_rest = []

    def measure(*_):
        mx.synchronize()
        at_rest.append(mx.get_active_memory())

    monkeypatch.setattr(report.Report, "advance", measure)
    monkeypatch.setattr(llama.TransformerBlock, "__call__", llama.TransformerBlock.__call__)
    monkeypatch.setattr(report, "find_spec", lambda name: None)  # no plot
    gc.collect()
    mx.synchronize()
    mx.reset_peak_memory()
    assert ours(*fit.words_for(scaled, " ".join(fit.RUNS[name])), "--adapter-path", tmp_path) == 0
    peak, rest = BOUNDS[name]
    assert fit.real_gigabytes(mx.get_peak_memory() - at_rest[-1], SCALE) <= peak - rest
