"""Checks for the settings that are more than a number, a flag or a choice."""

import os
import re
from collections.abc import Mapping
from typing import Any

from mlx_optim.errors import BuildError
from mlx_optim.options import checks
from mlx_optim.options.checks import Check, count, positive_count

_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmg", start=1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_FEWEST_BARE_BYTES = 100_000
below_one = checks.Number(0, 1, "[)")
count_or_all = checks.Integer(-1)
seed = checks.Integer(0, 2**32 - 1)  # NumPy's limit


def text(name: str, value: Any) -> str:
    if isinstance(value, Mapping | list | bool):
        raise BuildError(f"{name} must be a name or a path, but is {value!r}.")
    if isinstance(value, float):  # 1.10 has lost its zero
        raise BuildError(f"{name} was read as the number {value}. Put it in quotes.")
    return str(value).strip()


def path(name: str, value: Any) -> str:
    return os.path.expanduser(text(name, value))


def mapping(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise BuildError(f"{name} must be keys with values, as in {{key: 1}}, but is {value!r}.")
    return {str(key).strip(): item for key, item in value.items()}


def schedule(name: str, value: Any) -> dict[str, Any] | None:
    if isinstance(value, str):
        raise BuildError(f"{name} needs arguments too. For {value!r} alone, use lr_scheduler_type.")
    return mapping(name, value) or None


def size(name: str, value: Any) -> int:
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*([a-z]*)", str(value).strip().lower())
    if match is None or match[2] not in _UNITS:
        raise BuildError(f"{name} must be a size such as 500MB or 2GB, but is {value!r}.")
    return round(float(match[1]) * _UNITS[match[2]])


def memory_limit(name: str, value: Any) -> int:
    if not 0 < (limit := size(name, value)) < 2**63:
        raise BuildError(f"{name} must be a size such as 12GB, but is {value!r}.")
    if limit < _FEWEST_BARE_BYTES and not (typed := str(value).strip())[-1].isalpha():
        raise BuildError(f"{name} is {typed}, which needs a unit, as in {typed}GB or {typed}MB.")
    return limit


def layers(name: str, value: Any) -> int:
    if not (number := count_or_all(name, value)):
        raise BuildError(f"{name} must be at least 1, or -1 for all, but is 0.")
    return number


def warmup(name: str, value: Any) -> float:
    number = checks.non_negative(name, value)
    return number if 0 < number < 1 else count(name, value)


LORA_DEFAULTS = {"rank": 8, "dropout": 0.0, "scale": 20.0}
LORA_KEYS: dict[str, Check] = {
    "rank": positive_count,
    "scale": checks.finite,
    "dropout": below_one,
    "keys": lambda name, value: list(checks.list_of(text)(name, value)),
}


def lora_parameters(name: str, value: dict[str, Any]) -> dict[str, Any]:
    return LORA_DEFAULTS | {key: LORA_KEYS[key](f"{name}.{key}", x) for key, x in value.items()}


FEATURES = ("prompt_feature", "completion_feature", "chat_feature", "text_feature")
ROW_KEYS: dict[str, Check] = {**dict.fromkeys(FEATURES, text), "mask_prompt": checks.flag}
"""The settings that each dataset on the hub may have for itself."""
_HUB_KEYS = ("path", "config", "train_split", "valid_split", "test_split", *ROW_KEYS)


def datasets(name: str, value: Any) -> list[dict[str, Any]] | None:
    if value in (False, {}):
        return None
    sources = [mapping(name, each) for each in (value if isinstance(value, list) else [value])]
    for source in sources:
        checks.reject_unknown(name, source, _HUB_KEYS)
        if "path" not in source:
            raise BuildError(f"{name} needs a path, which is the dataset's name on the hub.")
    return sources


OF_YAML = (mapping, schedule, lora_parameters, datasets)
"""The checks of the settings whose flags take YAML."""
