"""LoRA's predicted peak on a Mac beside mlx-lm's, and the prediction beside a real Mac's peaks.

Nothing is run. Both commands' steps are traced and replayed in the same way.
"""

import os
from unittest.mock import patch

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers
from mlx_lm.models import qwen3
from mlx_lm.tuner.trainer import default_loss, grad_checkpoint
from mlx_lm.tuner.utils import linear_to_lora_layers

from benchmarks.plan import metal_queue
from benchmarks.report import parser_for, publish
from benchmarks.sizes import lazy_model, planned
from mlx_optim.memory import LossGraph, Plan, UpdateGraph

RUNS = {  # whether the model is quantized, the rows, and the tokens in each
    "QLoRA, 1 x 2,048": (True, 1, 2048),
    "QLoRA, 4 x 2,048": (True, 4, 2048),
    "QLoRA, 1 x 8,192": (True, 1, 8192),
    "QLoRA, 1 x 32,768": (True, 1, 32768),
    "LoRA, 1 x 2,048": (False, 1, 2048),
    "LoRA, 4 x 2,048": (False, 4, 2048),
}
M1_MAX = {1024: 2.12, 2048: 3.75, 4096: 7.48, 8192: 21.39}
"""GiB above the weights at so many tokens, as Denis Ineshin reports them for mlx-lm.

See docs/papers/when-the-bottleneck-moved.md in https://github.com/IonDen/mlx-train-perf. The job is
Qwen3-8B in 4 bits, one row, rank 8 on all layers, AdamW and checkpointing, with MLX 0.31.2.
"""
_AS_ON_THAT_MAC = {  # that MLX had no fused backward pass for attention
    "MLX_SDPA_VJP_FALLBACK": "1",
    "MLX_MAX_MB_PER_BUFFER": "50",
    "MLX_MAX_OPS_PER_BUFFER": "50",
}


def plan_of_mlx_lm(model, rows, tokens, layers=16):
    """The step of `mlx_lm.lora --grad-checkpoint --optimizer adamw`."""
    model.freeze()
    linear_to_lora_layers(model, layers, {"rank": 8, "scale": 20.0, "dropout": 0.0})
    batch, kind = [mx.zeros((rows, n), mx.int32) for n in (tokens, 2)], type(model.layers[0])
    with patch.object(kind, "__call__", kind.__call__), metal_queue():
        grad_checkpoint(model.layers[0])
        loss = LossGraph(model.train(), default_loss, *batch)
        return Plan.of(UpdateGraph(model, mlx.optimizers.AdamW(1e-5)), [loss])


def beside_mlx_lm(name, model="1.5B"):
    is_quantized, rows, tokens = RUNS[name]
    theirs = plan_of_mlx_lm(lazy_model(model, is_quantized), rows, tokens).peak
    given = {"grad_checkpoint": True, "batch_size": rows}
    usual, small = planned(lazy_model(model, is_quantized), given, tokens, 1, (False, True))
    return {
        "Predicted GB": name,
        "mlx_lm.lora": theirs / 1e9,
        "mlx_optim lora": usual / 1e9,
        "ratio": usual / theirs,
        "with small buffers": small / 1e9,
        "ratio with them": small / theirs,
    }


def _unfused(logits, targets):
    """The cross entropy of MLX 0.31.2, which had no kernel for it."""
    scores = mx.take_along_axis(logits, targets[..., None], axis=-1).squeeze(-1)
    return mx.logsumexp(logits, axis=-1) - scores


def beside_m1_max(tokens):
    arguments = qwen3.ModelArgs(
        "qwen3",
        hidden_size=4096,
        num_hidden_layers=36,
        intermediate_size=12288,
        num_attention_heads=32,
        num_key_value_heads=8,
        head_dim=128,
        vocab_size=151_936,
        tie_word_embeddings=False,
        rms_norm_eps=1e-6,
        max_position_embeddings=40960,
        rope_theta=1e6,
    )
    model = qwen3.Model(arguments)
    model.set_dtype(mx.bfloat16)
    nn.quantize(model)
    with (
        patch.dict(os.environ, _AS_ON_THAT_MAC),
        patch.object(nn.losses, "cross_entropy", _unfused),
    ):
        plan = plan_of_mlx_lm(model, 1, tokens, layers=36)
    predicted = (plan.peak - plan.sizes["Frozen weights"]) / 2**30
    return {
        "GiB above the weights, at these tokens": tokens,
        "measured on an M1 Max": M1_MAX[tokens],
        "predicted": predicted,
        "ratio": predicted / M1_MAX[tokens],
    }


def main(argv=None):
    parser = parser_for(__doc__)
    parser.add_argument("--runs", nargs="*", choices=RUNS, default=list(RUNS))
    parser.add_argument("--tokens", nargs="*", type=int, choices=M1_MAX, default=list(M1_MAX))
    args = parser.parse_args(argv)
    tables = [list(map(beside_mlx_lm, args.runs)), list(map(beside_m1_max, args.tokens))]
    publish(args.out, "metal_lora", tables, tables)


if __name__ == "__main__":
    main()
