"""The model of Metal's queue, on cases worked out by hand from MLX's source, and what it says."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers
import pytest

from benchmarks import metal
from benchmarks.plan import metal_queue
from mlx_optim.cli.lora.planning import needs_small_buffers
from mlx_optim.cli.lora.settings import Settings
from mlx_optim.memory import Limit, predict_peak
from mlx_optim.memory.graph import Array, Node
from mlx_optim.memory.queues import MEGABYTES, MetalQueue
from mlx_optim.memory.replay import most_at_once, replay

MI = 1 << 20


def extra_tensors(count, elements, queue, name="CustomKernel", itemsize=4):
    """How many more than `count` tensors exist at once, while each is replaced by one launch."""
    old = [Array((elements,), itemsize) for _ in range(count)]
    nodes = [Node(name, [x], [Array(x.shape, itemsize)]) for x in old]
    buffers = replay(nodes, [node.outputs[0] for node in nodes], old, queue)
    return most_at_once(buffers) / old[0].nbytes - count


def test_small_launches_fill_a_command_buffer_by_their_number():
    assert extra_tensors(1000, 10, queue := MetalQueue()) == 11 * 41
    assert queue.committed == 1000 // 41


@pytest.mark.parametrize("itemsize", [1, 4])
def test_large_ones_fill_it_by_their_elements_whatever_their_bytes(itemsize):
    """Each launch binds 2 x 4 Mi elements, so the sixth passes 40, and the first passes 4."""
    assert extra_tensors(100, 4 * MI, MetalQueue(), itemsize=itemsize) == 11 * 6
    assert extra_tensors(100, 4 * MI, MetalQueue(megabytes=4), itemsize=itemsize) == 11


def test_mlxs_own_elementwise_kernels_reuse_their_input_and_ours_do_not():
    assert extra_tensors(5, MI, MetalQueue(), "Exp") == 0
    assert extra_tensors(5, MI, MetalQueue()) == 5


def test_an_input_that_is_still_retained_cannot_be_reused():
    old = Array((MI,), 4)
    first, second = Node("Sum", [old], [Array((), 4)]), Node("Exp", [old], [Array((MI,), 4)])
    buffers = replay([first, second], [*first.outputs, *second.outputs], [old], MetalQueue())
    assert most_at_once(buffers) == 2 * old.nbytes + 4


def test_a_plain_step_of_mlxs_is_predicted_too(uncompiled):
    model, batch = nn.Linear(1000, 1000, bias=False), [mx.ones((1, 1000))]
    with metal_queue():
        plan = predict_peak(model, mlx.optimizers.SGD(0.1), lambda model, x: model(x).sum(), *batch)
    # The weight, MLX's unused momentum, and the gradient. The two operations work in place.
    assert plan.peak == pytest.approx(3 * 4e6, rel=0.01)


@pytest.mark.parametrize(
    ("name", "at_rest", "bound"), [("int8", 4, 5.0), ("int4", 3, 4.0), ("int8, per tensor", 4, 5.0)]
)
def test_the_predicted_peak_of_a_1b_model(name, at_rest, bound, compiled):
    usual, small = metal.peaks("1.1B", name)
    assert at_rest < small <= min(usual, bound)


def test_bfloat16_state_peaks_as_compiled_mlx_does_and_lower_in_small_buffers(compiled):
    ours, theirs = metal.peaks("1.1B", "bfloat16"), metal.peaks("1.1B", metal.THEIRS)
    assert 6 < ours[0] == pytest.approx(theirs[0], rel=0.001) and ours[1] <= theirs[1]


@pytest.mark.parametrize(
    ("kind", "chosen", "expected"),
    [("full", "", [{MEGABYTES: 4}]), ("lora", "", []), ("full", "20", [])],
)
def test_the_command_asks_for_small_buffers_where_it_trains_large_tensors(
    kind, chosen, expected, monkeypatch
):
    asked, real = [], mx.config.scoped_update
    monkeypatch.setattr(mx.metal, "is_available", lambda: True)
    monkeypatch.setattr(mx.config, "scoped_update", lambda **x: asked.append(x) or real(**x))
    monkeypatch.setenv(MEGABYTES, chosen)
    settings = Settings(train=True, fine_tune_type=kind)
    with Limit(10**9, 10**9, False).enforced(needs_small_buffers(settings)):
        assert asked == expected
