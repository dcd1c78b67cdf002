"""The memory plan of real models on a Mac, by setting. These are predictions: nothing is run."""

import mlx.core as mx
import mlx.nn as nn
from matplotlib.figure import Figure
from mlx_lm.models import qwen2

from benchmarks.metal_launches import recording_metal
from benchmarks.plan import metal_queue
from benchmarks.report import parser_for, publish
from mlx_optim.cli.lora.planning import Planner
from mlx_optim.cli.lora.rules import complete

TOKENS = 2048
_SIZES = "hidden_size num_hidden_layers intermediate_size num_attention_heads num_key_value_heads"
MODELS = {  # as Qwen2.5: those sizes, the vocabulary, and whether the head is tied
    "1.5B": ((1536, 28, 8960, 12, 2), 151_936, True),
    "3B": ((2048, 36, 11008, 16, 2), 151_936, True),
    "7B": ((3584, 28, 18944, 28, 4), 152_064, False),
}
_CHECKPOINTED = {"grad_checkpoint": True}
_FULL = _CHECKPOINTED | {"fine_tune_type": "full", "num_layers": -1}
_PER_TENSOR = _FULL | {"per_tensor": True}
RUNS = {  # the settings, and the number of ranks
    "QLoRA": (_CHECKPOINTED, 1),
    "LoRA": (_CHECKPOINTED, 1),
    "LoRA, not checkpointed": ({}, 1),
    "Full": (_FULL, 1),
    "Full, float32": (_FULL | {"precision": "float32"}, 1),
    "Full, int8, per tensor": (_PER_TENSOR | {"precision": "int8"}, 1),
    "The same, sharded on 2 Macs": (_PER_TENSOR | {"precision": "int8", "shard_weights": True}, 2),
    "Full, int4, per tensor": (_PER_TENSOR | {"precision": "int4"}, 1),
}


def lazy_model(name, is_quantized):
    sizes, vocabulary, is_tied = MODELS[name]
    given = dict(zip(_SIZES.split(), sizes), vocab_size=vocabulary, tie_word_embeddings=is_tied)
    model = qwen2.Model(qwen2.ModelArgs("qwen2", rms_norm_eps=1e-6, **given))
    model.set_dtype(mx.bfloat16)
    if is_quantized:
        nn.quantize(model)
    return model


def planned(model, given, tokens, ranks=1, small_buffers=(True,)):
    """The command's peak in bytes, for each choice of whether its command buffers are small."""
    usual = {"train": True, "optimizer": "adamw", "batch_size": ranks, "num_layers": 16}
    settings = complete(usual | {"max_seq_length": tokens} | given)
    planner = Planner(model, {"train": tokens}, ranks)
    with recording_metal(), metal_queue():
        return [planner.plan(settings, is_small).peak for is_small in small_buffers]


def gigabytes(model_name, run):
    given, ranks = RUNS[run]
    return planned(lazy_model(model_name, run == "QLoRA"), given, TOKENS, ranks)[0] / 1e9


def chart(peaks):
    figure = Figure(figsize=(3.6 * len(peaks), 3.4), layout="constrained")
    panels = figure.subplots(1, len(peaks), sharey=True, squeeze=False)[0]
    for axes, (name, by_run) in zip(panels, peaks.items()):
        axes.bar_label(axes.barh(list(by_run), list(by_run.values())), fmt="%.1f", padding=2)
        axes.set(title=name, xlabel="predicted peak, GB", xmargin=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    return figure


def main(argv=None):
    parser = parser_for(__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    args = parser.parse_args(argv)
    peaks = {name: {run: gigabytes(name, run) for run in RUNS} for name in args.models}
    rows = [{"Predicted GB": run} | {name: peaks[name][run] for name in peaks} for run in RUNS]
    publish(args.out, "sizes", [rows], peaks, chart(peaks))


if __name__ == "__main__":
    main()
