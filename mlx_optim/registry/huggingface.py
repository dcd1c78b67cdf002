"""The values of `optim` in a config for Hugging Face's `Trainer`, with that trainer's defaults."""

from collections.abc import Mapping
from typing import Any

from mlx_optim import optimizers as ours
from mlx_optim.core.optimizer import Optimizer
from mlx_optim.options.types import canonical

_DEFAULTS = {"lr": 5e-5, "weight_decay": 0.0}
_KINDS: dict[type[Optimizer], dict[str, Any]] = {
    ours.AdamW: _DEFAULTS,
    ours.AdEMAMix: _DEFAULTS,
    ours.Lion: _DEFAULTS | {"betas": (0.9, 0.999)},  # `Trainer` passes Adam's betas
}

# "torch", "bnb", "fused" and the prefix "paged" only choose an implementation.
_UNPAGED: dict[str, tuple[type[Optimizer], str]] = {
    "adamw_torch": (ours.AdamW, "float32"),
    "adamw_torch_fused": (ours.AdamW, "float32"),
    "adamw_32bit": (ours.AdamW, "float32"),
    "adamw_8bit": (ours.AdamW, "int8"),
    "adamw_bnb_8bit": (ours.AdamW, "int8"),
    "adamw_torch_8bit": (ours.AdamW, "int8"),
    "adamw_torch_4bit": (ours.AdamW, "int4"),
    "lion_32bit": (ours.Lion, "float32"),
    "lion_8bit": (ours.Lion, "int8"),
    "ademamix_32bit": (ours.AdEMAMix, "float32"),
    "ademamix_8bit": (ours.AdEMAMix, "int8"),
}
NAMES = {prefix + name: found for prefix in ("", "paged_") for name, found in _UNPAGED.items()}
"""Each name's class and precision. `schedule_free_adamw` and the like are our own spellings."""


def from_huggingface(name: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """The config, with missing options filled in from what `name`, a key of `NAMES`, implies."""
    kind, precision = NAMES[name]
    given = dict.fromkeys(str(option).strip() for option in config)
    implied = _KINDS[kind] | {"precision": precision}
    return {option: x for option, x in implied.items() if not canonical(option, given)} | {**config}
