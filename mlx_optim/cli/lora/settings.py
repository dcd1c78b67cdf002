"""A run's settings: the flags, over a YAML file, over those of a resumed run, over the defaults."""

import copy
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from mlx_optim.cli.lora import optimizers
from mlx_optim.cli.lora.keys import KEYS
from mlx_optim.errors import BuildError

Settings = SimpleNamespace
"""One attribute for each key, which is the form that mlx-lm's functions take."""

_OF_ONE_CALL = (
    "config",
    "train",
    "test",
    "plan",
    "resume",
    "overwrite",
    "adapter_path",
    "trust_remote_code",
)
_FREE_ON_RESUME = (
    *_OF_ONE_CALL,
    *("model", "data", "hf_dataset", "resume_adapter_file"),  # their contents are compared instead
    *("iters", "save_every", "steps_per_report", "steps_per_eval", "val_batches", "test_batches"),
    *("max_skipped_steps", "grad_checkpoint", "clear_cache_threshold", "memory_limit"),
    *("report_to", "project_name"),
)


def complete(given: Mapping[str, Any], earlier: Mapping[str, Any] | None = None) -> Settings:
    """`earlier` holds the settings of the run that is being resumed."""
    kept = {name: x for name, x in (earlier or {}).items() if name in KEYS.keys() - _OF_ONE_CALL}
    values = {name: key.default for name, key in KEYS.items()} | kept | {**given}
    values["optimizer"] = optimizers.proper_name(values["optimizer"])
    if "learning_rate" not in {**kept, **given} and values["optimizer"] == "Prodigy":
        values["learning_rate"] = 1.0  # it is a factor there, on a rate that Prodigy finds
    values["optimizer_config"] = optimizers.own_options(
        values["optimizer"], values["optimizer_config"]
    )
    values["train"] |= values["resume"] or values["plan"]
    if not (values["train"] or values["test"]):
        raise BuildError("Nothing to do. Add --train, --resume or --test.")
    if values["resume"] and values["overwrite"]:
        raise BuildError("Choose either --resume or --overwrite.")
    for name, before in kept.items():
        if name not in _FREE_ON_RESUME and values[name] != before:
            raise BuildError(
                f"The run was started with {name} {before!r}, and cannot resume with "
                f"{values[name]!r}. To start a new run from its weights, use --resume-adapter-file."
            )
    # mlx-lm tells an absent feature name from one that is None.
    absent = [name for name, x in values.items() if x is None and name.endswith("_feature")]
    return Settings(**{name: copy.deepcopy(x) for name, x in values.items() if name not in absent})


def changed(settings: Settings, **values: Any) -> Settings:
    return Settings(**(vars(settings) | values))
