"""The peak that `mlx_optim lora` predicts, beside the one that MLX then measures.

The models are random, and small enough for a CPU. Each case is a whole run of the
command, with validation and saving.
"""

import gc
import io
import itertools
import json
import random
import string
import sys
import tempfile
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from tokenizers import Tokenizer, models

from benchmarks.report import parser_for, publish
from mlx_optim import cli

SIZES = {
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 2000,
    "rms_norm_eps": 1e-6,
}
ARCHITECTURES = {
    "llama": {"tie_word_embeddings": False},
    "qwen2": {"tie_word_embeddings": True},
    "gemma2": {"final_logit_softcapping": 30.0},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 256},
}
KINDS = ("LoRA", "QLoRA", "full")
VARIANTS = {
    "Plain": "",
    "Checkpointed": "--grad-checkpoint",
    "Accumulated": "--grad-accumulation-steps 2",
    "Both": "--grad-checkpoint --grad-accumulation-steps 2",
}
_UNITS = {"B": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9}


def new_model(architecture, is_quantized=False, **sizes):
    """The model, whose weights are still lazy, and its config."""
    config = {"model_type": architecture} | SIZES | ARCHITECTURES[architecture] | sizes
    module = import_module(f"mlx_lm.models.{architecture}")
    model = module.Model(module.ModelArgs.from_dict(config))
    has_experts = "num_local_experts" in config  # which MLX's CPU back end has only in float32
    model.set_dtype(mx.float32 if has_experts else mx.bfloat16)
    if is_quantized:
        config["quantization"] = {"group_size": 32, "bits": 4}
        nn.quantize(model, **config["quantization"])
    return model, config


def write_config(folder, config):
    """All of a model but its weights. Its tokens are letters."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    vocabulary = {letter: index for index, letter in enumerate(f".{string.ascii_letters}")}
    Tokenizer(models.BPE(vocabulary, [])).save(str(folder / "tokenizer.json"))
    tokenizer = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "."}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer))


def write_model(folder, architecture, is_quantized=False, **sizes):
    model, config = new_model(architecture, is_quantized, **sizes)
    write_config(folder, config)
    mx.save_safetensors(folder / "model.safetensors", dict(tree_flatten(model.parameters())))
    return folder


def write_rows(folder, train, valid):
    """Four rows for each split, of so many letters."""
    folder.mkdir()
    choices = random.Random(0).choices
    for split, length in {"train": train, "valid": valid}.items():
        rows = [{"text": "".join(choices(string.ascii_letters, k=length))} for _ in range(4)]
        (folder / f"{split}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return folder


def planned_peak(output):
    _, number, unit = next(x for x in output.splitlines() if x.startswith("Peak  ")).split()
    return float(number) * _UNITS[unit]


def planned_and_measured(model, data, flags):
    """In bytes, for two updates: the first only makes the optimizer's state."""
    iterations = 4 if "--grad-accumulation-steps" in flags else 2
    usual = f"--train --num-layers -1 --batch-size 1 --val-batches 1 --iters {iterations} {flags}"
    gc.collect()
    mx.synchronize()
    mx.clear_cache()
    mx.reset_peak_memory()
    others = mx.get_active_memory()
    with tempfile.TemporaryDirectory() as run, redirect_stdout(io.StringIO()) as output:
        paths = ["--model", str(model), "--data", str(data), "--adapter-path", run]
        if status := _without_lasting_checkpoints(
            lambda: cli.main(["lora", *paths, *usual.split()])
        ):
            raise RuntimeError(f"The run with {flags} ended with {status}.")
    return planned_peak(output.getvalue()), mx.get_peak_memory() - others


def _without_lasting_checkpoints(run):
    """mlx-lm checkpoints a layer by patching its class, which would reach the next case."""
    calls = {
        kind: vars(kind)["__call__"]
        for kind in nn.Module.__subclasses__()
        if "__call__" in vars(kind)
    }
    try:
        return run()
    finally:
        for kind, call in calls.items():
            kind.__call__ = call


def main(argv=None):
    parser = parser_for(__doc__)
    parser.add_argument("--architectures", nargs="+", choices=ARCHITECTURES, default=ARCHITECTURES)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--model", help="a real model to use instead; for QLoRA, a quantized one")
    parser.add_argument("--letters", type=int, default=126, help="in each row")
    parser.add_argument("--flags", default="", help="more flags, as in --flags='--precision int8'")
    args = parser.parse_args(argv)
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        data = write_rows(Path(folder) / "data", args.letters, args.letters)
        for name, kind in itertools.product(
            [args.model] if args.model else args.architectures, args.kinds
        ):
            model = args.model or write_model(
                Path(folder) / f"{name}-{kind}", name, kind == "QLoRA"
            )
            rows.append({"Plan / measured": f"{name}, {kind}"})
            for variant in args.variants:
                flags = (
                    f"{VARIANTS[variant]} {args.flags}{' --fine-tune-type full' * (kind == 'full')}"
                )
                planned, measured = planned_and_measured(model, data, flags)
                rows[-1][variant] = planned / measured
                print(
                    name,
                    kind,
                    variant,
                    f"{planned:,.0f} / {measured:,} = {planned / measured:.3f}",
                    file=sys.stderr,
                )
    publish(args.out, "plan", [rows], rows)


if __name__ == "__main__":
    main()
