"""Fine-tunes a real model through gradient spikes and NaNs, under each kind of protection."""

import math
import random
import sys

import mlx.core as mx
from mlx.utils import tree_flatten, tree_unflatten

import mlx_optim as optim
from benchmarks.finetune import Task, parser_for_task
from benchmarks.report import publish
from mlx_optim.transforms import clip_by_global_norm, clip_by_norm

EVERY = 5
FAULTS = ((1e3, "all"), (1e3, "one"), (math.nan, "all"), (math.nan, "one"))
"""In turn: a factor, and the tensors whose gradients it multiplies."""
PROTECTIONS = {
    "global": {"skip_nonfinite": True, "transforms": [clip_by_global_norm(1.0)]},
    "per tensor": {"skip_nonfinite": "per_tensor", "transforms": [clip_by_norm(1.0)]},
    "the guard alone": {"skip_nonfinite": True},
}


def spoil(step, gradients):
    faults, rest = divmod(step + 1, EVERY)
    if rest:
        return gradients
    factor, tensors = FAULTS[faults % len(FAULTS)]
    flat = dict(tree_flatten(gradients))
    names = list(flat) if tensors == "all" else [random.Random(step).choice(list(flat))]
    return tree_unflatten(flat | {name: flat[name] * factor for name in names})


def main(argv=None):
    args = parser_for_task(__doc__).parse_args(argv)
    task = Task(args)
    before, results = task.held_out_loss(), []
    for name, options in PROTECTIONS.items():
        print(name, file=sys.stderr)
        after = task.train(optim.AdamW(args.lr, **options), mx.bfloat16, spoil)
        row = {"protection": name, "held-out loss before": f"{before:.4f}", "after": f"{after:.4f}"}
        results.append(row)
    publish(args.out, "spikes", [results], results)


if __name__ == "__main__":
    main()
