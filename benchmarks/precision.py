"""Trains a small transformer at each precision, and measures each one's step on `dense`."""

from statistics import mean

import mlx.core as mx
import mlx.optimizers

import mlx_optim as optim
from benchmarks import language
from benchmarks.contenders import OnMlx
from benchmarks.report import parser_for, publish
from benchmarks.speed import race
from benchmarks.workloads import SHAPES


def ours(precision):
    return lambda lr: optim.AdamW(lr, bias_correction=True, precision=precision)


SETUPS = {
    "float32 weights": ("float32", ours("float32")),
    "bfloat16 weights, default": ("bfloat16", ours("float32")),
    'precision="bfloat16"': ("bfloat16", ours("bfloat16")),
    'precision="int8"': ("bfloat16", ours("int8")),
    "mlx.optimizers, bfloat16": (
        "bfloat16",
        lambda lr: mlx.optimizers.AdamW(lr, bias_correction=True),
    ),
}


def main(argv=None):
    parser = parser_for(__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--workload", default="dense", help="for the step time and peak memory")
    args = parser.parse_args(argv)
    schedule = optim.schedules.warmup_cosine(args.lr, args.steps // 20, args.steps)

    contenders = {
        name: OnMlx(SHAPES[args.workload], dtype, make(1e-3))
        for name, (dtype, make) in SETUPS.items()
    }
    costs, rows, baseline = race(contenders, rounds=5), [], None
    for name, (dtype, make) in SETUPS.items():
        runs = [
            language.train(
                lambda _, make=make: make(schedule), args.steps, seed, getattr(mx, dtype)
            )
            for seed in range(args.seeds)
        ]
        losses = [run["curve"][args.steps] for run in runs]
        baseline = baseline or mean(losses)
        state = runs[0]["state_bytes"]
        rows.append(
            {
                "setup": name,
                "held-out loss by seed": ", ".join(f"{loss:.3f}" for loss in losses),
                "against float32": f"{mean(losses) / baseline - 1:+.2%}",
                "state bytes": state,
                "all bytes": state + 2 * getattr(mx, dtype).size,
            }
            | {
                f"{args.workload} {figure}": costs[name][figure]
                for figure in ("step ms", "peak MB")
            }
            | {"launches per tensor": costs[name]["launches per tensor"]}
        )
    publish(args.out, "precision", [rows], rows)


if __name__ == "__main__":
    main()
