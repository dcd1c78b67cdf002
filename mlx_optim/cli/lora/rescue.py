"""Builds the command that rewinds a diverged run and resumes at a lower learning rate."""

import inspect
import json
import math
import shlex
import sys
from collections.abc import Callable
from typing import Any

from mlx_optim.cli.lora.settings import Settings, flag_of
from mlx_optim.options.scalars import SCHEDULES

_HIGHEST_USUAL = {"lion": 1e-4, "muon": 0.02, "sgd": 0.01, "adadelta": 1, "prodigy": 1, "lbfgs": 1}
"""The highest usual learning rate, by substring of the optimizer's name. Others get Adam's."""
_OF_ADAM = 1e-3
_LEARNING_RATES = (
    *("value", "values", "init", "peak", "base", "end", "final", "lr_end", "min_lr"),
    *("warmup_init", "lr", "adamw_lr", "learning_rate"),
)
"""The keys of schedules and of optimizer_config that hold a learning rate."""


def command_for(settings: Settings, iteration: int, highest: float = math.inf) -> str:
    """`highest` is a learning rate that the run had before the user raised it."""
    words = words_to_go_back(settings.adapter_path, iteration)
    for key, value in _lowered(settings, highest).items():
        words += [flag_of(key), json.dumps(value, default=str)]
    # A resumed run does not inherit these flags.
    words += [flag_of(key) for key in ("test", "trust_remote_code") if getattr(settings, key)]
    return shlex.join(words)


def words_to_go_back(folder: str, iteration: int) -> list[str]:
    # After `python -m mlx_optim`, the command may not be on the path.
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    is_module = spec is not None and spec.name == "mlx_optim.__main__"
    program = [sys.executable, "-m", "mlx_optim"] if is_module else ["mlx_optim"]
    return [*program, "lora", "--adapter-path", folder, "--resume-from", str(iteration)]


def _lowered(settings: Settings, highest: float) -> dict[str, Any]:
    """Return the settings that change when all learning rates are lowered by one factor.

    The peak becomes a tenth of itself or of the highest usual one, whichever is lower, since a
    tenth of 1e6 would diverge too.
    """
    key = "lr_schedule" if settings.lr_schedule else "learning_rate"
    found: list[float] = []
    _mapped(getattr(settings, key), found.append, key)
    name = settings.optimizer.lower()
    usual = next((x for part, x in _HIGHEST_USUAL.items() if part in name), _OF_ADAM)
    factor = 0.1 * usual / max([usual, *found])
    if key == "learning_rate" and 0 < highest < factor * found[0]:
        factor = highest / found[0]

    def lower(learning_rate: float) -> float:
        return float(f"{factor * learning_rate:.3g}")

    lowered = {key: _mapped(getattr(settings, key), lower, key)}
    for other in ("lr_scheduler_kwargs", "optimizer_config"):
        options = getattr(settings, other) or {}
        keys = options.keys() & {*_LEARNING_RATES, "groups"}
        if (new := options | {x: _mapped(options[x], lower, x) for x in keys}) != options:
            lowered[other] = new
    return lowered


def _mapped(data: Any, change: Callable[[float], Any], key: str) -> Any:
    """A copy of the value of `key`, with `change` applied to each learning rate in it."""
    if isinstance(data, list):
        return [_mapped(item, change, key) for item in data]
    if not isinstance(data, dict):
        return change(float(data)) if key in _LEARNING_RATES and data is not None else data
    if "name" in data and key not in (*_LEARNING_RATES, "lr_schedule", "schedule", "schedules"):
        return data  # the schedule of another option
    copy = {name: _mapped(x, change, name) for name, x in data.items()}
    if "arguments" in data:  # mlx-lm's form
        names = inspect.signature(SCHEDULES[str(data["name"]).strip().lower()]).parameters
        copy["arguments"] = [_mapped(x, change, name) for name, x in zip(names, data["arguments"])]
    return copy
