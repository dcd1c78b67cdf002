"""Write a checkpoint's weights, or their average, as a file that `model.load_weights` opens."""

import argparse
from pathlib import Path

from mlx_optim.cli.averages import averages_in
from mlx_optim.cli.tensors import bytes_of, save_weights, size_text, tensors_text
from mlx_optim.errors import CheckpointError
from mlx_optim.storage import files
from mlx_optim.tree.paths import dotted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="a checkpoint")
    parser.add_argument("out", type=Path, metavar="OUT", help="the .safetensors file to write")
    parser.add_argument(
        "--averaged",
        action="store_true",
        help="write the average of an Ema, ASGD or a schedule-free optimizer",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace OUT if it exists")


def run(file: Path, out: Path, averaged: bool, overwrite: bool) -> int:
    _check_destination(file, out, overwrite)
    saved = files.load_run(file, model=True, optimizer=averaged)
    if saved.model is None:
        raise CheckpointError(
            f"{str(file)!r} was saved without a model, so it has no weights. "
            "Save with `checkpoint.save(path, model, optimizer)`."
        )
    averages = averages_in(saved.model, saved.optimizer) if averaged else {}
    weights = {dotted(path): x for path, x in (saved.model.weights | averages).items()}
    if len(weights) < len(saved.model.weights):
        raise CheckpointError("Two of the weights have one dotted name, so one would be lost.")
    save_weights(out, weights)

    share = f", {len(averages):,} of them averaged," if averaged else ""
    size = size_text(bytes_of(weights.values()))
    print(f"Wrote {tensors_text(len(weights))}{share} to {out} ({size}).")
    if saved.model.left_out:
        print(
            f"The checkpoint left out {tensors_text(len(saved.model.left_out))} as frozen. "
            "Load this file over the base model, with `strict=False`."
        )
    return 0


def _check_destination(file: Path, out: Path, overwrite: bool) -> None:
    if out.suffix != ".safetensors":
        raise CheckpointError(f"{str(out)!r} must end in .safetensors, or MLX will not open it.")
    if out.exists() and out.samefile(file):
        raise CheckpointError(f"{str(out)!r} is the checkpoint itself. Choose another name.")
    if out.exists() and not overwrite:
        raise CheckpointError(f"{str(out)!r} exists. Add --overwrite to replace it.")
