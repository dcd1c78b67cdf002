"""Config keys that mlx-lm ignores. A file with such keys still runs, with a warning."""

import warnings
from collections.abc import Collection, Mapping
from difflib import SequenceMatcher, get_close_matches
from textwrap import shorten
from typing import Any

from mlx_lm.lora import CONFIG_DEFAULTS

from mlx_optim.cli.lora.keys import HUB_KEYS, KEYS, LORA_KEYS, MLX_LM_KEYS, key_of
from mlx_optim.cli.lora.learning_rates import BY_POSITION

_NEGATED = [f"no_{name}" for name, key in KEYS.items() if isinstance(key.default, bool)]
_KNOWN = (*KEYS, *CONFIG_DEFAULTS, *_NEGATED)
_SECTIONS: dict[str, tuple[Collection[str], Collection[str]]] = {
    "lora_parameters": (("rank", "scale", "dropout"), (*LORA_KEYS, "alpha")),
    "lr_schedule": (("name", "arguments"), BY_POSITION),
    "hf_dataset": (("path",), HUB_KEYS),
}
"""For each section, the keys that mlx-lm requires, and all the known keys."""
_SUGGESTED_KEYS = {
    "lora_layers": "num_layers",
    "use_dora": "fine_tune_type",
    "adapter_file": "adapter_path",
    "output_dir": "adapter_path",
    "wandb": "report_to",
    "lr": "learning_rate",
    "weight_decay": "optimizer_config",
    "target_modules": "lora_parameters.keys",
    "gradient_checkpointing": "grad_checkpoint",
    **dict.fromkeys(("rank", "lora_rank", "lora_r"), "lora_parameters.rank"),
    **dict.fromkeys(("scale", "lora_scale", "lora_alpha"), "lora_parameters.scale"),
    **dict.fromkeys(("dropout", "lora_dropout"), "lora_parameters.dropout"),
    **dict.fromkeys(("epochs", "num_epochs", "num_train_epochs", "max_steps"), "iters"),
}
_LONGEST_LIST = 1000


def without_ignored(config: Mapping[str, Any], path: str) -> dict[str, Any]:
    """Drop ignored keys with a warning. A likely typo is kept, so that validation rejects it."""
    ignored: list[str] = []
    kept = _known_part(config, _KNOWN, "", ignored)
    for spelling, value in kept.items():
        if (name := key_of(spelling)) in _SECTIONS:
            kept[spelling] = _section(name, value, ignored)
    if ignored:
        listed = shorten(", ".join(ignored), _LONGEST_LIST)
        warnings.warn(f"{path}: As in mlx-lm, these keys do nothing: {listed}.", stacklevel=1)
    if respelt := [f"{x} as {key_of(x)}" for x in kept if x != key_of(x) in MLX_LM_KEYS]:
        warnings.warn(
            f"{path}: Reading {', '.join(respelt)}. mlx-lm would ignore a key spelt that way.",
            stacklevel=1,
        )
    return kept


def _section(name: str, value: Any, ignored: list[str]) -> Any:
    needed, known = _SECTIONS[name]
    if isinstance(value, list):
        return [_section(name, each, ignored) for each in value]
    if isinstance(value, Mapping) and all(key in value for key in needed):
        return _known_part(value, known, f"{name}.", ignored)
    return value


def _known_part(
    given: Mapping[Any, Any], known: Collection[str], prefix: str, ignored: list[str]
) -> dict[str, Any]:
    kept = {}
    for spelling, value in given.items():
        name = key_of(spelling)
        close = [] if name in known else get_close_matches(name, known, cutoff=0.7)
        if name in known or any(_is_typo(name, real) for real in close):
            kept[spelling] = value
        elif value is not None:
            meant = _SUGGESTED_KEYS.get(name) or next((prefix + real for real in close), None)
            ignored.append(f"{prefix}{spelling}" + (f" (use {meant})" if meant else ""))
    return kept


def _is_typo(name: str, real: str) -> bool:
    """Whether `name` is one letter off `real` (two for a long key), or an anagram of it."""
    edits = SequenceMatcher(None, name, real).get_opcodes()
    slips = sum(max(b - a, d - c) for kind, a, b, c, d in edits if kind != "equal")
    return slips <= 1 + (len(real) >= 8) or sorted(name) == sorted(real)
