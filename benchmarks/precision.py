"""Trains a small transformer from scratch at each precision."""

import sys
from functools import partial
from statistics import mean
from typing import get_args

import mlx.core as mx
import mlx.optimizers

import mlx_optim as optim
from benchmarks import language
from benchmarks.report import parser_for, publish
from mlx_optim.precision.slots import Precision

OPTIMIZERS = {
    "AdamW": partial(optim.AdamW, bias_correction=True),
    "Sgd, momentum 0.9": partial(optim.Sgd, momentum=0.9),
    "Adafactor": partial(optim.Adafactor, relative_step=False, scale_parameter=False),
}
LONG_RUN = {"AdamW": 1e-4, "Sgd, momentum 0.9": 3e-3, "Adafactor": 1e-4}
"""Learning rates at which most steps are below half of a bfloat16 weight's last place."""


def setups(name, precisions):
    """By name, the weights' dtype and a function from the learning rate to an optimizer."""
    found = {"float32 weights": (mx.float32, OPTIMIZERS[name])}
    for precision in precisions:
        make = partial(OPTIMIZERS[name], precision=precision)
        found[f'bfloat16 weights, precision="{precision}"'] = (mx.bfloat16, make)
    return found


def adamw_setups():
    theirs = partial(mlx.optimizers.AdamW, bias_correction=True)
    return setups("AdamW", get_args(Precision)) | {
        "bfloat16 weights, mlx.optimizers": (mx.bfloat16, theirs)
    }


def compare(name, setups, schedule, steps, seeds, width):
    baseline = None
    for setup, (dtype, make) in setups.items():
        runs = [
            language.train(lambda _, make=make: make(schedule), steps, seed, dtype, width=width)
            for seed in range(seeds)
        ]
        losses = [run["curve"][steps] for run in runs]
        baseline = baseline or mean(losses)
        yield {
            "optimizer": name,
            "setup": setup,
            "held-out loss by seed": ", ".join(f"{loss:.4f}" for loss in losses),
            "against float32": f"{mean(losses) / baseline - 1:+.2%}",
            "state bytes": runs[0]["state_bytes"],
        }


def main(argv=None):
    parser = parser_for(__doc__)
    parser.add_argument("--long", action="store_true", help="three optimizers, with small steps")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args(argv)
    steps, rows = args.steps or (5000 if args.long else 600), []
    for name, lr in (LONG_RUN if args.long else {"AdamW": 3e-3}).items():
        chosen = setups(name, ["bfloat16"]) if args.long else adamw_setups()
        schedule = optim.schedules.warmup_cosine(lr, steps // 20, steps)
        for row in compare(name, chosen, schedule, steps, args.seeds, 32 if args.long else 64):
            print(*row.values(), sep=" | ", file=sys.stderr)
            rows.append(row)
    publish(args.out, "precision", [rows], rows)


if __name__ == "__main__":
    main()
