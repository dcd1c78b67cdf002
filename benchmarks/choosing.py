"""How many steps, and how much time, each optimizer needs to reach tuned AdamW's final loss.

Runs are kept in the folder for the results, so a second call only measures the times again.
"""

import json
import math
import sys
from functools import partial
from itertools import takewhile
from statistics import mean

from matplotlib.figure import Figure

from benchmarks import language
from benchmarks.entrants import BASELINES, ENTRANTS
from benchmarks.report import parser_for, publish

SHARES = (0.3, 0.4, 0.45, 0.5, 0.55, 0.6, 0.7, 0.8, 0.9, 1, 1.1, 1.25, 1.5)
"""The lengths to try, as shares of AdamW's."""

_WIDEST_SWEEP = 12
_TIMED_STEPS = 40


class Runs:
    """Final losses, each trained once and then read from a file."""

    def __init__(self, file, seeds):
        self._file, self._seeds = file, seeds
        lines = file.read_text().splitlines() if file.exists() else []
        self._losses = dict(map(json.loads, lines))

    def losses(self, entrant, rate, steps):
        return [self._loss(entrant, rate, steps, seed) for seed in range(self._seeds)]

    def _loss(self, entrant, rate, steps, seed):
        key = f"{entrant.kind} {entrant.options}, rate {rate:g}, {steps} steps, seed {seed}"
        if key not in self._losses:
            make = partial(entrant.build, peak=rate, steps=steps)
            loss = language.train(make, steps, seed)["curve"][steps]
            self._losses[key] = math.inf if math.isnan(loss) else loss
            print(f"{key}: {loss:.3f}", file=sys.stderr)
            with self._file.open("a") as file:
                print(json.dumps([key, self._losses[key]]), file=file)
        return self._losses[key]


def sweep(entrant, loss_at):
    """Mean losses by rate. The sweep grows until its best rate has a worse one on either side."""
    losses, best = {}, 0

    def rate(index):
        return float(f"{entrant.rate * entrant.spacing**index:.2g}")

    while missing := {best - 1, best, best + 1} - losses.keys():
        if len(losses) >= _WIDEST_SWEEP:
            raise RuntimeError(f"The loss of {entrant} still falls at a rate of {rate(best)}.")
        losses |= {index: loss_at(rate(index)) for index in sorted(missing)}
        best = min(losses, key=lambda index: (losses[index], abs(index)))
    return {rate(index): losses[index] for index in sorted(losses)}


def steps_to_reach(target, steps, start, loss_after):
    """The shortest length tried whose run, with its whole schedule, ends at `target` or below."""

    def reaches(length):
        return loss_after(length) <= target

    lengths = [max(1, round(share * steps)) for share in SHARES]
    if reaches(start):
        return min(takewhile(reaches, (n for n in reversed(lengths) if n <= start)))
    longer = (n for n in lengths if n > start and (n <= steps or reaches(lengths[-1])))
    return next(filter(reaches, longer), None)


def compare(entrants, runs, steps):
    """By name: the sweep, the losses at its best rate, and the steps to the target."""

    def loss(entrant, rate, length):
        return mean(runs.losses(entrant, rate, length))

    results, target = {}, math.inf
    for name, entrant in entrants.items():
        length = max(1, round(entrant.swept_at * steps))
        losses = sweep(entrant, partial(loss, entrant, length=length))
        rate = min(losses, key=losses.get)
        results[name] = {"sweep": losses, "swept at": length, "rate": rate}
        results[name]["losses"] = runs.losses(entrant, rate, length)
        target = min(target, losses[rate]) if name in BASELINES else target
    for name, result in results.items():
        loss_after = partial(loss, entrants[name], result["rate"])
        result["steps"] = steps_to_reach(target, steps, result["swept at"], loss_after)
    return results


def costs(entrants, results, rounds):
    """Each one's quickest of a few short runs. Taking turns spreads a drift over all alike."""
    runs = {name: [] for name in entrants}
    for _ in range(rounds):
        for name, entrant in entrants.items():
            make = partial(entrant.build, peak=results[name]["rate"], steps=_TIMED_STEPS)
            runs[name].append(language.train(make, _TIMED_STEPS))
    return {
        name: {key: min(run[key] for run in each) for key in ("step_ms", "state_bytes")}
        for name, each in runs.items()
    }


def tables(results, steps):
    def row(name, result):
        needed = result["steps"]
        return {
            "optimizer": name,
            "steps": needed or f"over {round(SHARES[-1] * steps)}",
            "seconds": needed and f"{needed * result['step_ms'] / 1e3:.1f}",
            "ms a step": result["step_ms"],
            "state bytes per parameter": result["state_bytes"],
        }

    def rates(name, result):
        cells = {rate: f"{rate:g}: {loss:.3f}" for rate, loss in result["sweep"].items()}
        spread = (max(result["losses"]) - min(result["losses"])) / 2
        cells[result["rate"]] = f"**{cells[result['rate']]} ± {spread:.3f}**"
        losses = ", ".join(cells.values())
        return {"optimizer": name, "steps": result["swept at"], "loss by peak rate": losses}

    return [[each(*item) for item in results.items()] for each in (row, rates)]


def chart(results, steps):
    reached = {name: result for name, result in results.items() if result["steps"]}
    tuned = min((results[name] for name in BASELINES), key=lambda result: mean(result["losses"]))
    figure = Figure(figsize=(7, 1.2 + 0.4 * len(reached)))
    axes, rows = figure.subplots(), range(len(reached))
    shares = [100 * result["steps"] / steps for result in reached.values()]
    times = [x * r["step_ms"] / tuned["step_ms"] for x, r in zip(shares, reached.values())]
    axes.barh([row - 0.2 for row in rows], shares, 0.4, label="steps")
    axes.barh([row + 0.2 for row in rows], times, 0.4, label="time")
    axes.axvline(100, color="black", linewidth=0.8)
    axes.set_yticks(rows, list(reached))
    axes.set(xlabel="to reach tuned AdamW's final loss, in % of what it needs")
    axes.invert_yaxis()
    axes.legend()
    return figure


def main(argv=None):
    parser = parser_for(__doc__)
    parser.add_argument("--steps", type=int, default=400, help="the length of AdamW's run")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=4, help="short runs to time each one by")
    parser.add_argument("--only", nargs="+", default=list(ENTRANTS), choices=list(ENTRANTS))
    args = parser.parse_args(argv)

    args.out.mkdir(parents=True, exist_ok=True)
    entrants = BASELINES | {name: ENTRANTS[name] for name in args.only}
    results = compare(entrants, Runs(args.out / "choosing-runs.jsonl", args.seeds), args.steps)
    for name, cost in costs(entrants, results, args.rounds).items():
        results[name] |= cost
    order = sorted(
        results, key=lambda n: (results[n]["steps"] or math.inf, sum(results[n]["losses"]))
    )
    results = {name: results[name] for name in order}
    publish(args.out, "choosing", tables(results, args.steps), results, chart(results, args.steps))


if __name__ == "__main__":
    main()
