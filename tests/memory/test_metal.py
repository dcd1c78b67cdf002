"""The plan of Metal's fused primitives. The expected buffers are those of MLX 0.32.5."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers
import pytest

from benchmarks import metal_lora
from benchmarks.plan import metal_queue
from mlx_optim.memory import LossGraph, Plan, UpdateGraph

HEADS, KV_HEADS = 8, 2


def added_bytes(weights, loss_fn, *batch, is_training=True):
    model = nn.Module()
    model.weights = weights
    with metal_queue():
        loss = LossGraph(model, loss_fn, *batch, is_training=is_training)
        plan = Plan.of(UpdateGraph(model, mlx.optimizers.SGD(0.1)), [loss])
    return plan.peak - plan.sizes["Trained weights"] - plan.sizes["Optimizer state"]


def of_attention(tokens, size=128, is_training=True, **options):
    def loss(model):
        attend = mx.fast.scaled_dot_product_attention
        return attend(*model.weights, scale=1.0, **{"mask": "causal"} | options).sum()

    qkv = [mx.zeros((1, n, tokens, size), mx.bfloat16) for n in (HEADS, KV_HEADS, KV_HEADS)]
    return added_bytes(qkv, loss, is_training=is_training)


def test_the_backward_pass_holds_tiles_and_float32_sums():
    scores, q, k = HEADS * 1024 * 1024, HEADS * 8192 * 128, KV_HEADS * 8192 * 128
    tiles = (4 + 2 + 2) * scores + (4 + 3 * 2) * q // 8 + 4 * k // 8
    gradients_and_sums = (2 + 4) * (q + 2 * k)
    output_and_copies = 3 * 2 * q  # the output and its cotangent are not in row-major order
    expected = tiles + gradients_and_sums + output_and_copies
    assert expected <= of_attention(8192) <= 1.15 * expected


@pytest.mark.parametrize(
    "options, is_fused_in_training, is_fused_in_validation",
    [
        ({"mask": None}, True, True),
        ({"size": 80}, True, True),
        ({"size": 256}, True, False),
        ({"size": 32}, False, False),
        ({"mask": mx.ones((1, 16384), mx.bool_)}, False, True),
        ({"sinks": mx.zeros(HEADS, mx.bfloat16)}, False, True),
        ({"window_size": 512}, False, True),
    ],
)
def test_which_attention_is_fused(options, is_fused_in_training, is_fused_in_validation):
    all_scores = 2 * HEADS * 16384**2
    assert (of_attention(16384, **options) < all_scores) == is_fused_in_training
    assert (
        of_attention(16384, is_training=False, **options) < all_scores
    ) == is_fused_in_validation


def test_mlxs_switch_turns_it_off(monkeypatch):
    monkeypatch.setenv("MLX_SDPA_VJP_FALLBACK", "1")
    assert of_attention(16384) > 2 * HEADS * 16384**2


def test_the_cross_entropy_holds_only_the_logits_and_their_gradient():
    model, x = nn.Linear(8, 50_000, bias=False), mx.zeros((4096, 8), mx.bfloat16)
    model.set_dtype(mx.bfloat16)

    def loss(model, x):
        return nn.losses.cross_entropy(model.weights(x), mx.zeros(4096, mx.int32), reduction="mean")

    assert added_bytes(model, loss, x) == pytest.approx(2 * 2 * 4096 * 50_000, rel=0.01)


@pytest.mark.parametrize(
    "layer", [nn.RMSNorm(128), nn.RoPE(128), lambda x: mx.fast.rms_norm(x, None, 1e-6)]
)
def test_a_norm_or_a_rotation_makes_no_float32_copies(layer):
    model = [mx.zeros((4, 1024, 128), mx.bfloat16)]
    if isinstance(layer, nn.Module):
        layer.set_dtype(mx.bfloat16)
    added = added_bytes(model, lambda model: layer(model.weights[0]).sum())
    assert 2 * model[0].nbytes <= added <= 4.1 * model[0].nbytes


@pytest.mark.slow
def test_the_prediction_is_near_a_real_macs_peak(compiled):
    assert 0.9 <= metal_lora.beside_m1_max(4096)["ratio"] <= 1.15


@pytest.mark.slow
def test_qlora_fits_in_a_third_of_mlx_lms_peak(compiled):
    assert metal_lora.beside_mlx_lm("QLoRA, 4 x 2,048")["ratio with them"] <= 1 / 3
