"""Reads the keys of a RETURNN config that concern the optimizer."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, Self

from mlx_optim.errors import BuildError
from mlx_optim.options import checks
from mlx_optim.options.types import Numeric, Option
from mlx_optim.training.blacklist import BLACKLIST
from mlx_optim.training.unapplied import normalised_key
from mlx_optim.transforms import clip_by_global_norm, clip_by_value, gradient_noise
from mlx_optim.transforms.base import Transform

_ALLOWED = "num_allowed_consec_invalid_gradient_steps"
_TRANSFORMS: dict[str, Callable[[float], Transform]] = {
    "gradient_noise": gradient_noise,
    "gradient_clip": clip_by_value,
    "gradient_clip_global_norm": clip_by_global_norm,
}
_KEYS = ("optimizer", "dynamic_learning_rate", BLACKLIST, _ALLOWED, *_TRANSFORMS)
_LEARNING_RATE = Numeric(checks.non_negative)


@dataclass(frozen=True)
class Config:
    optimizer: Any
    dynamic_learning_rate: Callable[..., Any] | None
    transforms: list[Transform]
    allowed_invalid_steps: int | None
    blacklist: Any
    rates: dict[str, Any]
    """The number or schedule under `learning_rate`, and under other spellings of it."""
    bad_rates: list[str]
    """A message for each such key with an invalid value. No error: the training loop may use it."""

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> Self:
        if not isinstance(config, Mapping):
            raise BuildError(f"config must be a mapping, but is {config!r}.")
        for key in other_keys(config):
            if meant := _intended_key(key):
                raise BuildError(f"Updater does not read the key {key!r}. Did you mean {meant!r}?")
        if config.get("optimizer") is None:
            raise BuildError("The config needs an 'optimizer', such as {'class': 'adamw'}.")
        dynamic = config.get("dynamic_learning_rate")
        if dynamic is not None and not callable(dynamic):
            raise BuildError(f"dynamic_learning_rate must be a function, but is {dynamic!r}.")
        amount = Option(checks.non_negative, optional=True)
        amounts = {key: amount.clean(key, config.get(key)) for key in _TRANSFORMS}
        transforms = [make(amounts[key]) for key, make in _TRANSFORMS.items() if amounts[key]]
        allowed = Option(checks.Integer(), optional=True).clean(_ALLOWED, config.get(_ALLOWED))
        blacklist = config.get(BLACKLIST)
        return cls(
            config["optimizer"],
            dynamic,
            transforms,
            allowed,
            blacklist,
            *_read_learning_rates(config),
        )


def other_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """All that `Config` does not read."""
    return {key: x for key, x in config.items() if key not in _KEYS and not _is_lr_key(key)}


def _is_lr_key(key: Any) -> bool:
    return normalised_key(key) in ("learning_rate", "learningrate") and not str(key).startswith("_")


def _read_learning_rates(config: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    rates, problems = {}, []
    for key in sorted(filter(_is_lr_key, config), key=lambda key: key != "learning_rate"):
        try:
            if not checks.is_none(config[key]):
                rates[key] = _LEARNING_RATE(key, config[key])
        except Exception as error:  # a function that is no schedule may fail in any way
            problems.append(f"{key!r} ({str(error).rstrip('.')})")
    return rates, problems


def _intended_key(key: Any) -> str | None:
    """The known key that `key` may be a misspelling of. A typo would silently do nothing."""
    # Do not split at capitals: a class `GradClipper` in a config is not a typo.
    words = normalised_key(re.sub(r"\d", " ", str(key).lower())).split("_")
    if {"gradient", "clip"} <= set(words) or words == ["max", "gradient", "norm"]:
        return "gradient_clip_global_norm" if "norm" in words else "gradient_clip"
    return next(iter(get_close_matches("_".join(words), _KEYS, n=1, cutoff=0.85)), None)
