"""Trains a small transformer from scratch at each precision."""

from statistics import mean

import mlx.core as mx
import mlx.optimizers

import mlx_optim as optim
from benchmarks import language
from benchmarks.report import parser_for, publish


def ours(precision):
    return lambda lr: optim.AdamW(lr, bias_correction=True, precision=precision)


SETUPS = {
    "float32 weights": ("float32", ours("float32")),
    "bfloat16 weights, default": ("bfloat16", ours("float32")),
    'precision="bfloat16"': ("bfloat16", ours("bfloat16")),
    'precision="int8"': ("bfloat16", ours("int8")),
    'precision="int4"': ("bfloat16", ours("int4")),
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
    args = parser.parse_args(argv)
    schedule = optim.schedules.warmup_cosine(args.lr, args.steps // 20, args.steps)

    rows, baseline = [], None
    for name, (dtype, make) in SETUPS.items():
        runs = [
            language.train(
                lambda _, make=make: make(schedule), args.steps, seed, getattr(mx, dtype)
            )
            for seed in range(args.seeds)
        ]
        losses = [run["curve"][args.steps] for run in runs]
        baseline = baseline or mean(losses)
        rows.append(
            {
                "setup": name,
                "held-out loss by seed": ", ".join(f"{loss:.3f}" for loss in losses),
                "against float32": f"{mean(losses) / baseline - 1:+.2%}",
                "state bytes": runs[0]["state_bytes"],
            }
        )
    publish(args.out, "precision", [rows], rows)


if __name__ == "__main__":
    main()
