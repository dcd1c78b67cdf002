"""Each rank's peak, and the bytes that it sends, in a step of a bfloat16 Llama."""

import gc
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map

import mlx_optim as optim
from benchmarks.memory import PRECISIONS, TOKENS, loss_fn, new_model
from benchmarks.report import parser_for, publish
from mlx_optim.distributed import Sharded, shard_weights

ROOT = Path(__file__).parents[1]
WAYS = ("data parallel", "Sharded", "Sharded, lazy", "Sharded, compile_step", "shard_weights")
PER_TENSOR = {"skip_nonfinite": "per_tensor", "transforms": [optim.transforms.clip_by_norm(1.0)]}


def write_hostfile(ranks, folder):
    """Give each rank a free port on loopback."""
    with ExitStack() as stack:
        listeners = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(ranks)
        ]
        hosts = [[f"127.0.0.1:{listener.getsockname()[1]}"] for listener in listeners]
    (file := folder / "hosts.json").write_text(json.dumps(hosts))
    return file


@contextmanager
def started(ranks, folder, *arguments, **options):
    """Yields Python processes on a ring over loopback, and kills them afterwards."""
    imports = os.pathsep.join(map(str, (ROOT, ROOT / "tests")))
    hosts = str(write_hostfile(ranks, folder))
    environment = os.environ | {"MLX_HOSTFILE": hosts, "PYTHONPATH": imports}
    command = [sys.executable, *map(str, arguments)]
    with ExitStack() as stack:
        processes = []
        for rank in range(ranks):
            own = environment | {"MLX_RANK": str(rank)}
            process = subprocess.Popen(command, env=own, **options)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield processes


def launch(ranks, folder, *arguments, seconds=180):
    """Runs Python on a ring over loopback. If a rank fails, or time is up, all are killed."""
    deadline = time.monotonic() + seconds
    with started(ranks, folder, *arguments) as processes:
        while (codes := [process.poll() for process in processes]) != [0] * ranks:
            if any(codes) or time.monotonic() > deadline:
                raise RuntimeError(f"The ranks' exit codes are {codes}.")
            time.sleep(0.05)


def count_collectives():
    sizes = Counter()
    for name in ("all_gather", "all_sum"):

        def counted(array, *, name=name, real=getattr(mx.distributed, name), **options):  # noqa: B008
            sizes[name] += array.nbytes
            return real(array, **options)

        setattr(mx.distributed, name, counted)
    return sizes


def measure(way, precision, is_guarded, layers, sizes):
    """The highest peak of any rank, and what one sends, both in bytes per parameter."""
    gc.collect()
    mx.synchronize()
    mx.random.seed(0)
    group, others, model = mx.distributed.init(), mx.get_active_memory(), new_model(layers)
    count = sum(weight.size for _, weight in tree_flatten(model.parameters()))
    optimizer = optim.AdamW(1e-5, precision=precision, **PER_TENSOR if is_guarded else {})
    if way == "shard_weights":
        shard_weights(model)
    elif way.startswith("Sharded"):
        optimizer = Sharded(optimizer, lazy=way.endswith("lazy"))

    def plain_step(tokens):
        loss, gradients = nn.value_and_grad(model, loss_fn)(model, tokens)
        if way == "data parallel":
            gradients = tree_map(lambda x: mx.distributed.all_sum(x) / group.size(), gradients)
        optimizer.update(model, gradients)
        return loss

    is_compiled, tokens = way.endswith("compile_step"), mx.arange(TOKENS + 1)[None] + group.rank()
    step = optim.training.compile_step(model, optimizer, loss_fn) if is_compiled else plain_step
    optimizer.init(model)
    mx.eval(model.state)
    sizes.clear()
    mx.eval(step(tokens), model.state, optimizer.state)
    if not is_compiled:  # a compiled step calls its collectives only when it is traced
        sizes.clear()  # planning also builds gathers for selectors, which are never evaluated
    mx.synchronize()
    mx.reset_peak_memory()
    mx.eval(step(tokens), model.state, optimizer.state)
    # A ring passes on each other rank's part of a gather, and twice its share of a sum.
    sent = (group.size() - 1) * (sizes["all_gather"] + 2 * sizes["all_sum"] / group.size())
    peak = mx.distributed.all_max(mx.array((mx.get_peak_memory() - others) / count)).item()
    return peak, sent / count


def on_ranks(ranks, cases, layers):
    """`measure` for each case, which is a way, a precision and whether tensors are guarded."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "results.json")
        arguments = ("-m", "benchmarks.ranks", "--rank", json.dumps([cases, layers, str(file)]))
        launch(ranks, Path(folder), *arguments, seconds=1800)
        return json.loads(file.read_text())


def one_rank(cases, layers, file):
    sizes = count_collectives()
    results = [measure(*case, layers, sizes) for case in cases]
    if mx.distributed.init().rank() == 0:
        Path(file).write_text(json.dumps(results))


def main(argv=None):
    parser = parser_for(__doc__)
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--rank", type=json.loads, help="used by the benchmark's own processes")
    args = parser.parse_args(argv)
    if args.rank:
        return one_rank(*args.rank)
    columns = {x: (x, False) for x in PRECISIONS} | {"int8, per tensor": ("int8", True)}
    rows = []
    for ranks in args.ranks:
        for way in args.ways:
            results = on_ranks(ranks, [(way, *x) for x in columns.values()], args.layers)
            peaks = {name: peak for name, (peak, _) in zip(columns, results)}
            rows.append({"Ranks": ranks, "Way": way} | peaks | {"Sent": results[0][1]})
    publish(args.out, "ranks", [rows], rows)


if __name__ == "__main__":
    main()
