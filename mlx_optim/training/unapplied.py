"""Finds the config keys that would affect the update, but that `Updater` does not apply.

Keys are matched by the words in them, since every trainer spells them differently. Keys about the
data, the model, the loss and the length of the run are left to the training loop.
"""

import re
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from mlx_optim.options import checks
from mlx_optim.options.types import canonical

_ABBREVIATIONS = {
    "grad": "gradient",
    "lr": "learning_rate",
    "optim": "optimizer",
    "wd": "weight_decay",
}
_UNRELATED = re.compile(
    r"(^|_)(log|logging|debug|eval|file|dir|path|save|cleanup|check|checkpoint(ing)?"
    r"|(batch|layer|rms)_?norm|bn)(_|$)"
)
_ACCUMULATION = r"accum[a-z]*|update_freq"
_SCHEDULE = r"learning_?rates?|newbob|warm_?up|cool_?down|scheduler|^schedule$"
_OPTIMIZER = (
    r"optimi[sz]er|adamw?|nadam|adagrad|adadelta|adafactor|rmsprop|momentum|nesterov|betas"
    r"|^beta_?[12]$|^eps(ilon)?$|decay|^l2(_reg[a-z]*)?$|decouple_constraints|param_groups|updater"
)
_GRADIENTS = r"gradients?|clip_?(norm|value)|global_norm|loss_scal[a-z]+|ema"
_AFFECTS_UPDATE = re.compile(rf"(^|_)({_ACCUMULATION}|{_SCHEDULE}|{_OPTIMIZER}|{_GRADIENTS})(_|$)")
_OFTEN_MISSPELT = (
    "accum_gradient_multiple_step",
    "learning_rate",
    "momentum",
    "warmup_ratio",
    "warmup_steps",
    "weight_decay",
)
_COMMON_WORDS = ("alpha", "delta", "groups", "max_iter", "precision", "r", "transforms")
"""Options of optimizers that at a config's top level mostly mean something else."""


def normalised_key(key: Any) -> str:
    """The key in snake_case, with abbreviations such as `lr` expanded."""
    words = re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(key)).lower())
    return "_".join(_ABBREVIATIONS.get(word, word) for word in words)


def unapplied_keys(config: Mapping[Any, Any], optimizer: Any) -> Iterator[str]:
    """Of keys that `Updater` does not read, those that would change this optimizer's updates."""
    options = getattr(optimizer, "_options", {})
    for key, value in config.items():
        name = normalised_key(key)
        if str(key).startswith("_") or checks.is_none(value) or _UNRELATED.search(name):
            continue
        if name not in _COMMON_WORDS and (option := canonical(name, options)):
            # Report even `weight_decay: 0` if the optimizer's weight decay is not 0.
            if not (_is_off(name, value) and not getattr(optimizer, option, None)):
                yield str(key)
        elif not _is_off(name, value) and (
            _AFFECTS_UPDATE.search(name) or get_close_matches(name, _OFTEN_MISSPELT, cutoff=0.88)
        ):
            yield str(key)


def _is_off(name: str, value: Any) -> bool:
    """Whether the value turns the feature off, like the defaults in a trainer's full config."""
    if not isinstance(value, str | int | float):
        return isinstance(value, list | tuple | dict) and not value
    word = re.sub(r"\.0*$", "", str(value).strip().lower())
    if re.search(r"beta|eps", name):
        return False
    return word in ("", "0", "false", "no", "off", "constant") or (
        word == "1" and bool(re.search(_ACCUMULATION, name))
    )
