"""Predicted peaks, beside those that MLX then measures.

The models are random, and small enough for a CPU. For `predict_peak`, each case is a whole step.
For `mlx_optim lora`, it is a whole run of the command, with validation and saving. The CPU's queue
is kept full, so the measured peak is the highest that the run can reach.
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
from functools import partial
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from tokenizers import Tokenizer, models

from benchmarks.full_queue import full_queue
from benchmarks.report import parser_for, publish
from mlx_optim import SOAP, Adafactor, AdamW, Muon, cli
from mlx_optim.memory import predict_peak
from mlx_optim.training import Ema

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
    "qwen3_5": {
        "full_attention_interval": 2,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
    },
}
KINDS = ("LoRA", "QLoRA", "full")
VARIANTS = {
    "Plain": "",
    "Checkpointed": "--grad-checkpoint",
    "Accumulated": "--grad-accumulation-steps 2",
    "Both": "--grad-checkpoint --grad-accumulation-steps 2",
}
_UNITS = {"B": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9}

OPTIMIZERS = {
    "AdamW": lambda: AdamW(1e-3),
    "Adafactor": Adafactor,
    "Muon": lambda: Muon(1e-3),
    "SOAP": lambda: SOAP(1e-3),
    "Ema(AdamW)": lambda: Ema(AdamW(1e-3)),
}


def cnn():
    model = nn.Sequential(
        *(nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm(32), nn.ReLU()),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(64, 128, 3, stride=2, padding=1), nn.ReLU()),
        *(lambda x: x.flatten(1), nn.Linear(2048, 128), nn.ReLU(), nn.Linear(128, 10)),
    )
    return model, mx.random.normal((16, 16, 16, 3)), mx.random.randint(0, 10, (16,))


def lstm():
    layers = (nn.LSTM(128, 128), lambda states: states[0])
    model = nn.Sequential(nn.Embedding(500, 128), *layers, nn.Linear(128, 500))
    return model, *mx.random.randint(0, 500, (2, 16, 24))


def transformer():
    encoder = _UnmaskedEncoder(num_layers=3, dims=128, num_heads=4, dropout=0.1)
    model = nn.Sequential(nn.Embedding(500, 128), encoder, nn.Linear(128, 500))
    return model, *mx.random.randint(0, 500, (2, 4, 32))


class _UnmaskedEncoder(nn.TransformerEncoder):
    def __call__(self, x):
        return super().__call__(x, mask=None)


MODELS = {"CNN": cnn, "LSTM": lstm, "transformer": transformer}
"""Each gives a model, its inputs and its targets."""


def classification_loss(model, inputs, targets):
    return nn.losses.cross_entropy(model(inputs), targets, reduction="mean")


@full_queue()
def predicted_and_measured(new_case, new_optimizer, steps=3):
    """In bytes. The first step only makes the optimizer's state, so it is not measured."""
    others = _settled_memory()
    (model, *batch), optimizer = new_case(), new_optimizer()
    predicted = predict_peak(model, optimizer, classification_loss, *batch).peak
    captured = [model.state, mx.random.state]
    gradients_of = nn.value_and_grad(model, partial(classification_loss, model))
    compiled = mx.compile(gradients_of, captured, captured)
    for step in range(steps):
        if step == 1:
            _settled_memory()
        loss = optimizer.minimize(model, lambda: compiled(*batch))
        mx.eval(model.state, optimizer.state, loss)
        mx.synchronize()
    return predicted, mx.get_peak_memory() - others


def _settled_memory():
    """Start a measurement, and return the bytes that are in use."""
    gc.collect()
    mx.synchronize()
    mx.clear_cache()
    mx.reset_peak_memory()
    return mx.get_active_memory()


def metal_queue():
    """A context in which plans are for Metal's queue and attention, on any machine."""
    return patch("mlx_optim.memory.queues.is_for_metal", lambda: True)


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


@full_queue()
def planned_and_measured(model, data, flags):
    """In bytes, for two updates: the first only makes the optimizer's state."""
    iterations = 4 if "--grad-accumulation-steps" in flags else 2
    usual = f"--train --num-layers -1 --batch-size 1 --val-batches 1 --iters {iterations} {flags}"
    others = _settled_memory()
    with tempfile.TemporaryDirectory() as run, redirect_stdout(io.StringIO()) as output:
        paths = ["--model", str(model), "--data", str(data), "--adapter-path", run]
        if status := cli.main(["lora", *paths, *usual.split()]):
            raise RuntimeError(f"The run with {flags} ended with {status}.")
    return planned_peak(output.getvalue()), mx.get_peak_memory() - others


def _ratio(case, predicted, measured):
    print(*case, f"{predicted:,.0f} / {measured:,} = {predicted / measured:.3f}", file=sys.stderr)
    return predicted / measured


def step_rows(args):
    for name in args.steps:
        yield {"predict_peak / measured": name} | {
            # SOAP refreshes its bases after ten steps.
            x: _ratio((name, x), *predicted_and_measured(MODELS[name], OPTIMIZERS[x], steps=12))
            for x in args.optimizers
        }


def run_rows(args, folder):
    data = write_rows(folder / "data", args.letters, args.letters)
    for name, kind in itertools.product(
        [args.model] if args.model else args.architectures, args.kinds
    ):
        model = args.model or write_model(folder / f"{name}-{kind}", name, kind == "QLoRA")
        flags = f"{args.flags} --fine-tune-type full" if kind == "full" else args.flags
        yield {"Plan / measured": f"{name}, {kind}"} | {
            x: _ratio((name, kind, x), *planned_and_measured(model, data, f"{VARIANTS[x]} {flags}"))
            for x in args.variants
        }


def main(argv=None):
    parser = parser_for(__doc__)
    parser.add_argument("--steps", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=OPTIMIZERS)
    parser.add_argument(
        "--architectures", nargs="*", choices=ARCHITECTURES, default=list(ARCHITECTURES)
    )
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--model", help="a real model to use instead; for QLoRA, a quantized one")
    parser.add_argument("--letters", type=int, default=126, help="in each row")
    parser.add_argument("--flags", default="", help="more flags, as in --flags='--precision int8'")
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        results = {"steps": list(step_rows(args)), "runs": list(run_rows(args, Path(folder)))}
    publish(args.out, "plan", results.values(), results)


if __name__ == "__main__":
    main()
