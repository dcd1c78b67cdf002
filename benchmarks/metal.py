"""Predicts Metal's peaks and launches, from graphs that are built and never run."""

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.models import llama

import mlx_optim as optim
from benchmarks.memory import PRECISIONS, TOKENS, loss_fn
from benchmarks.metal_launches import metal_launches, operations_per_element, recording_metal
from benchmarks.plan import metal_queue
from benchmarks.report import parser_for, publish
from benchmarks.workloads import SHAPES
from mlx_optim.cli.check.costs import THEIRS, CompiledByMlx
from mlx_optim.memory import LossGraph, Plan, UpdateGraph

_NAMES = ("hidden_size", "num_hidden_layers", "intermediate_size", "num_key_value_heads")
MODELS = {  # as TinyLlama, Llama 3.2 and Llama 2
    "1.1B": ((2048, 22, 5632, 4), 32000, False),
    "1.2B, tied": ((2048, 16, 8192, 8), 128256, True),
    "7B": ((4096, 32, 11008, 64), 32000, False),
}
OPTIMIZERS = {
    THEIRS: CompiledByMlx,
    **{x: lambda x=x: optim.AdamW(1e-5, precision=x) for x in PRECISIONS},
    "int8, guarded": lambda: optim.AdamW(1e-5, precision="int8", skip_nonfinite=True),
    "int8, per tensor": lambda: optim.AdamW(1e-5, precision="int8", skip_nonfinite="per_tensor"),
}


def peaks(model_name, optimizer):
    """Bytes per parameter, with MLX's command buffers and with small ones."""
    optimizer = OPTIMIZERS[optimizer]() if isinstance(optimizer, str) else optimizer
    sizes, vocabulary, is_tied = MODELS[model_name]
    arguments = llama.ModelArgs(
        "llama",
        **dict(zip(_NAMES, sizes)),
        num_attention_heads=sizes[0] // 64,
        rms_norm_eps=1e-5,
        vocab_size=vocabulary,
        tie_word_embeddings=is_tied,
    )
    model = llama.Model(arguments)
    model.set_dtype(mx.bfloat16)
    with recording_metal():
        update = UpdateGraph(model, optimizer)
    size = sum(weight.size for _, weight in tree_flatten(model.parameters()))
    with metal_queue():
        losses = [LossGraph(model, loss_fn, mx.arange(TOKENS + 1)[None])]
        return [Plan.of(update, losses, has_small_buffers=x).peak / size for x in (False, True)]


def lora_launches():
    guarded = {"skip_nonfinite": True, "transforms": [optim.transforms.clip_by_global_norm(1.0)]}
    for name, optimizer in {
        THEIRS: CompiledByMlx(),
        "ours": optim.AdamW(1e-5),
        "ours, guarded and clipped": optim.AdamW(1e-5, **guarded),
    }.items():
        count = metal_launches(optimizer, SHAPES["lora"], mx.float32).total()
        yield {f"AdamW on {len(SHAPES['lora'])} LoRA tensors": name, "launches": count}


def main(argv=None):
    parser = parser_for(__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    args = parser.parse_args(argv)
    memory = [
        {"Predicted bytes per parameter (with small buffers)": name}
        | {model: "{:.1f} ({:.1f})".format(*peaks(model, name)) for model in args.models}
        for name in OPTIMIZERS
    ]
    operations = [
        {"precision": x, "operations an element": operations_per_element(OPTIMIZERS[x]())}
        for x in PRECISIONS
    ]
    tables = [memory, list(lora_launches()), operations]
    publish(args.out, "metal", tables, tables)


if __name__ == "__main__":
    main()
