"""Write a checkpoint's weights, averaged if it has an average, for `model.load_weights`."""

import argparse
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_optim.core.averaging import Averaging, rounded
from mlx_optim.errors import CheckpointError, printable
from mlx_optim.optimizers import ASGD, ScheduleFreeSgd, Sgd
from mlx_optim.precision.slots import mismatch_of, slot_of
from mlx_optim.storage import files, native
from mlx_optim.storage.snapshot import Snapshot
from mlx_optim.training import Ema
from mlx_optim.tree.arrays import bytes_of, size_text, tensors_text
from mlx_optim.tree.model import ModelIndex
from mlx_optim.tree.paths import dotted

_AVERAGING = ("Ema", "ASGD", "ScheduleFreeAdamW", "ScheduleFreeSgd")
_AVERAGED_SLOTS = {"average", "lag", "lead"}
_WITH_CODE = (
    "Build the optimizer, load the checkpoint, and save `averaged_parameters(model)`. "
    "--no-averaged writes the training weights."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="a checkpoint")
    parser.add_argument("out", type=Path, metavar="OUT", help="the .safetensors file to write")
    parser.add_argument(
        "--averaged",
        action=argparse.BooleanOptionalAction,
        help="the average of an Ema, ASGD or a schedule-free optimizer, or the training weights "
        "(default: the average, if there is one)",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace OUT if it exists")


def run(file: Path, out: Path, averaged: bool | None, overwrite: bool) -> int:
    _check_destination(file, out, overwrite)
    with files.opened(file) as reader:
        kinds = native.optimizer_kinds(reader)
        has_average = any(kind in _AVERAGING for kind in kinds)
        needs_optimizer = has_average and averaged is not False
        saved = native.unpack(reader, {}, model=True, optimizer=needs_optimizer)
    custom = [kind for kind in saved.averaging if kind not in _AVERAGING]
    if custom and averaged is not False and kinds[:1] != ["Ema"]:
        raise CheckpointError(f"The average of {custom[0]!r} needs its code. {_WITH_CODE}")
    if averaged and not has_average:
        held = ", ".join(kinds) or "no optimizer"
        raise CheckpointError(f"The file has no average: it holds {held}. Leave out --averaged.")
    if saved.model is None:
        raise CheckpointError(f"{str(file)!r} was saved without a model, so it has no weights.")
    index = _index(saved.model)
    averages = rounded(_averages(saved.optimizer, index), index) if saved.optimizer else {}
    weights = {dotted(p): averages.get(at, index.arrays[at]) for at, p in enumerate(index.paths)}
    if len(weights) < len(saved.model.weights):
        raise CheckpointError("Two of the weights have one dotted name, so one would be lost.")
    files.save_weights(out, weights)

    share = f", {len(averages):,} of them averaged," if saved.optimizer else ""
    size = size_text(bytes_of(weights.values()))
    print(f"Wrote {tensors_text(len(weights))}{share} to {printable(out)} ({size}).")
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


def _index(model: native.ModelState) -> ModelIndex:
    """The weights, with the masks and optimizer ids that their nearest modules store."""
    index = ModelIndex(list(model.weights), list(model.weights.values()))
    for at, path in enumerate(index.paths):
        depth = max((n for n in range(len(path)) if path[:n] in model.modules), default=None)
        tags = {} if depth is None else model.modules[path[:depth]].tags
        if tag := tags.get(dotted(path[depth:])):
            index.tags[at] = tag
    return index


def _averages(saved: Snapshot, model: ModelIndex) -> dict[int, mx.array]:
    """The outermost average of each weight, by its position."""
    if saved.kind in _AVERAGING:
        return _stand_in(saved, model)._averages(model)
    # A parameter that changed optimizers has stale slots in the old one.
    held = ({dotted(p) for inner in part.walk() for p in inner.slots} for part in saved.parts)
    holders = Counter(name for names in held for name in names)
    return {
        at: average
        for number, part in enumerate(saved.parts)
        for at, average in _averages(part, model).items()
        if holders[dotted(model.paths[at])] == 1
        or model.tags.get(at, {}).get("optimizer_id", 0) == number
    }


def _stand_in(saved: Snapshot, model: ModelIndex) -> Averaging:
    """An optimizer with the saved state and the same average. A file holds no code to rebuild."""
    stand_ins: dict[str | None, Averaging] = {"Ema": Ema(Sgd(0.0)), "ASGD": ASGD()}
    optimizer = stand_ins.get(saved.kind) or _schedule_free(saved)
    store = optimizer._store
    store.prepare(replace(saved, kind=optimizer.KIND), store.scalars())()
    for path, weight in zip(model.paths, model.arrays):
        stored = store.entry(path, model) or {}
        for slot in _AVERAGED_SLOTS.intersection(map(slot_of, stored)):
            if problem := mismatch_of(stored, slot, weight.shape):
                raise store.misfit(path, problem)
    return optimizer


def _schedule_free(saved: Snapshot) -> ScheduleFreeSgd:
    option = "betas" if "betas" in saved.options else "momentum"

    def momentum(value: Any, selector: Any = "*") -> float:
        beta = value[0] if isinstance(value, list) else value
        if isinstance(beta, int | float) and not isinstance(selector, dict):
            return beta
        cause = f"a schedule or a function chose its {option}"
        raise CheckpointError(f"{saved.kind}'s average needs code, since {cause}. {_WITH_CODE}")

    groups = [
        (selector, {"momentum": momentum(dict(options)[option], selector)})
        for selector, options in saved.options.get("groups", [])
        if option in dict(options)
    ]
    return ScheduleFreeSgd(momentum=momentum(saved.options.get(option)), groups=groups)
