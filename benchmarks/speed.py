"""Times an optimizer step against mlx.optimizers, and PyTorch and optax if they are installed."""

import sys
import tempfile
from contextlib import ExitStack
from statistics import median

from matplotlib.figure import Figure

from benchmarks.contenders import (
    OPTAX,
    OURS,
    OURS_COMPILED,
    OURS_FALLBACK,
    THEIRS,
    THEIRS_COMPILED,
    TORCH,
    UNIT,
    contenders_for,
    ours,
)
from benchmarks.isolation import Isolated
from benchmarks.report import parser_for, publish
from benchmarks.workloads import CASES, SHAPES

_COLUMNS = ("step ms", "Python ms", "peak MB", "allocated, % of weights", "launches per tensor")
_SLOW_MS = 80  # a slower contender runs in every fifth round


def race(contenders, rounds):
    """Median times. Taking turns spreads a drift in the machine's speed over all alike."""
    times = {name: [] for name in contenders}
    for contender in contenders.values():
        contender.wait_until_made()
    for turn in range(rounds):
        for name, contender in contenders.items():
            if turn % 5 and times[name][0][1] > _SLOW_MS:
                continue
            contender.timed()  # warms the caches, and the allocator, after the last contender
            times[name].append(contender.timed())
    results = {}
    for name, contender in contenders.items():
        python, step = map(median, zip(*times[name]))
        results[name] = dict.fromkeys(_COLUMNS) | {"step ms": step}
        if details := contender.details():
            results[name] |= {"Python ms": python} | details
    return results


def first_step(case):
    """What a process's first step takes beyond a later one, with our cache and MLX's own."""
    row = {"case": str(case)}
    with tempfile.TemporaryDirectory() as folder:
        caches = {"XDG_CACHE_HOME": folder, "MLX_CPU_CACHE_DIR": folder}
        for column in ("first step, empty caches, s", "first step, from the caches, s"):
            with Isolated(ours, case, SHAPES.get(case.workload), **caches) as contender:
                row[column] = (contender.timed()[1] - contender.timed()[1]) / 1e3
    return row


def speed_ups(case, results):
    def over(rivals, own=OURS, target=None):
        if not (times := [results[name]["step ms"] for name in rivals if name in results]):
            return None
        ratio = min(times) / results[own]["step ms"]
        verdict = f" ({'meets' if ratio >= target else 'misses'} {target})" if target else ""
        return f"{ratio:.2f}{verdict}"

    relative = None
    if case.most_time:
        time = results[OURS]["step ms"] / results[UNIT]["step ms"]
        relative = (
            f"{time:.2f} ({'meets' if time <= case.most_time else 'misses'} {case.most_time})"
        )
    return {
        "case": str(case),
        "step ms": results[OURS]["step ms"],
        "update ms": results[OURS]["Python ms"],
        "in units of AdamW": relative,
        "over optax": over([OPTAX], target=case.most_time and 1.15),
        "over PyTorch": over([n for n in results if n.startswith(TORCH)], target=case.targets[0]),
        "over compiled MLX": over([THEIRS_COMPILED], target=case.targets[1]),
        "over plain MLX": over([THEIRS]),
        "over our fallback": over([OURS_FALLBACK]),
        "both compiled": over([THEIRS_COMPILED], OURS_COMPILED),
    }


def chart(data):
    compared = {case: results for case, results in data.items() if THEIRS in results}
    names = list(dict.fromkeys(name for results in compared.values() for name in results))
    figure = Figure(figsize=(8, 1 + 0.8 * len(compared)))
    axes, height = figure.subplots(), 0.8 / max(map(len, compared.values()), default=1)
    for name in names:
        rows = [(row, r) for row, r in enumerate(compared.values()) if name in r]
        speeds = [r[THEIRS]["step ms"] / r[name]["step ms"] for _, r in rows]
        places = [row + (list(r).index(name) - (len(r) - 1) / 2) * height for row, r in rows]
        axes.barh(places, speeds, height, label=name)
    axes.set_yticks(range(len(compared)), list(compared))
    axes.set(xscale="log", xlabel="speed relative to plain mlx.optimizers (longer is faster)")
    axes.invert_yaxis()
    axes.grid(axis="x", alpha=0.3)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize="small")
    return figure


def main(argv=None):
    parser = parser_for(__doc__)
    parser.add_argument("--only", default="", help="run the cases whose name holds this text")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args(argv)
    cases = [case for case in CASES if args.only in str(case)]
    if not cases:
        parser.error(f"no such case; there are: {'; '.join(map(str, CASES))}")

    data, summary = {}, []
    for case in cases:
        rounds = min(args.rounds, case.most_rounds or args.rounds)
        with ExitStack() as processes:
            contenders = {
                name: processes.enter_context(Isolated(maker, case, SHAPES.get(case.workload)))
                for name, maker in contenders_for(case).items()
            }
            data[str(case)] = results = race(contenders, rounds)
        summary.append(speed_ups(case, results))
        print(*summary[-1].values(), sep=" | ", file=sys.stderr)
    starts = [first_step(case) for case in cases if case == CASES[0]]
    rows = [
        {"case": c, "contender": n} | r for c, results in data.items() for n, r in results.items()
    ]
    publish(args.out, "speed", [summary, starts, rows], data, chart(data))


if __name__ == "__main__":
    main()
