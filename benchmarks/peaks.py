"""Peaks with bfloat16 weights and default options: of the drop-in, and of the rules that reduce."""

import os
from unittest.mock import patch

import mlx.core as mx
import mlx.optimizers

import mlx_optim as optim
from benchmarks import memory, metal
from benchmarks.contenders import OnMlx
from benchmarks.metal_launches import metal_launches
from benchmarks.report import parser_for, publish
from benchmarks.workloads import METHODS, SHAPES
from mlx_optim.kernels.paths import SWITCH

DROP_INS = {
    "AdamW": lambda library: library.AdamW(1e-5),
    "Lion": lambda library: library.Lion(1e-5),
    "SGD, momentum 0.9": lambda library: library.SGD(1e-3, momentum=0.9),
    "Adafactor": lambda library: library.Adafactor(),
}
REDUCING = ["Adafactor", "AdamP", "LAMB", "Novograd", "cautious AdamW"]


def whole_step(name, layers, model):
    """Bytes per parameter. Each pair is for `mlx.optimizers`, and then for `compat`."""
    make, libraries = DROP_INS[name], (mlx.optimizers, optim.compat)
    row = {"Bytes per parameter: MLX, ours": name}
    for column, compiled in (("CPU", False), ("CPU, in mx.compile", True)):
        pair = [memory.step_peak(make(x), compiled=compiled, layers=layers)[1] for x in libraries]
        row[column] = "{:.2f}, {:.2f}".format(*pair)
    pair = [metal.peaks(model, make(library))[0] for library in libraries]
    row["Metal, predicted"] = "{:.2f}, {:.2f}".format(*pair)
    return row


def update_alone(name):
    def make():
        return getattr(optim, METHODS[name].ours)(**METHODS[name].options)

    contender = OnMlx(SHAPES["dense"], "bfloat16", make())
    contender.timed()
    largest = 4 * max(weight.size for weight in contender.model.weights)
    launches = metal_launches(make(), SHAPES["lora"], mx.float32).total()
    with patch.object(optim.kernels, "update", _on_fallback(optim.kernels.update)):
        stacked = metal_launches(make(), SHAPES["lora"], mx.float32).total()
    return {
        "rule": name,
        "allocated, in units of the largest tensor in float32": contender.allocated() / largest,
        "launches on Metal for lora, predicted": launches,
        "the same, stacked on the fallback": stacked,
    }


def _on_fallback(function):
    return patch.dict(os.environ, {SWITCH: "0"})(function)


def main(argv=None):
    parser = parser_for(__doc__)
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--model", choices=metal.MODELS, default="1.1B")
    args = parser.parse_args(argv)
    tables = [
        [whole_step(name, args.layers, args.model) for name in DROP_INS],
        [update_alone(name) for name in REDUCING],
    ]
    publish(args.out, "peaks", tables, tables)


if __name__ == "__main__":
    main()
