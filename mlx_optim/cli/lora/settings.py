"""A run's settings. By priority: flags, the YAML file, the resumed run, the defaults."""

import copy
import json
import warnings
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from mlx_optim.cli.lora import optimizers
from mlx_optim.cli.lora.keys import KEYS, flag_of
from mlx_optim.cli.lora.learning_rates import OF_HUGGING_FACE
from mlx_optim.errors import BuildError

Settings = SimpleNamespace
"""One attribute for each key, which is the form that mlx-lm's functions take."""

_NOT_INHERITED = (
    "config",
    "train",
    "test",
    "plan",
    "resume",
    "resume_from",
    "overwrite",
    "adapter_path",
    "trust_remote_code",
)
_FREE_ON_RESUME = (
    *_NOT_INHERITED,
    *("model", "data", "hf_dataset", "resume_adapter_file"),  # their contents are compared instead
    *("iters", "save_every", "steps_per_report", "steps_per_eval", "val_batches", "test_batches"),
    *("max_skipped_steps", "grad_checkpoint", "clear_cache_threshold", "memory_limit"),
    *("report_to", "project_name", "keep_checkpoints", "shard_weights"),
)
_CHANGEABLE = (
    *("learning_rate", "lr_schedule", *OF_HUGGING_FACE, "lora_plus_ratio"),
    *("max_grad_norm", "skip_nonfinite", "optimizer_config", "precision"),
    *("batch_size", "grad_accumulation_steps"),
)
"""These affect the updates but may change on resume. Each change is printed and logged."""
_REPLACES = {
    **dict.fromkeys(("learning_rate", *OF_HUGGING_FACE), ("lr_schedule",)),
    "lr_schedule": OF_HUGGING_FACE,
    "lr_scheduler_type": ("lr_schedule", "lr_scheduler_kwargs"),
    "warmup_steps": ("lr_schedule", "warmup_ratio"),
    "warmup_ratio": ("lr_schedule", "warmup_steps"),
}
"""On resume, a new value for a key unsets the listed keys, since no flag can unset them."""


def complete(given: Mapping[str, Any], earlier: Mapping[str, Any] | None = None) -> Settings:
    """`earlier` holds the settings of the run that is being resumed."""
    kept = {name: x for name, x in (earlier or {}).items() if name in KEYS.keys() - _NOT_INHERITED}
    unset = dict.fromkeys(_replaced(given, kept))
    defaults = {name: key.default for name, key in KEYS.items()}
    values: dict[str, Any] = {**defaults, **kept, **unset, **given}
    values["optimizer"] = optimizers.proper_name(values["optimizer"])
    if "learning_rate" not in {**kept, **given} and values["optimizer"] == "Prodigy":
        values["learning_rate"] = 1.0  # a factor on the learning rate that Prodigy estimates
    values["optimizer_config"] = optimizers.own_options(
        values["optimizer"], values["optimizer_config"]
    )
    values["train"] |= values["resume"] or values["plan"]
    if not (values["train"] or values["test"]):
        raise BuildError("Nothing to do. Add --train, --resume or --test.")
    if values["resume"] and values["overwrite"]:
        raise BuildError("Choose either --resume or --overwrite.")
    # mlx-lm treats a missing `*_feature` attribute differently from None.
    absent = [name for name, x in values.items() if x is None and name.endswith("_feature")]
    present = {name: copy.deepcopy(x) for name, x in values.items() if name not in absent}
    changes_from(kept, settings := Settings(**present))
    return settings


def _replaced(given: Mapping[str, Any], kept: Mapping[str, Any]) -> list[str]:
    """Return the resumed run's keys that the given ones unset."""
    new = [n for n in _REPLACES if given.get(n) is not None and given[n] != kept.get(n)]
    has_rate = "learning_rate" in given
    inherits_schedule = kept.get("lr_schedule") and "lr_schedule" not in given
    if inherits_schedule and given.get("learning_rate") == KEYS["learning_rate"].default:
        new.append("learning_rate")  # a scheduled run saves this default without using it
    if inherits_schedule and new and not has_rate:
        raise BuildError(
            f"{flag_of(new[0])} replaces the run's lr_schedule, so give --learning-rate too."
        )
    is_ignored = kept and "learning_rate" in new and given.get("lr_schedule")
    if is_ignored or (inherits_schedule and has_rate and not new):
        warnings.warn("learning_rate does nothing: lr_schedule replaces it.", stacklevel=1)
    return [other for name in new for other in _REPLACES[name] if kept.get(other)]


def training_settings(settings: Settings) -> dict[str, Any]:
    """Return the settings that affect the updates, as JSON values."""
    values = {name: x for name, x in vars(settings).items() if name not in _FREE_ON_RESUME}
    return dict(json.loads(json.dumps(values, default=str)))


def changes_from(earlier: Mapping[str, Any], settings: Settings) -> dict[str, dict[str, Any]]:
    """Return the `training_settings` that differ. Raise if one may not change on resume."""
    changes = {}
    for name, now in training_settings(settings).items():
        if (before := earlier.get(name, now)) == now:
            continue
        if name not in _CHANGEABLE:
            raise BuildError(
                f"The run was started with {name} {before!r}, and cannot resume with {now!r}. "
                "To start a new run from its weights, use --resume-adapter-file."
            )
        changes[name] = {"from": before, "to": now}
    return changes


def changed(settings: Settings, **values: Any) -> Settings:
    return Settings(**(vars(settings) | values))
