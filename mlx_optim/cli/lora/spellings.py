"""Puts what a user typed under the command's own keys, or refuses it. No key is dropped."""

from collections.abc import Iterator, Mapping
from typing import Any

from mlx_lm.lora import CONFIG_DEFAULTS

from mlx_optim.cli.lora.settings import KEYS
from mlx_optim.cli.lora.values import LORA_DEFAULTS, LORA_KEYS, mapping
from mlx_optim.errors import BuildError, nearest
from mlx_optim.options.checks import finite, flag, positive_count
from mlx_optim.registry.lookup import match_name
from mlx_optim.run import Ranks

_LORA = "lora_parameters."
SYNONYMS = {
    f"{_LORA}rank": ("lora_r", "lora_rank", "rank", "r"),
    f"{_LORA}alpha": ("lora_alpha", "alpha"),
    f"{_LORA}scale": ("lora_scale", "scale"),
    f"{_LORA}dropout": ("lora_dropout", "dropout"),
    "num_layers": ("lora_layers",),
    "fine_tune_type": ("use_dora",),
    "learning_rate": ("lr",),
    "epochs": ("num_epochs", "num_train_epochs"),
    "grad_accumulation_steps": ("gradient_accumulation_steps",),
    "grad_checkpoint": ("gradient_checkpointing",),
    "adapter_path": ("output_dir",),
}
"""What older releases of mlx-lm, PEFT and transformers call the same thing."""
_MEANT = {theirs: ours for ours, each in SYNONYMS.items() for theirs in each}
_ADVICE = {
    "target_modules": "Use lora_parameters.keys, with names such as self_attn.q_proj.",
    "max_steps": "Use iters, which counts batches, not updates.",
    "per_device_train_batch_size": "Use batch_size, which counts the rows of all ranks.",
    "weight_decay": "Put it in optimizer_config.",
    "adapter_file": "Use adapter_path, which is a folder.",
    "wandb": "Use report_to and project_name.",
}
"""Keys whose counterpart here means something slightly different."""
_NEGATED = {f"no_{name}": name for name, key in KEYS.items() if isinstance(key.default, bool)}
_OWN = (*KEYS, *(_LORA + key for key in (*LORA_KEYS, "alpha")))


def with_own_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """A key whose value is null is unset, as in mlx-lm. Our own key beats a synonym."""
    own: dict[str, Any] = {}
    others: dict[str, tuple[str, Any]] = {}
    unknown = []
    for spelling, value in _flattened(config):
        if name := match_name(spelling, (*_OWN, *_NEGATED)):
            if name in _NEGATED:
                name, value = _NEGATED[name], not flag(name, value)
            if name in own:
                raise BuildError(f"{name} is given twice, once as {spelling!r}.")
            own[name] = value
        elif theirs := match_name(spelling.removeprefix(_LORA), _MEANT):
            if theirs == "use_dora":
                value = "dora" if flag(theirs, value) else None
            first, earlier = others.setdefault(_MEANT[theirs], (spelling, value))
            if earlier != value:
                raise BuildError(f"{first} and {spelling} mean the same, but differ. Remove one.")
        else:
            unknown.append(f"There is no key {spelling!r}. {_advice(spelling)}")
    if unknown:
        raise BuildError(" ".join(unknown))
    for name, (spelling, value) in others.items():
        if value is not None and own.setdefault(name, value) != value:
            Ranks().say(f"Using {name} {own[name]}, and not {spelling}.")
    return _nested(own)


def _flattened(config: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if value is not None and match_name(key, ["lora_parameters"]):
            yield from _flattened({_LORA + k: x for k, x in mapping(key, value).items()})
        elif value is not None:
            yield key, value


def _nested(flat: dict[str, Any]) -> dict[str, Any]:
    lora = {key.removeprefix(_LORA): flat.pop(key) for key in list(flat) if key.startswith(_LORA)}
    if "alpha" in lora:
        alpha, rank = lora.pop("alpha"), lora.get("rank", LORA_DEFAULTS["rank"])
        scale = finite("alpha", alpha) / positive_count(f"{_LORA}rank", rank)
        if lora.setdefault("scale", scale) != scale:
            Ranks().say(f"Using {_LORA}scale {lora['scale']}, and not alpha / rank, {scale:g}.")
    return flat | {"lora_parameters": lora} if lora else flat


def _advice(spelling: str) -> str:
    key = spelling.removeprefix(_LORA)
    if spelling in CONFIG_DEFAULTS:
        return "It is newer than this release: upgrade mlx_optim."
    if known := match_name(key, _ADVICE):
        return _ADVICE[known]
    meant = nearest(key, [*(KEYS if key == spelling else LORA_KEYS), *_MEANT])
    return f"Did you mean {meant!r}?" if meant else "Remove it, or make it a comment."
