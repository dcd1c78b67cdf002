"""The rules between settings: what one implies, replaces, overrules or forbids.

Those that depend on which optimizer or schedule is built are where that is built.
"""

import math
import os
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from mlx_optim.cli.lora import optimizers
from mlx_optim.cli.lora.learning_rates import OF_HUGGING_FACE, peak_of
from mlx_optim.cli.lora.settings import KEYS, STARTS, Action, Settings, Values, flag_of, keys_of
from mlx_optim.errors import BuildError
from mlx_optim.run import Folder, Ranks

_REPLACES = {
    **dict.fromkeys(("learning_rate", *OF_HUGGING_FACE), ("lr_schedule",)),
    "lr_schedule": OF_HUGGING_FACE,
    "lr_scheduler_type": ("lr_schedule", "lr_scheduler_kwargs"),
    "warmup_steps": ("lr_schedule", "warmup_ratio"),
    "warmup_ratio": ("lr_schedule", "warmup_steps"),
}
"""On resume, a new value for a key unsets the listed keys, since no flag can unset them."""
_LONG_RUN = 10**9


def complete(given: Values, run: Values | None = None, in_file: Collection[str] = ()) -> Settings:
    """Fill in what is not given: from the config of the `run` that is resumed, or the defaults.

    `in_file` names the given keys that come from the YAML file. The others are flags.
    """
    kept = _inherited(given, run or {}, in_file)
    chosen = kept | dict(given)
    defaults = {name: key.default for name, key in KEYS.items()}
    merged = defaults | chosen
    merged["optimizer"] = name = optimizers.proper_name(merged["optimizer"])
    merged["optimizer_config"] = optimizers.own_options(name, merged["optimizer_config"])
    if name == "Prodigy" and "learning_rate" not in chosen:
        merged["learning_rate"] = 1.0  # a factor on the learning rate that Prodigy estimates
    if name == "adafactor":
        merged["optimizer_config"] = _adafactor_options(merged, defaults | kept)
    if merged["fine_tune_type"] == "full" and "num_layers" not in chosen:
        merged["num_layers"] = -1
    shows_training = merged["show_data"] is not None and not merged["test"]
    merged["train"] |= merged["resume"] or merged["plan"] or shows_training
    for key, reason in _overruled(settings := Settings(**merged)):
        if key in given and key not in in_file:
            raise BuildError(f"{flag_of(key)} would do nothing, since {reason}.")
        if given.get(key, defaults[key]) != defaults[key]:  # mlx-lm's example has all of these
            Ranks().say(f"Not using the config's {key}, since {reason}.")
    return settings


def _inherited(given: Values, run: Values, in_file: Collection[str]) -> dict[str, Any]:
    """Return the settings that a resumed run keeps unless they are given again."""
    own = (*keys_of(Action), *STARTS)
    kept = {name: x for name, x in run.items() if name in KEYS and name not in own}
    new = [name for name in _REPLACES if name in given and given[name] != kept.get(name)]
    if "learning_rate" in given.keys() - in_file:  # a scheduled run saves one that it does not use
        new.append("learning_rate")
    unset = [other for name in new for other in _REPLACES[name] if kept.get(other)]
    is_ended = kept.get("lr_schedule") and ("lr_schedule" in unset or "lr_schedule" in new)
    if is_ended and not (given.get("lr_schedule") or "learning_rate" in given):
        raise BuildError(f"{new[0]} replaces the run's lr_schedule, so give --learning-rate too.")
    if "iters" in given:
        unset.append("epochs")
    return kept | dict.fromkeys(unset)


def _adafactor_options(now: Values, before: Values) -> dict[str, Any]:
    """Make Adafactor step by the learning rate, as in transformers, unless the user chose."""
    switches = ("relative_step", "scale_parameter")
    options = {key: before["optimizer_config"].get(key, False) for key in switches}
    options |= now["optimizer_config"]
    for key in ("learning_rate", "lr_schedule", *OF_HUGGING_FACE):
        if options["relative_step"] and now[key] != before[key]:
            raise BuildError(f"Adafactor's relative_step sets the learning rate. Leave out {key}.")
    return options


def _overruled(settings: Settings) -> Iterator[tuple[str, str]]:
    """Yield each key that another setting leaves without effect, and the reason."""
    if settings.lr_schedule:
        peak = peak_of(settings.lr_schedule)
        if not math.isclose(peak, settings.learning_rate, rel_tol=1e-3):
            yield "learning_rate", f"lr_schedule sets the learning rate, with a peak of {peak:.3g}"
    if settings.fine_tune_type == "full":
        yield "lora_parameters", "fine_tune_type full adds no adapters"
    if settings.hf_dataset:
        yield "data", "hf_dataset names the data"
    if not settings.train:
        yield "resume_adapter_file", "a test alone takes its adapters from adapter_path"
    if not settings.report_to:
        yield "project_name", "report_to names no service"


def checked(settings: Settings, given: Values, folder: Folder) -> Settings:
    """Refuse what cannot run on these ranks and in this folder."""
    size, ranks, start = settings.batch_size, folder.ranks.size, settings.resume_adapter_file
    if not (settings.train or settings.test):
        raise BuildError("Nothing to do. Add --train, --resume or --test.")
    if size % ranks:
        raise BuildError(f"batch_size is {size}, which {ranks} ranks cannot share evenly.")
    if settings.test and settings.test_batches == 0:
        raise BuildError("test_batches is 0, so there is nothing to test. Use -1 for all of them.")
    if settings.train:
        if start is not None and folder.start.file is None and not os.path.isfile(start):
            raise BuildError(f"resume_adapter_file is {start!r}, which is not a file.")
        # With `epochs` the length is not known yet, and a schedule may refuse a short one.
        optimizers.build(replace(settings, iters=_LONG_RUN) if settings.epochs else settings, {})
    if settings.shard_weights and ranks == 1 and not settings.plan:
        if "shard_weights" in given:
            raise BuildError("--shard-weights needs several processes, under mlx.launch.")
        return replace(settings, shard_weights=False)  # the run was started on more
    return settings
