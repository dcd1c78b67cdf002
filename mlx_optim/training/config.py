"""Reads the keys of a RETURNN config that concern the optimizer.

A key that would affect the update, but that `Updater` does not apply, is refused. Such keys are
matched by the words in them, since every trainer spells them differently. Keys about the data, the
model, the loss and the length of the run are left to the training loop.
"""

import math
import re
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

from mlx_optim.core.updatable import Updatable
from mlx_optim.errors import BuildError, nearest
from mlx_optim.options.checks import Integer, is_none, non_negative, optional
from mlx_optim.options.scalars import Scalar
from mlx_optim.options.types import Numeric, canonical
from mlx_optim.schedules.driven import DrivenOption
from mlx_optim.training.blacklist import BLACKLIST
from mlx_optim.transforms import clip_by_global_norm, clip_by_value, gradient_noise
from mlx_optim.transforms.base import Transform

_ALLOWED = "num_allowed_consec_invalid_gradient_steps"
_ACCUMULATION = "accum_grad_multiple_step"
_TRANSFORMS: dict[str, Callable[[float], Transform]] = {
    "gradient_noise": gradient_noise,
    "gradient_clip": clip_by_value,
    "gradient_clip_global_norm": clip_by_global_norm,
}
_KEYS = ("optimizer", "dynamic_learning_rate", BLACKLIST, _ALLOWED, _ACCUMULATION, *_TRANSFORMS)
_LEARNING_RATE = Numeric(non_negative)

_SPELT_OUT = {"grad": "gradient", "lr": "learning_rate", "optim": "optimizer", "wd": "weight_decay"}
_UNRELATED = re.compile(
    r"(^|_)(log|logging|debug|eval|file|dir|path|save|cleanup|check|checkpoint(ing)?"
    r"|(batch|layer|rms)_?norm|bn)(_|$)"
)
_ACCUMULATING = r"accum[a-z]*|update_freq"
_SCHEDULE = r"learning_?rates?|newbob|warm_?up|cool_?down|scheduler|^schedule$"
_OPTIMIZER = (
    r"optimi[sz]er|adamw?|nadam|adagrad|adadelta|adafactor|rmsprop|momentum|nesterov|betas"
    r"|^beta_?[12]$|^eps(ilon)?$|decay|^l2(_reg[a-z]*)?$|decouple_constraints|param_groups|updater"
)
_CLIPPING = r"clip_?(max_)?(norm|value|threshold)|^clip(ping)?$|^max_norm$|global_norm"
_GRADIENTS = rf"gradients?|{_CLIPPING}|loss_scal[a-z]+|ema"
_AFFECTS_UPDATE = re.compile(rf"(^|_)({_ACCUMULATING}|{_SCHEDULE}|{_OPTIMIZER}|{_GRADIENTS})(_|$)")
_OFTEN_MISSPELT = ("learning_rate", "momentum", "warmup_ratio", "warmup_steps", "weight_decay")
_COMMON_WORDS = ("alpha", "delta", "groups", "max_iter", "precision", "r", "transforms")
"""Options of optimizers that at a config's top level mostly mean something else."""


class Config:
    def __init__(self, config: Mapping[str, Any], initial_lr: float | None) -> None:
        if not isinstance(config, Mapping):
            raise BuildError(f"config must be a mapping, but is {config!r}.")
        others = {key: x for key, x in config.items() if key not in _KEYS and not _is_lr_key(key)}
        for key in others:
            if meant := _intended_key(key):
                raise BuildError(f"Updater does not read the key {key!r}. Did you mean {meant!r}?")
        if (entry := config.get("optimizer")) is None:
            raise BuildError("The config needs an 'optimizer', such as {'class': 'adamw'}.")
        lr, dynamic = _learning_rate(config, initial_lr), config.get("dynamic_learning_rate")
        if dynamic is not None and not callable(dynamic):
            raise BuildError(f"dynamic_learning_rate must be a function, but is {dynamic!r}.")
        if dynamic is not None and callable(lr):
            raise BuildError(f"dynamic_learning_rate would replace the schedule {lr!r}. Keep one.")
        amount, count = optional(non_negative), optional(Integer())
        amounts = {key: amount(key, config.get(key)) for key in _TRANSFORMS}
        self.optimizer = entry if isinstance(entry, Updatable) else _options(entry)
        """An instance, or its `class` and options, without the learning rate and the blacklist."""
        self.learning_rate, self.dynamic_learning_rate = lr, dynamic
        self.transforms = tuple(_TRANSFORMS[key](x) for key, x in amounts.items() if x)
        self.allowed_invalid: int | None = count(_ALLOWED, config.get(_ALLOWED))
        self.accumulation_steps: int = count(_ACCUMULATION, config.get(_ACCUMULATION)) or 1
        self.other_keys, at_top = others, config.get(BLACKLIST)
        self.blacklist = entry.get(BLACKLIST, at_top) if isinstance(entry, Mapping) else at_top
        is_overridden = self.blacklist != at_top or isinstance(entry, Updatable)
        if is_overridden and not is_none(at_top):
            raise BuildError(
                f"The config's optimizer already decides what decays, so leave out {BLACKLIST!r}. "
                "An instance takes `groups`."
            )


def _options(entry: Any) -> dict[str, Any]:
    options = entry if isinstance(entry, Mapping) else {"class": entry}
    if "class" not in options:
        raise BuildError(f"The config's optimizer needs a 'class', but has {list(options)}.")
    return {key: x for key, x in options.items() if key != BLACKLIST and not _is_lr_key(key)}


def _is_lr_key(key: Any) -> bool:
    return _normalised(key) in ("learning_rate", "learningrate") and not str(key).startswith("_")


def _learning_rate(config: Mapping[str, Any], initial: float | None) -> Scalar | None:
    """The learning rate, on which all the places that give one must agree."""
    entry = config["optimizer"]
    given = {"initial_learning_rate": initial}
    if isinstance(entry, Mapping):
        given |= {f"the optimizer's {key}": x for key, x in entry.items() if _is_lr_key(key)}
    elif isinstance(entry, Updatable) and initial is None:
        given["the optimizer's lr"] = DrivenOption(entry).assigned()
    given |= {key: x for key, x in config.items() if _is_lr_key(key)}
    try:
        rates = {place: _LEARNING_RATE(place, x) for place, x in given.items() if not is_none(x)}
    except TypeError as error:
        raise BuildError(f"The learning rate must be a number or a schedule: {error}") from error
    for (place, lr), (other_place, other) in pairwise(rates.items()):
        are_numbers = isinstance(lr, float) and isinstance(other, float)
        if not (math.isclose(lr, other, rel_tol=1e-6) if are_numbers else lr == other):  # type: ignore[arg-type]
            raise BuildError(f"{place} is {lr!r}, but {other_place} is {other!r}. Give only one.")
    return next(iter(rates.values()), None)


def _intended_key(key: Any) -> str | None:
    """The known key that `key` may be a misspelling of. A typo would silently do nothing."""
    # Do not split at capitals: a class `GradClipper` in a config is not a typo.
    words = _normalised(re.sub(r"\d", " ", str(key).lower())).split("_")
    if {"gradient", "clip"} <= set(words) or words == ["max", "gradient", "norm"]:
        return "gradient_clip_global_norm" if "norm" in words else "gradient_clip"
    spellings = {spelling: known for known in _KEYS for spelling in (known, _normalised(known))}
    return spellings.get(nearest("_".join(words), spellings, 0.85) or "")


def _normalised(key: Any) -> str:
    """The key in snake_case, with abbreviations such as `lr` expanded."""
    words = re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(key)).lower())
    return "_".join(_SPELT_OUT.get(word, word) for word in words)


def refuse_unapplied(config: Mapping[Any, Any], optimizer: Any) -> None:
    """Raise for those of these unread keys that would change this optimizer's updates."""
    if keys := ", ".join(repr(str(k)) for k, x in config.items() if _applies(k, x, optimizer)):
        raise BuildError(
            f"Updater does not apply {keys}. Write an option inside the 'optimizer' entry, "
            "accumulation as 'accum_grad_multiple_step', and a warm-up or a decay as a schedule: "
            "'learning_rate': {'name': 'warmup_cosine', 'peak': 1e-3, 'warmup_steps': 100, "
            "'total_steps': 1000}. For an average, pass an Ema as the optimizer, and for a loss "
            "scale, a LossScaler to `step`. Leave out the keys that your own loop applies."
        )


def _applies(key: Any, value: Any, optimizer: Any) -> bool:
    name, options = _normalised(key), getattr(optimizer, "_options", {})
    if str(key).startswith("_") or is_none(value) or _UNRELATED.search(name):
        return False
    if name not in _COMMON_WORDS and (option := canonical(name, options)):
        # Report even `weight_decay: 0` if the optimizer's weight decay is not 0.
        return not _is_off(name, value) or bool(getattr(optimizer, option, None))
    is_about_update = _AFFECTS_UPDATE.search(name) or nearest(name, _OFTEN_MISSPELT, 0.88)
    return bool(is_about_update) and not _is_off(name, value)


def _is_off(name: str, value: Any) -> bool:
    """Whether the value turns the feature off, like the defaults in a trainer's full config."""
    if not isinstance(value, str | int | float):
        return isinstance(value, list | tuple | dict) and not value
    word = re.sub(r"\.0*$", "", str(value).strip().lower())
    is_single = word == "1" and bool(re.search(_ACCUMULATING, name))
    is_nothing = word in ("", "0", "false", "no", "off", "constant")
    return (is_single or is_nothing) and not re.search(r"(^|_)(beta|eps)", name)
