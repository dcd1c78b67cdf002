"""Trains one small transformer with the main optimizers, each at three learning rates."""

import math
import sys

from matplotlib.figure import Figure

import mlx_optim as optim
from benchmarks import language
from benchmarks.report import parser_for, publish

SWEEP = (1 / 3, 1, 3)

# Each optimizer's rate means something else, so the one sweep is centred on a rate of its own.
ENTRANTS = {
    "AdamW": (4e-3, lambda lr, _: optim.AdamW(lr, bias_correction=True)),
    "AdamW, cautious": (4e-3, lambda lr, _: optim.AdamW(lr, bias_correction=True, cautious=True)),
    "Sgd, momentum 0.9": (0.1, lambda lr, _: optim.Sgd(lr, momentum=0.9)),
    "Lion": (3e-3, lambda lr, _: optim.Lion(lr, betas=(0.9, 0.99))),
    "Adafactor": (0.05, lambda lr, _: optim.Adafactor(lr, relative_step=False)),
    "LAMB": (1e-2, lambda lr, _: optim.LAMB(lr)),
    "AdEMAMix": (4e-3, lambda lr, _: optim.AdEMAMix(lr)),
    "ScheduleFreeAdamW": (1e-2, lambda lr, _: optim.ScheduleFreeAdamW(lr, warmup_steps=20)),
    "Prodigy": (1 / 3, lambda lr, _: optim.Prodigy(lr)),
    "muon_with_adamw": (0.03, lambda lr, model: optim.muon_with_adamw(model, lr, lr)),
    "SOAP": (1e-2, lambda lr, _: optim.SOAP(lr)),
}


def sweep(name, steps):
    centre, make = ENTRANTS[name]
    runs = {}
    for peak in (centre * factor for factor in SWEEP):
        print(name, f"{peak:.2g}", file=sys.stderr)
        lr = (
            peak
            if "ScheduleFree" in name
            else optim.schedules.warmup_cosine(peak, steps // 20, steps)
        )
        runs[f"{peak:.2g}"] = language.train(
            lambda model, lr=lr: make(lr, model), steps, evaluations=10
        )
    return runs


def final_loss(run):
    loss = list(run["curve"].values())[-1]
    return math.inf if math.isnan(loss) else loss


def main(argv=None):
    parser = parser_for(__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--only", nargs="+", default=list(ENTRANTS), choices=list(ENTRANTS))
    args = parser.parse_args(argv)

    data = {name: sweep(name, args.steps) for name in args.only}
    best = {name: min(runs.values(), key=final_loss) for name, runs in data.items()}
    figure, rows = Figure(figsize=(7, 4.5)), []
    axes = figure.subplots()
    for index, name in enumerate(sorted(best, key=lambda name: final_loss(best[name]))):
        curve = best[name]["curve"]
        axes.plot(list(curve), list(curve.values()), "-" if index < 10 else "--", label=name)
        rows.append(
            {
                "optimizer": name,
                "best loss": f"{final_loss(best[name]):.3f}",
                "loss by rate": ", ".join(
                    f"{lr}: {final_loss(r):.2f}" for lr, r in data[name].items()
                ),
                "update ms": best[name]["update_ms"],
                "state bytes per parameter": best[name]["state_bytes"],
            }
        )
    axes.set(xlabel="step", ylabel="held-out loss (nats per byte)")
    axes.legend(fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))
    publish(args.out, "choosing", [rows], data, figure)


if __name__ == "__main__":
    main()
