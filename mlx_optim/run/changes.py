"""Resumes an optimizer whose options differ from those that it was saved with."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlx_optim import checkpoint
from mlx_optim.core.updatable import Updatable
from mlx_optim.errors import CheckpointError
from mlx_optim.run.exchange import named_weights
from mlx_optim.run.ranks import Ranks
from mlx_optim.state.store import commit
from mlx_optim.storage import files
from mlx_optim.storage.snapshot import Snapshot
from mlx_optim.training import Accumulate
from mlx_optim.tree.model import index_model
from mlx_optim.tree.shards import shardings_of


def options_of(optimizer: Updatable) -> dict[str, Any]:
    """Return every option as JSON, under a name such as `AdamW.lr`, or `AdamW2.lr` for a second."""
    options: dict[str, Any] = {}
    kinds = []
    for part in optimizer._snapshot_header().walk():
        kinds.append(part.kind)
        owner = f"{part.kind}{kinds.count(part.kind)}" if part.kind in kinds[:-1] else part.kind
        options |= {f"{owner}.{name}": value for name, value in part.options.items()}
    return options


def between(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    pairs = {name: {"from": before.get(name), "to": now.get(name)} for name in {**now, **before}}
    return {name: pair for name, pair in pairs.items() if pair["from"] != pair["to"]}


def load(file: Path, model: Any, optimizer: Updatable, helpers: Any, is_changed: bool) -> None:
    """Restore a run. A changed optimizer gets the saved state alone, and keeps its own options."""
    trainable = set(named_weights(model))
    checkpoint.load(file, model, None if is_changed else optimizer, helpers=helpers)
    if differing := trainable ^ set(named_weights(model)):  # the run itself may have frozen them
        Ranks().say(
            "Warning: A resume freezes what the run had frozen, which differs from this model for "
            f"{min(differing)}. To train other weights, start a new run from this one's.",
            sys.stderr,
        )
    if not is_changed:
        return
    shardings = shardings_of(index_model(model))
    saved = files.load_run(file, shardings, model=False, optimizer=True).optimizer or Snapshot()
    steps = saved.options["steps"] if saved.kind == Accumulate.KIND else 1
    target = optimizer
    if isinstance(optimizer, Accumulate) and optimizer.steps != steps:
        target = optimizer.optimizer
    if steps > 1 and not isinstance(target, Accumulate):
        precision = getattr(target, "precision", None)
        storage: dict[str, Any] = {"precision": precision} if precision else {}
        target = Accumulate(target, steps, **storage)
    try:
        commit(target._prepare(_with_options(saved, target._snapshot_header())))
        target.init(model)  # converts the slots, or refuses them before the folder is touched
    except CheckpointError as error:
        raise CheckpointError(f"The state cannot take the changed settings. {error}") from None
    if target is not optimizer and isinstance(target, Accumulate):
        target.flush(model)  # apply the pending micro-batches as one last update


def _with_options(saved: Snapshot, header: Snapshot) -> Snapshot:
    scalars = dict(saved.scalars)
    if isinstance(header.options.get("lr"), float):  # or the saved learning rate would win
        scalars.pop("learning_rate", None)
    options = dict(header.options)
    if options.get("precision", "") is None:  # unset, so as it was saved
        options["precision"] = saved.options.get("precision")
    parts = list(map(_with_options, saved.parts, header.parts))
    return replace(saved, options=options, scalars=scalars, parts=parts)
