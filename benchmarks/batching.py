"""Tokens per second of `mlx_optim lora` with its own batches, beside mlx-lm's."""

import contextlib
import json
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from benchmarks.report import parser_for, publish
from mlx_optim import cli

ORDERS = ("mlx_lm", "by_length")


def write_rows(folder, count, median_words):
    """Passages of Python's reference manual, with log-normal lengths as in instruction data."""
    words, random = " ".join(topics.values()).split(), np.random.default_rng(0)
    lengths = random.lognormal(np.log(median_words), 0.8, count).astype(int) + 1
    starts = random.integers(len(words) - lengths)
    rows = ({"text": " ".join(words[at : at + n])} for at, n in zip(starts, lengths))
    (folder / "train.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def second_epoch(order, folder, args):
    """Its tokens and its seconds. The first epoch traces the step for each length of a batch."""
    settings = {
        "model": args.model,
        "data": folder,
        "adapter-path": folder / order,
        "batches": order,
        "batch-size": args.batch,
        "num-layers": args.layers,
        "max-seq-length": args.max_seq_length,
        "iters": 2 * args.iters,
        "steps-per-report": args.iters,
        "val-batches": 0,
    }
    flags = [f"--{name}={value}" for name, value in settings.items()]
    with contextlib.redirect_stdout(sys.stderr):
        if status := cli.main(["lora", "--train", "--overwrite", *flags]):
            raise SystemExit(status)
    records = map(json.loads, (folder / order / "log.jsonl").read_text().splitlines())
    first, second = (record for record in records if "trained_tokens" in record)
    tokens = second["trained_tokens"] - first["trained_tokens"]
    return tokens, tokens / second["tokens_per_second"]


def main(argv=None):
    parser = parser_for(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--iters", type=int, default=12, help="in an epoch")
    parser.add_argument("--median-words", type=int, default=40)
    parser.add_argument("--max-seq-length", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=1, help="the orders take turns")
    args = parser.parse_args(argv)

    with tempfile.TemporaryDirectory() as name:
        write_rows(folder := Path(name), args.batch * args.iters, args.median_words)
        rounds = [[second_epoch(x, folder, args) for x in ORDERS] for _ in range(args.rounds)]
    tokens, seconds = np.median(rounds, axis=0).T
    # mlx-lm's count includes a token of padding for each row, which flatters it a little.
    speeds = tokens / seconds
    results = [
        {"batches": order, "tokens in an epoch": int(count), "tokens per second": float(speed)}
        | {"times mlx-lm's": float(speed / speeds[0])}
        for order, count, speed in zip(ORDERS, tokens, speeds)
    ]
    publish(args.out, "batching", [results], results)


if __name__ == "__main__":
    main()
