"""Draws docs/img/schedules.png. Run it from the repository root: python -m tools.plot_schedules"""

from pathlib import Path
from textwrap import fill

import matplotlib.pyplot as plt
import mlx.core as mx

from mlx_optim import schedules

IMAGE = Path(__file__).parent.parent / "docs" / "img" / "schedules.png"
STEPS = 1000
GALLERY = [
    schedules.linear_schedule(1, 0, 800),
    schedules.cosine_decay(1, 800, 0.1),
    schedules.exponential_decay(1, 0.996),
    schedules.step_decay(1, 0.5, 250),
    schedules.polynomial(1, 0, 800, 2),
    schedules.piecewise([1, 0.3, 0.1], [500, 800]),
    schedules.warmup_cosine(1, 100, 900),
    schedules.warmup_stable_decay(1, 100, 600, 300, decay="sqrt"),
    schedules.inverse_sqrt(1, 100),
    schedules.tri_stage(1, 100, 300, 500),
    schedules.warmup_exponential(1, 100, 800),
    schedules.with_warmup(schedules.step_decay(1, 0.5, 300), 100),
    schedules.cosine_restarts(1, 143, period_mult=2),
    schedules.one_cycle(1, STEPS),
    schedules.cyclic(0.1, 1, 125, mode="triangular2"),
]


def main():
    figure, axes = plt.subplots(5, 3, figsize=(11, 10), sharex=True, sharey=True, layout="tight")
    for axis, schedule in zip(axes.flat, GALLERY, strict=True):
        axis.plot(schedule(mx.arange(STEPS)).tolist())
        axis.set_title(fill(repr(schedule), 48), fontsize=8, family="monospace", loc="left")
        axis.spines[["top", "right"]].set_visible(False)
        axis.grid(alpha=0.25)
    figure.supxlabel("step")
    figure.savefig(IMAGE, dpi=90)


if __name__ == "__main__":
    main()
