"""Times an optimizer step against mlx.optimizers, and PyTorch and optax if they are installed."""

import os
import sys
import tempfile
import time
from statistics import median

import mlx.core as mx
from matplotlib.figure import Figure

from benchmarks.contenders import (
    OURS,
    OURS_COMPILED,
    THEIRS,
    THEIRS_COMPILED,
    OnMlx,
    contenders_for,
    nbytes,
)
from benchmarks.launches import launches
from benchmarks.report import parser_for, publish
from benchmarks.workloads import CASES


def timed(contender):
    """The milliseconds until the call returns, and until the step is done."""
    start = time.perf_counter()
    contender.launch()
    launched = time.perf_counter()
    contender.wait()
    return 1e3 * (launched - start), 1e3 * (time.perf_counter() - start)


def race(contenders, rounds):
    """Median times. Taking turns spreads a drift in the machine's speed over all alike."""
    first = {name: timed(contender)[1] for name, contender in contenders.items()}
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            timed(contender)  # warms the caches, and the allocator, after the last contender
            times[name].append(timed(contender))
    results = {}
    for name, contender in contenders.items():
        python, step = map(median, zip(*times[name]))
        results[name] = {"step ms": step, "Python ms": None, "first step ms": first[name]}
        results[name] |= {"peak MB": None, "launches per tensor": None}
        if isinstance(contender, OnMlx):
            contender.launch()
            per_tensor = launches(contender.state).total() / contender.tensors
            contender.wait()
            peak = median(contender.peak_bytes() for _ in range(3)) / 1e6
            results[name] |= {
                "Python ms": python,
                "peak MB": peak,
                "launches per tensor": per_tensor,
            }
    return results


def copy_bandwidth():
    """Bytes read and written per millisecond, by the plainest kernel that MLX has."""
    array, times = mx.ones(1 << 25), []
    for _ in range(9):
        start = time.perf_counter()
        array = array + 1  # in place, so that no time goes to mapping new memory
        mx.eval(array)
        times.append(1e3 * (time.perf_counter() - start))
    return 2 * array.nbytes / min(times)


def speed_ups(case, results):
    def ratio(theirs, ours, target=None):
        value = results[theirs]["step ms"] / results[ours]["step ms"]
        return f"{value:.2f}" + (
            f" ({'meets' if value >= target else 'misses'} {target})" if target else ""
        )

    plain, compiled = case.targets or (None, None)
    return {
        "case": str(case),
        "over plain": ratio(THEIRS, OURS, plain),
        "over compiled": ratio(THEIRS_COMPILED, OURS, compiled),
        "both compiled": ratio(THEIRS_COMPILED, OURS_COMPILED),
    }


def chart(data):
    compared = {case: results for case, results in data.items() if THEIRS in results}
    names = list(dict.fromkeys(name for results in compared.values() for name in results))
    figure = Figure(figsize=(8, 1 + 0.8 * len(compared)))
    axes, height = figure.subplots(), 0.85 / max(1, len(names))
    for index, name in enumerate(names):
        rows = [(row, r) for row, r in enumerate(compared.values()) if name in r]
        speeds = [r[THEIRS]["step ms"] / r[name]["step ms"] for _, r in rows]
        axes.barh([row + index * height for row, _ in rows], speeds, height, label=name)
    axes.set_yticks([row + 0.35 for row in range(len(compared))], list(compared))
    axes.set(xscale="log", xlabel="speed relative to plain mlx.optimizers (longer is faster)")
    axes.invert_yaxis()
    axes.grid(axis="x", alpha=0.3)
    axes.legend(loc="lower right", fontsize="small")
    return figure


def main(argv=None):
    parser = parser_for(__doc__)
    parser.add_argument("--only", default="", help="run the cases whose name holds this text")
    parser.add_argument("--rounds", type=int, default=11)
    args = parser.parse_args(argv)
    cases = [case for case in CASES if args.only in str(case)]
    if not cases:
        parser.error(f"no such case; there are: {'; '.join(map(str, CASES))}")

    bandwidth, data, summary = copy_bandwidth(), {}, []
    for case in cases:
        print(case, file=sys.stderr)
        contenders = contenders_for(case)
        data[str(case)] = results = race(contenders, args.rounds)
        if THEIRS in results:
            summary.append(speed_ups(case, results))
        if case.workload != "transformer":  # gradients are read; weights and state are written too
            moved = 2 * nbytes(contenders[OURS].state) + nbytes(contenders[OURS].input)
            results["bandwidth limit"] = dict.fromkeys(results[OURS]) | {
                "step ms": moved / bandwidth
            }
        del contenders
        mx.clear_cache()
    rows = [
        {"case": c, "contender": n} | r for c, results in data.items() for n, r in results.items()
    ]
    publish(args.out, "speed", [summary, rows], data, chart(data))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as empty:  # so that first steps include their kernel builds
        os.environ.setdefault("MLX_CPU_CACHE_DIR", empty)
        main()
