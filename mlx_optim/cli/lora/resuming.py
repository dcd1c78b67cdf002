"""Opens the run that a command resumes or tests, and refuses what that run cannot change."""

import json
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlx_optim.cli.lora import old_runs
from mlx_optim.cli.lora.parsing import saved_in
from mlx_optim.cli.lora.settings import KEYS, Fixed, Settings, Values, flag_of, keys_of
from mlx_optim.cli.lora.values import ROW_KEYS
from mlx_optim.errors import BuildError
from mlx_optim.run import Folder

START_ANEW = "To start a new run from its weights, use --resume-adapter-file."
_SOURCES = ("data", "hf_dataset")
_OF_A_TEST = ("model", "chat_template", "add_eos", "assistant_only", *ROW_KEYS)


def open_run(folder: Folder, given: Values) -> None:
    """Set `folder.earlier`, with checked values. A command that only prints takes no lock."""
    writes = not given.get("plan") and "show_data" not in given
    resume, overwrite = given.get("resume", False), given.get("overwrite", False)
    if resume or (given.get("train") and writes):
        folder.open(resume, overwrite, lock=writes)
    if folder.earlier is not None:
        folder.earlier |= saved_in(folder.earlier, folder.config)
    elif resume and not given.get("train"):
        raise BuildError(f"There is no run in {folder.path}. Name its folder with --adapter-path.")
    elif "config" in given:
        for iteration, name, old, new in Folder.changes_in(Path(given["config"])):
            if iteration:
                folder.ranks.say(
                    f"This does not repeat the run of {given['config']}: that one changed {name} "
                    f"from {json.dumps(old)} to {json.dumps(new)} after iteration {iteration}."
                )


def of_tested_run(folder: Folder, given: Values) -> Values:
    """A test alone takes the run's model and data, and reads the rows as the run did."""
    is_alone = given.get("test") and not (given.get("train") or given.get("plan"))
    if not is_alone or given.get("adapter_path") == "":
        return {}
    path, saved = folder.path, dict[str, Any]()
    for place in [path.parent, path] if path.name in folder.SUBFOLDERS else [path]:
        run = type(folder)(place)
        with suppress(BuildError):  # the adapters are mlx-lm's, or they are in a subfolder
            run.open(resume=True, overwrite=False, lock=False)
        saved = saved_in(run.earlier, run.config) if run.earlier else saved
    keys = _OF_A_TEST if any(map(given.get, _SOURCES)) else (*_SOURCES, *_OF_A_TEST)
    unset = (key for key in keys if key in saved and key not in given)
    kept = {key: saved[key] for key in unset if saved[key] != KEYS[key].default}
    if kept:
        folder.ranks.say(f"Using the run's {', '.join(kept)}.")
    return kept


def without_outdated(given: Values, keys: Collection[str], folder: Folder) -> Values:
    """Leave out the config's `keys` that still hold a value which the run was changed away from.

    Otherwise, resuming a rescued run with its config would restore the rate that diverged.
    """
    if (run := folder.earlier) is None:
        return given
    values = as_json(given)
    other = [key for key in sorted(keys) if values[key] != run.get(key)]
    outdated = folder.ranks.on_first(
        lambda: [key for key in other if values[key] in folder.former_values(key)]
    )
    for key in outdated:
        folder.ranks.say(
            f"The config has {key} {values[key]}, but the run was changed to "
            f"{run.get(key)}, and keeps that. To change it back, use {flag_of(key)}."
        )
    return {key: x for key, x in given.items() if key not in outdated}


def find_start(folder: Folder, settings: Settings) -> None:
    """Set `folder.start`, and the settings that it was trained with, whichever its release."""
    folder.start_file = file = settings.resume_adapter_file
    folder.find_start(settings.resume_from)
    saved = folder.ranks.on_first(lambda: old_runs.settings_at_start(folder))
    folder.start.extra["settings"], now = saved, as_json(vars(settings))
    for name in keys_of(Fixed):
        if saved.get(name, now[name]) != now[name]:
            change = f"{name} {saved[name]!r}, and cannot resume with {now[name]!r}"
            raise BuildError(f"The run was started with {change}. {START_ANEW}")
    if file and folder.start.file:
        first = (folder.earlier or {}).get("resume_adapter_file")
        has_moved = first and not os.path.exists(first)
        if not (has_moved or (first and os.path.realpath(first) == os.path.realpath(file))):
            raise BuildError(
                f"The run resumes from its checkpoint, not from {file}. Use --resume-from to go "
                "back, or another --adapter-path to start from that file."
            )


def as_json(values: Values) -> dict[str, Any]:
    return dict(json.loads(json.dumps(values, default=str)))
