"""Models whose weights are divided between real processes get one process's numbers."""

from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import pytest

import mlx_optim as optim
from benchmarks.ranks import launch
from mlx_optim.memory.ranks import FakeGroup, without_exchanges
from mlx_optim.training.recompute import checkpointed
from mlx_optim.tree.shards import Sharding
from support import assert_identical

SCRIPT = Path(__file__).with_name("split_ranks.py")
UNEVEN = ["quantized_state_is_the_whole_tensors", "no_rank_holds_the_whole", "marks_and_masks"]
"""The cases that depend on where a tensor is cut."""
QUICK = [
    *UNEVEN,
    "chunked_loss_and_diagnosis",
    "weights_read_outside_their_modules_call",
    "refusals",
    "each_rank_resumes_its_own_random_state",
]


def test_two_ranks_match_one_process(tmp_path, uncompiled):
    launch(2, tmp_path, SCRIPT, tmp_path, *QUICK)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "cases"),
    [
        (2, ["recipes", "rules", "files", "compiled"]),
        (2, ["kernels", "recipes", "files"]),
        (4, [*UNEVEN, "files", "with_sum_scatter"]),
    ],
    ids=["2", "2, on generated kernels", "4"],
)
def test_every_rule_file_and_compiled_step(ranks, cases, tmp_path):
    launch(ranks, tmp_path, SCRIPT, tmp_path, *cases)


def test_one_process_keeps_its_weights_whole():
    model = nn.Linear(4, 4)
    assert optim.distributed.shard_weights(model) is model and type(model) is nn.Linear


def test_segments_that_cannot_have_divided_a_layer_are_refused():
    with pytest.raises(optim.BuildError, match="segments=3 cannot have divided 'weight'"):
        optim.distributed.mark_sharded(nn.Linear(4, 4), "all-to-sharded", segments=3)


def test_a_checkpointed_layer_repeats_its_noise_and_counts_its_batch_once(either_mode):
    def noisy(x):
        fixed = mx.random.uniform(0, 1, x.shape, mx.float32, mx.array([1, 2], mx.uint32))
        return x * mx.random.normal(x.shape) * mx.random.randint(1, 9, x.shape) * fixed

    def run(call):
        mx.random.seed(0)
        layers = nn.Linear(8, 8), nn.Dropout(0.5), nn.BatchNorm(8), noisy, nn.Dropout(0.5)
        model = nn.Sequential(*layers)
        x, state = mx.random.normal((4, 8)), [model.state, mx.random.state]
        differentiate = nn.value_and_grad(model, lambda: call(model, x).sum())
        return [mx.compile(differentiate, state, state)(), model.parameters(), mx.random.uniform()]

    assert_identical(run(lambda m, x: checkpointed(m, type(m).__call__, x)), run(lambda m, x: m(x)))


def test_a_tensor_with_more_elements_than_an_axis_may_have_is_divided():
    experts = mx.zeros((256, 2048, 7168), mx.bfloat16)  # never evaluated
    sharding = Sharding.of((64, 2048, 7168), 0, FakeGroup(4))
    with without_exchanges(4):
        shard = sharding.cut(experts)
        assert (shard.shape, sharding.gather(shard).shape) == ((64, 2048, 7168), experts.shape)
