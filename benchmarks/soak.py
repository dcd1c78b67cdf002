"""Checks that memory stays flat over a long run, however little of it the loop evaluates."""

import gc
import resource
import sys

import mlx.core as mx
import mlx.nn as nn

import mlx_optim as optim
from benchmarks.report import parser_for, publish

EVALUATED = {
    "everything": lambda loss, model, optimizer: (loss, model.parameters(), optimizer.state),
    "loss and parameters": lambda loss, model, optimizer: (loss, model.parameters()),
    "parameters": lambda loss, model, optimizer: model.parameters(),
}


def loss_fn(model, x):
    return mx.mean(mx.square(model(x) - x))


def resident_megabytes():
    """The process's high-water mark, which also sees graph nodes that hold no array."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e6 if sys.platform == "darwin" else 1e3
    )


def soak(steps, evaluated, compiled):
    model = nn.Linear(16, 16)
    # Lion's momentum, the counters and the average are all state that no weight is computed from.
    optimizer = optim.training.Ema(
        optim.Lion(optim.schedules.cosine_decay(1e-3, steps), skip_nonfinite=True)
    )

    def plain_step(x):
        return optimizer.minimize(model, lambda: nn.value_and_grad(model, loss_fn)(model, x))

    step = optim.training.compile_step(model, optimizer, loss_fn) if compiled else plain_step
    readings = []
    for stretch in (steps // 10, steps - steps // 10):
        for _ in range(stretch):
            mx.eval(EVALUATED[evaluated](step(mx.random.normal((4, 16))), model, optimizer))
        gc.collect()
        mx.synchronize()
        readings.append((mx.get_active_memory(), resident_megabytes()))
    return {
        "evaluated": evaluated,
        "compiled": compiled,
        "array bytes gained": readings[1][0] - readings[0][0],
        "process MB gained": readings[1][1] - readings[0][1],
    }


def main(argv=None):
    parser = parser_for(__doc__)
    parser.add_argument("--steps", type=int, default=20_000)
    args = parser.parse_args(argv)
    rows = [soak(args.steps, name, compiled) for compiled in (False, True) for name in EVALUATED]
    publish(args.out, "soak", [rows], rows)


if __name__ == "__main__":
    main()
