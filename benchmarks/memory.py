"""The peak of a whole training step of a bfloat16 Llama from mlx-lm, in bytes per parameter."""

import gc
import os
from contextlib import contextmanager
from unittest.mock import patch

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers
from mlx.utils import tree_flatten
from mlx_lm.models import llama

import mlx_optim as optim
from benchmarks.contenders import nbytes
from benchmarks.report import parser_for, publish
from mlx_optim.kernels.cpu.runtime import Runtime
from mlx_optim.kernels.paths import SWITCH, choose_path

TOKENS = 16
THEIRS = "mlx.optimizers"
PRECISIONS = ("float32", "bfloat16", "int8", "int4")


def new_model(layers=24, vocabulary=2048):
    """20 million parameters, as it comes."""
    shape = {"hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 4}
    options = {"model_type": "llama", "rms_norm_eps": 1e-5, "tie_word_embeddings": False}
    arguments = llama.ModelArgs(num_hidden_layers=layers, vocab_size=vocabulary, **shape, **options)
    model = llama.Model(arguments)
    model.set_dtype(mx.bfloat16)
    return model


def loss_fn(model, tokens):
    logits = model(tokens[:, :-1]).astype(mx.float32)
    return nn.losses.cross_entropy(logits, tokens[:, 1:], reduction="mean")


@contextmanager
def on_path(path):
    """On the path "no reuse", a kernel's outputs are always new, as they are on a GPU."""
    with patch.dict(os.environ, {SWITCH: "0"} if path == "fallback" else {}):
        backend = choose_path()
        reuse = backend.reuse_memory if isinstance(backend, Runtime) else lambda _: None
        reuse(path != "no reuse")
        try:
            yield
        finally:
            reuse(True)


def measure(precision, clips=False, **options):
    """AdamW's `step_peak`."""
    if precision == THEIRS:
        return step_peak(mlx.optimizers.AdamW(1e-5), is_clipped_by_mlx=clips, **options)
    transforms = [optim.transforms.clip_by_global_norm(1.0)] * clips
    return step_peak(optim.AdamW(1e-5, precision=precision, transforms=transforms), **options)


def step_peak(optimizer, is_clipped_by_mlx=False, compiled=False, path="kernels", steps=3, **shape):
    """The bytes per parameter at rest, and the most that any step after the first holds."""
    gc.collect()
    mx.synchronize()
    others, model = mx.get_active_memory(), new_model(**shape)
    optimizer.init(model.parameters())
    state, tokens = [model.state, optimizer.state], mx.arange(TOKENS + 1)[None]

    def step(tokens):
        loss, gradients = nn.value_and_grad(model, loss_fn)(model, tokens)
        if is_clipped_by_mlx:
            gradients, _ = mlx.optimizers.clip_grad_norm(gradients, 1.0)
        optimizer.update(model, gradients)
        return loss

    step = mx.compile(step, state, state) if compiled else step
    with on_path(path):
        mx.eval(state)
        mx.eval(step(tokens), state)
        mx.synchronize()
        mx.reset_peak_memory()
        for _ in range(steps - 1):
            mx.eval(step(tokens), state)
    size = sum(weight.size for _, weight in tree_flatten(model.parameters()))
    return nbytes([model.parameters(), optimizer.state]) / size, (
        mx.get_peak_memory() - others
    ) / size


def main(argv=None):
    parser = parser_for(__doc__)
    parser.add_argument("--layers", type=int, default=24)
    args = parser.parse_args(argv)
    setups = [(THEIRS, "kernels")]
    setups += [(p, path) for path in ("kernels", "no reuse", "fallback") for p in PRECISIONS]
    rows = []
    for precision, path in setups:
        row = {"AdamW": precision, "path": None if precision == THEIRS else path, "at rest": None}
        for clips in (False, True):
            for compiled in (False, True):
                column = "peak" + ", clipping" * clips + ", in mx.compile" * compiled
                row["at rest"], row[column] = measure(
                    precision, clips, compiled=compiled, path=path, layers=args.layers
                )
        rows.append(row)
    publish(args.out, "memory", [rows], rows)


if __name__ == "__main__":
    main()
