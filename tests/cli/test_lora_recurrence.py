"""A gated delta rule in segments, against mlx-lm's own loop."""

import mlx.core as mx
import pytest
from mlx_lm.models import gated_delta

from benchmarks import plan as benchmark
from mlx_optim.cli.lora.recurrence import in_segments, looping
from support import assert_close


@pytest.mark.parametrize("tokens", [1, 16, 37])
@pytest.mark.parametrize("is_masked", [False, True])
def test_the_results_and_gradients_are_mlx_lms(tokens, is_masked, uncompiled):
    shapes = [(2, tokens, *rest) for rest in [(1, 4), (1, 4), (2, 3), (2,), (2,)]]
    inputs = [0.5 * mx.random.uniform(shape=shape) for shape in [*shapes, (2, 2, 3, 4)]]
    cotangents = [mx.random.normal(shape) for shape in (shapes[2], inputs[-1].shape)]
    mask = mx.random.bernoulli(0.8, (2, tokens)) if is_masked else None

    def differentiated():
        return mx.vjp(lambda *x: gated_delta.gated_delta_ops(*x, mask), inputs, cotangents)

    with looping(in_segments):
        found = differentiated()
    assert_close(found, differentiated(), atol=1e-6)


@pytest.mark.slow
@pytest.mark.skipif(mx.default_device() != mx.cpu, reason="so small a model lies in a GPU's queue")
def test_a_long_row_takes_no_more_than_its_plan(tmp_path, compiled):
    """In mlx-lm's loop it takes half as much again."""
    model = benchmark.write_model(tmp_path / "model", "qwen3_5")
    data = benchmark.write_rows(tmp_path / "data", 254, 2)
    planned, measured = benchmark.planned_and_measured(model, data, "--iters 1 --grad-checkpoint")
    assert 0.95 <= planned / measured <= 1.15
