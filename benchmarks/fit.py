"""The peak of a real fine-tune, through `mlx_optim lora` and `mlx_lm.lora`, on a scaled model.

The model is Qwen2.5-1.5B's shape with its widths, vocabulary and 2,048 tokens divided by 12.8, and
with all its layers and heads. Every large array is then 1/12.8² of its size, so the peaks are
multiplied by 12.8² again.
"""

import json
import os
import random
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models import llama
from mlx_lm.tuner.trainer import default_loss
from tokenizers import Tokenizer, models

from benchmarks.report import parser_for, publish
from mlx_optim.cli.lora.loss import loss_for
from mlx_optim.cli.lora.model import adapt
from mlx_optim.cli.lora.rules import complete

SCALES = (12.8, 32.0)
"""Each leaves whole sizes, an even head width, and rows that mlx-lm does not pad.

32 is quicker, but overstates full fine-tuning: the optimizer treats small tensors differently.
"""
TOKENS = 2048
DIVIDED = {"hidden_size": 1536, "intermediate_size": 8960, "vocab_size": 151_936}
KEPT = {
    "model_type": "llama",
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
    "rms_norm_eps": 1e-6,
}
ADAPTERS = {"rank": 1, "scale": 20.0, "dropout": 0.0}
"""The rank is a width too. This one stands for a rank as large as the scale."""

PER_TENSOR = "--per-tensor --max-grad-norm 1"
_ALL_WEIGHTS = "--fine-tune-type full --num-layers -1"
_FULL = f"{_ALL_WEIGHTS} --grad-checkpoint"
_LORA = "--fine-tune-type lora --num-layers 16 --grad-checkpoint"  # 16 is mlx-lm's default
_ACCUMULATING = f"{_FULL} --grad-accumulation-steps 2"
RUNS = {  # the flags for both commands, and those for ours alone
    "Full, int8, per tensor": (_FULL, f"--precision int8 {PER_TENSOR}"),
    "Full, int4, per tensor": (_FULL, f"--precision int4 {PER_TENSOR}"),
    "Full, int8, per tensor, 4 rows": (f"{_FULL} --batch-size 4", f"--precision int8 {PER_TENSOR}"),
    "LoRA": (_LORA, ""),
    "LoRA, 4 rows": (f"{_LORA} --batch-size 4", ""),
    "LoRA, all layers, 4 rows": (f"{_LORA} --batch-size 4 --num-layers -1", ""),
    "Full, defaults": (_FULL, ""),
    "Full, defaults, not checkpointed": (_ALL_WEIGHTS, ""),
    "Full, float32": (_FULL, "--precision float32"),
    "Full, per tensor": (_FULL, PER_TENSOR),
    "Full, defaults, accumulating 2": (_ACCUMULATING, ""),
    "Full, int8, per tensor, accumulating 2": (_ACCUMULATING, f"--precision int8 {PER_TENSOR}"),
}
TIMED = {  # the kind of fine-tuning, and whether the head is trained
    "LoRA": ("lora", False),
    "Full": ("full", False),
    "Full, with embeddings": ("full", True),
}
OURS, THEIRS = "mlx_optim lora", "mlx_lm.lora"
_CALLS = {
    OURS: "from mlx_optim.cli import main; assert main(['lora', *sys.argv[1:]]) == 0",
    THEIRS: "from mlx_lm.lora import main; main()",
}


def config_for(scale):
    return KEPT | {name: round(size / scale) for name, size in DIVIDED.items()}


def new_model(scale):
    mx.random.seed(0)
    model = llama.Model(llama.ModelArgs.from_dict(config_for(scale)))
    model.set_dtype(mx.bfloat16)
    return model


def write_inputs(home, scale):
    """The model, a tokenizer of letters, and rows of the scaled length with their end token."""
    (model := home / "model").mkdir()
    weights = dict(tree_flatten(new_model(scale).parameters()))
    mx.save_safetensors(model / "model.safetensors", weights)
    (model / "config.json").write_text(json.dumps(config_for(scale)))
    vocabulary = {letter: index for index, letter in enumerate(f".{string.ascii_letters}")}
    Tokenizer(models.BPE(vocabulary, [])).save(str(model / "tokenizer.json"))
    tokenizer = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "."}
    (model / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    (data := home / "data").mkdir()
    choices, letters = random.Random(0).choices, round(TOKENS / scale) - 1
    for split in ("train", "valid"):
        rows = [{"text": "".join(choices(string.ascii_letters, k=letters))} for _ in range(8)]
        (data / f"{split}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    (home / "config.yaml").write_text(json.dumps({"lora_parameters": ADAPTERS}))


def words_for(home, flags, updates=2):
    """The first update makes the optimizer's state, so the peak needs a second."""
    iterations = updates * (2 if "--grad-accumulation-steps" in flags else 1)
    usual = f"--train --optimizer adamw --batch-size 1 --iters {iterations}"
    paths = {"--model": "model", "--data": "data", "--config": "config.yaml"}
    inputs = [word for flag, name in paths.items() for word in (flag, str(home / name))]
    return [*inputs, *f"{usual} --val-batches 1 {flags}".split()]


def real_gigabytes(size, scale):
    return size * scale**2 / 1e9


def peak(command, home, flags, updates=2):
    """That of the whole command in a process of its own, in bytes."""
    code = f"import sys, mlx.core as mx; {_CALLS[command]}; print(mx.get_peak_memory())"
    with tempfile.TemporaryDirectory() as run:
        words = [*words_for(home, flags, updates), "--adapter-path", os.path.join(run, "adapters")]
        done = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command} {flags} failed:\n{done.stderr}")
    return int(done.stdout.split()[-1])


def peaks(names, scale, updates):
    rows, theirs = [], {}
    with tempfile.TemporaryDirectory() as folder:
        write_inputs(home := Path(folder), scale)
        for name in names:
            print(name, file=sys.stderr)
            shared, own = RUNS[name]
            if shared not in theirs:
                theirs[shared] = real_gigabytes(peak(THEIRS, home, shared, updates), scale)
            ours = real_gigabytes(peak(OURS, home, f"{shared} {own}", updates), scale)
            rows.append({"Peak in GB": name, THEIRS: theirs[shared], OURS: ours})
    return rows


def adapted_model(scale, **given):
    if given.get("fine_tune_type") != "full":
        given["lora_parameters"] = ADAPTERS
    settings = complete({"train": True, "num_layers": 16} | given)
    adapt(model := new_model(scale), settings)
    return model, loss_for(model, settings)[0]


def best_times(contenders, scale, rounds):
    """The best of two compiled forward and backward passes, taken in turns, and their ratio."""
    tokens, vocabulary = round(TOKENS / scale), config_for(scale)["vocab_size"]
    batch = mx.random.randint(0, vocabulary, (1, tokens + 1)), mx.array([[0, tokens]])

    def compiled(model, loss):
        gradients = nn.value_and_grad(model, lambda *arrays: loss(model, *arrays))
        return mx.compile(gradients, model.state, model.state)

    steps = {title: compiled(*each) for title, each in contenders.items()}
    seconds = {title: [] for title in steps}
    for _ in range(1 + rounds):  # the first compiles
        for title, step in steps.items():
            started = time.perf_counter()
            mx.eval(step(*batch))
            seconds[title].append(time.perf_counter() - started)
    best = {title: min(each[1:]) for title, each in seconds.items()}
    whole, chunked = best.values()
    return best | {"ratio": chunked / whole}


def times(name, scale, rounds):
    """Nothing is checkpointed, so that the loss has its largest share of the time."""
    kind, is_head_trained = TIMED[name]
    model, loss = adapted_model(
        scale,
        fine_tune_type=kind,
        train_embeddings=is_head_trained,
        num_layers=-1 if kind == "full" else 16,
    )
    contenders = {"mlx-lm's loss": (model, default_loss), "in chunks": (model, loss)}
    return {"Seconds": name} | best_times(contenders, scale, rounds)


def mlp_times(scale, rounds):
    whole, chunked = (adapted_model(scale, grad_checkpoint=True) for _ in range(2))
    for layer in whole[0].layers:
        object.__setattr__(layer.mlp, "__class__", llama.MLP)
    contenders = {"whole MLPs": whole, "in chunks": chunked}
    return {"Seconds": "LoRA, checkpointed"} | best_times(contenders, scale, rounds)


def main(argv=None):
    parser = parser_for(__doc__)
    parser.add_argument("--only", nargs="+", choices=RUNS | TIMED, help="the rows, by name")
    parser.add_argument("--scale", type=float, choices=SCALES, default=SCALES[0])
    parser.add_argument("--updates", type=int, default=2, help="in each run of a command")
    parser.add_argument("--rounds", type=int, default=3, help="for the times; 0 leaves them out")
    parser.add_argument("--no-peaks", action="store_true")
    args = parser.parse_args(argv)
    runs, timed = ([x for x in table if x in (args.only or table)] for table in (RUNS, TIMED))
    results = {
        "peaks": [] if args.no_peaks else peaks(runs, args.scale, args.updates),
        "times": [times(name, args.scale, args.rounds) for name in timed if args.rounds],
        "mlp": [mlp_times(args.scale, args.rounds)] if args.rounds and "LoRA" in timed else [],
    }
    publish(args.out, "fit", results.values(), results)


if __name__ == "__main__":
    main()
