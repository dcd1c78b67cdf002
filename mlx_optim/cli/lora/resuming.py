"""Finds the checkpoint to resume from, and applies changed settings to its state."""

import json
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from mlx_optim import checkpoint
from mlx_optim.cli.lora.batches import Batches
from mlx_optim.cli.lora.folder import CHANGED, Folder
from mlx_optim.cli.lora.keys import flag_of
from mlx_optim.cli.lora.settings import Settings, changes_from
from mlx_optim.cli.lora.tally import Tally
from mlx_optim.core.updatable import Updatable
from mlx_optim.errors import BuildError, CheckpointError
from mlx_optim.state.store import commit
from mlx_optim.storage import files
from mlx_optim.storage.snapshot import Snapshot
from mlx_optim.training import Accumulate
from mlx_optim.tree.model import index_model
from mlx_optim.tree.shards import shardings_of

SOURCES = ("model", "data")


@dataclass(frozen=True)
class Start:
    """Where a run starts. The fields are JSON values, since rank 0 sends them to the others."""

    file: str | None = None
    """The checkpoint, or None for a run that starts at the beginning."""
    iteration: int = 0
    extra: dict[str, Any] = field(default_factory=dict)
    changes: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each setting that differs from the checkpoint's, with its "from" and its "to"."""

    def schedule_offset(self) -> int:
        """What to add to `iters` for a schedule to end with the run.

        A schedule's length is `iters // grad_accumulation_steps`, but the earlier updates may have
        been made with another accumulation.
        """
        offset: int = self.extra.get("schedule_offset", 0)
        if (steps := self.changes.get("grad_accumulation_steps")) is None:
            return offset
        updates = -(-(self.iteration + offset) // steps["from"])
        return int(updates * steps["to"] - self.iteration)

    def loader_of(self, batches: Batches) -> Any:
        """Wrap `batches` to fill in the old batch size, which layout 1 did not save."""
        size = self.changes.get("batch_size")
        old = {} if size is None else {"sizes": {"batch_size": size["from"]}}
        return SimpleNamespace(
            state_dict=batches.state_dict,
            load_state_dict=lambda state: batches.load_state_dict(old | state),
        )


def outdated_keys(
    in_file: Mapping[str, Any], earlier: Mapping[str, Any], folder: Folder
) -> list[str]:
    """Return the config's keys that still hold a value which the run was changed away from.

    Otherwise, resuming a rescued run with its config would restore the rate that diverged.
    """
    values = json.loads(json.dumps(in_file, default=str))
    names = [
        name
        for name, value in sorted(values.items())
        if value != earlier.get(name) and value in folder.former_values(name)
    ]
    for name in names:
        warnings.warn(
            f"The config has {name} {values[name]}, but the run was changed to "
            f"{earlier.get(name)}, and keeps that. To change it back, use {flag_of(name)}.",
            stacklevel=1,
        )
    return names


def find_start(folder: Folder, settings: Settings, earlier: Mapping[str, Any] | None) -> Start:
    """`earlier` holds the settings of the folder's last run. Nothing is changed."""
    wanted, numbered = settings.resume_from, folder.numbered_checkpoints()
    if earlier is None:
        if wanted:
            raise BuildError(
                f"There is no run in {folder.path} to take back to iteration {wanted}."
            )
        return Start()
    if wanted in numbered:
        return _start_at(numbered[wanted], folder, settings, earlier)
    iterations, sources = set(numbered), {}
    if folder.checkpoint.exists():
        latest = _start_at(folder.checkpoint, folder, settings, earlier)
        if wanted in (None, latest.iteration):
            return latest
        iterations.add(latest.iteration)
        sources = {name: latest.extra[name] for name in SOURCES}
    if not (iterations and folder.holds(settings.resume_adapter_file)):
        if wanted == 0 or (wanted is None and not iterations):
            return Start(extra=sources, changes=changes_from(earlier, settings))
        iterations.add(0)
    lack = (
        f"{folder.checkpoint} is gone."
        if wanted is None
        else f"{folder.path} has no checkpoint of iteration {wanted}."
    )
    raise BuildError(
        f"{lack} --resume-from can go back to {' or '.join(map(str, sorted(iterations)))}. "
        "With --keep-checkpoints, a run keeps more."
    )


def _start_at(file: Path, folder: Folder, settings: Settings, earlier: Mapping[str, Any]) -> Start:
    extra = checkpoint.load(file, helpers={"progress": (tally := Tally())}, random_state=False)
    if not (isinstance(extra, dict) and extra.keys() >= set(SOURCES)):
        raise CheckpointError(f"{file} is not a checkpoint of `mlx_optim lora`.")
    if (saved := extra.get("settings")) is None:
        # Layout 1 checkpoints hold no settings, so undo the changes that were logged since.
        saved = dict(earlier)
        for record in reversed(folder.records()[tally.records :]):
            saved |= {name: change["from"] for name, change in record.get(CHANGED, {}).items()}
    return Start(str(file), tally.iteration, extra, changes_from(saved, settings))


def load_with_own_options(file: Path, model: Any, optimizer: Updatable) -> None:
    """Restore an optimizer's state alone, where `checkpoint.load` would restore its options too."""
    shardings = shardings_of(index_model(model))
    saved = files.load_run(file, shardings, model=False, optimizer=True).optimizer or Snapshot()
    steps = saved.options["steps"] if saved.kind == Accumulate.KIND else 1
    target = optimizer
    if isinstance(optimizer, Accumulate) and optimizer.steps != steps:
        target = optimizer.optimizer
    if steps > 1 and not isinstance(target, Accumulate):
        target = Accumulate(target, steps, precision=getattr(target, "precision", "float32"))
    try:
        commit(target._prepare(_with_options(saved, target._snapshot_header())))
        target.init(model)  # converts the slots, or refuses them before the folder is touched
    except CheckpointError as error:
        raise CheckpointError(
            f"The saved state cannot take the changed settings. {error}"
        ) from None
    if target is not optimizer and isinstance(target, Accumulate):
        target.flush(model)  # apply the pending micro-batches as one last update


def _with_options(saved: Snapshot, header: Snapshot) -> Snapshot:
    scalars = dict(saved.scalars)
    if isinstance(header.options.get("lr"), float):  # or the saved learning rate would win
        scalars.pop("learning_rate", None)
    parts = list(map(_with_options, saved.parts, header.parts))
    return replace(saved, options=header.options, scalars=scalars, parts=parts)
