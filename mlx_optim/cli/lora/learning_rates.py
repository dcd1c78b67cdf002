"""Builds the learning rate from a number, an `lr_schedule`, or Hugging Face's schedule keys."""

import inspect
import math
import warnings
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from mlx_optim import schedules
from mlx_optim.errors import BuildError, suggest
from mlx_optim.options import checks
from mlx_optim.options.scalars import SCHEDULES, Scalar, Schedule, as_schedule
from mlx_optim.schedules.huggingface import from_scheduler_type

BY_POSITION = ("name", "arguments", "warmup", "warmup_init")
OF_HUGGING_FACE = ("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "warmup_ratio")


def total_updates(settings: SimpleNamespace) -> int:
    """Return the number of optimizer updates. Schedules count updates, not iterations."""
    return int(settings.iters // settings.grad_accumulation_steps)


def learning_rate(settings: SimpleNamespace) -> Scalar:
    given = [name for name in OF_HUGGING_FACE if getattr(settings, name)]
    total = total_updates(settings)
    if settings.lr_schedule:
        if given and "arguments" in settings.lr_schedule:  # mlx-lm runs such a config
            warnings.warn(
                f"Beside lr_schedule, these do nothing: {', '.join(given)}.", stacklevel=1
            )
        elif given:
            raise BuildError(f"lr_schedule is the whole schedule, so leave out {given[0]}.")
        keys = settings.lr_schedule.keys()
        if settings.lr_schedule.get("name") is None:
            raise BuildError("lr_schedule needs a name, such as cosine_decay.")
        if "arguments" in keys or keys <= set(BY_POSITION):
            return _by_position(settings.lr_schedule, total)
        return _by_keyword(settings.lr_schedule, total)
    if not given:
        return float(settings.learning_rate)
    if settings.warmup_steps and settings.warmup_ratio:
        raise BuildError("Choose either warmup_steps or warmup_ratio.")
    warmup = settings.warmup_steps or 0
    if warmup < 1:
        warmup = math.ceil(max(total, 1) * (warmup or settings.warmup_ratio or 0))
    name = settings.lr_scheduler_type or "constant_with_warmup"
    if warmup and name.lower() == "constant":
        raise BuildError("lr_scheduler_type constant has no warm-up: use constant_with_warmup.")
    kwargs = settings.lr_scheduler_kwargs or {}
    schedule = from_scheduler_type(name, settings.learning_rate, warmup, max(total, 1), kwargs)
    _warn_if_unfinished(warmup, total)
    return schedule


def _warn_if_unfinished(warmup: int, total: int) -> None:
    if 0 < total < warmup:
        warnings.warn(
            f"The warm-up takes {warmup} updates, but the run has only {total}, so the learning "
            "rate never reaches its peak.",
            stacklevel=1,
        )


def _by_keyword(data: Mapping[str, Any], total: int) -> Schedule:
    schedule: Schedule = as_schedule("lr_schedule", data)
    _warn_if_unfinished(checks.count("warmup_steps", data.get("warmup_steps") or 0), total)
    return schedule


def _by_position(config: Mapping[str, Any], total: int) -> Schedule:
    """Build a schedule from mlx-lm's form, which has positional `arguments`.

    The warm-up rises to the first argument, and holds that value for one more update.
    """
    for key in config.keys() - BY_POSITION:
        raise BuildError(
            f"lr_schedule with arguments has no key {key!r}. {suggest(key, BY_POSITION)}"
        )
    if (name := str(config["name"]).strip().lower()) not in SCHEDULES:
        raise BuildError(f"lr_schedule has no schedule {name!r}. {suggest(name, SCHEDULES)}")
    accepted, arguments = (
        list(inspect.signature(SCHEDULES[name]).parameters),
        config.get("arguments"),
    )
    if not (isinstance(arguments, list) and 0 < len(arguments) <= len(accepted)):
        raise BuildError(
            f"lr_schedule.arguments must be a list of {name}'s {', '.join(accepted)}, "
            f"but is {arguments!r}."
        )
    schedule = _by_keyword({"name": name, **dict(zip(accepted, arguments))}, total)
    if not (warmup := checks.count("lr_schedule.warmup", config.get("warmup") or 0)):
        return schedule
    _warn_if_unfinished(warmup, total)
    start = checks.non_negative("lr_schedule.warmup_init", config.get("warmup_init") or 0)
    rising = schedules.linear_schedule(start, arguments[0], warmup)
    return schedules.join_schedules([rising, schedule], [warmup + 1])
