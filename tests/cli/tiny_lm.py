"""A tiny random Llama whose tokens are characters, its data, and ways to run both commands."""

import json
import string
import sys
from pathlib import Path
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm import lora
from mlx_lm.models import llama
from mlx_lm.tuner import callbacks
from tokenizers import Tokenizer, decoders, models

from mlx_optim import cli

ROOT = Path(__file__).parents[2]
CONFIG = {
    "model_type": "llama",
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "rms_norm_eps": 1e-5,
    "vocab_size": len(string.printable),
}
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
AS_MLX_LM = ("--batches", "mlx_lm")


def write_model(folder, dtype=mx.float32, bits=None, seed=0, quantizes=None, **sizes):
    mx.random.seed(seed)
    config = CONFIG | sizes
    model = llama.Model(llama.ModelArgs.from_dict(config))
    model.set_dtype(dtype)
    if bits:
        config["quantization"] = {"group_size": 32, "bits": bits}
        nn.quantize(model, **config["quantization"], class_predicate=quantizes)
    folder.mkdir()
    mx.save_safetensors(folder / "model.safetensors", dict(tree_flatten(model.parameters())))
    (folder / "config.json").write_text(json.dumps(config))
    letters = {letter: index for index, letter in enumerate(string.printable)}
    tokenizer = Tokenizer(models.BPE(letters, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "\f"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": TEMPLATE}))
    return folder


def sums(numbers):
    return [{"prompt": f"{n}+{n}", "completion": f"is {2 * n}"} for n in numbers]


def write_data(folder, **splits):
    """With batches of 2, an epoch is four iterations."""
    folder.mkdir()
    usual = {"train": sums(range(9)), "valid": sums(range(9, 15)), "test": sums(range(15, 21))}
    for split, rows in (usual | splits).items():
        (folder / f"{split}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return folder


def flags_for(home):
    """`home` holds a `model` and its `data`."""
    short = "--train --num-layers 1 --batch-size 2 --iters 9 --learning-rate 1e-2 --val-batches 2"
    often = "--steps-per-eval 3 --steps-per-report 2 --save-every 4"
    return ["--model", home / "model", "--data", home / "data", *short.split(), *often.split()]


def ours(*words):
    return cli.main(["lora", *map(str, words)])


class Records(list):
    on_train_loss_report = on_val_loss_report = list.append


def theirs(*words):
    """Runs mlx_lm.lora, and returns what it reported."""
    records = Records()
    with (
        mock.patch.dict(callbacks.SUPPORT_CALLBACK, records=lambda **_: records),
        mock.patch.object(sys, "argv", ["lora", *map(str, words), "--report-to", "records"]),
    ):
        lora.main()
    return records


def log_of(folder):
    return [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]


def figures(records, keys=("train_loss", "val_loss", "learning_rate", "trained_tokens")):
    """By iteration and name, without those that are measured."""
    return {f"{r['iteration']} {key}": r[key] for r in records for key in keys if key in r}


def shared_figures(records):
    """Those that mlx-lm has too. It validates before an iteration's update, and we after."""
    return figures(r for r in records if "val_loss" not in r or r["iteration"] == 0)


def adapters_of(folder):
    return mx.load(str(folder / "adapters.safetensors"))


def assert_same_run(folder, expected):
    files = [
        {f.name: f.read_bytes() for f in x.glob("*adapters.safetensors")}
        for x in (folder, expected)
    ]
    assert files[0].keys() == files[1].keys() and files[0] == files[1]
    keys = (
        "train_loss",
        "val_loss",
        "learning_rate",
        "trained_tokens",
        "grad_norm",
        "skipped_steps",
    )
    logs = [log_of(folder), log_of(expected)]
    assert len(logs[0]) == len(logs[1]) and figures(logs[0], keys) == figures(logs[1], keys)
