"""Reads the keys of a RETURNN config that concern the optimizer."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, Self

import mlx.core as mx
from mlx.nn import layers
from mlx.nn.layers.base import Module

from mlx_optim.errors import BuildError, suggest
from mlx_optim.options import checks
from mlx_optim.options.types import Option
from mlx_optim.transforms import clip_by_global_norm, clip_by_value, gradient_noise
from mlx_optim.transforms.base import Transform
from mlx_optim.tree.model import survey
from mlx_optim.tree.paths import Tree, dotted

BLACKLIST = "weight_decay_modules_blacklist"
_ALLOWED = "num_allowed_consec_invalid_gradient_steps"
_TRANSFORMS: dict[str, Callable[[float], Transform]] = {
    "gradient_noise": gradient_noise,
    "gradient_clip": clip_by_value,
    "gradient_clip_global_norm": clip_by_global_norm,
}
_KEYS = ("optimizer", "dynamic_learning_rate", BLACKLIST, _ALLOWED, *_TRANSFORMS)
_ABBREVIATIONS = {"grad": "gradient", "lr": "learning_rate", "optim": "optimizer"}

_UNDECAYED = ("BatchNorm", "Embedding", "GroupNorm", "InstanceNorm", "LayerNorm", "RMSNorm")


@dataclass(frozen=True)
class Config:
    optimizer: Any
    dynamic_learning_rate: Callable[..., Any] | None
    transforms: list[Transform]
    allowed_invalid_steps: int | None
    blacklist: Any

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> Self:
        if not isinstance(config, Mapping):
            raise BuildError(f"config must be a mapping, but is {config!r}.")
        for key in config:
            if key not in _KEYS and (meant := _nearly(str(key))):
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
        return cls(config["optimizer"], dynamic, transforms, allowed, config.get(BLACKLIST))


def _nearly(key: str) -> str | None:
    """The key that this one may have been meant for. Left alone, it would silently do nothing."""
    words = [_ABBREVIATIONS.get(word, word) for word in re.findall(r"[a-z]+", key.lower())]
    if {"gradient", "clip"} <= set(words) or words == ["max", "gradient", "norm"]:
        return "gradient_clip_global_norm" if "norm" in words else "gradient_clip"
    return next(iter(get_close_matches("_".join(words), _KEYS, n=1, cutoff=0.85)), None)


@dataclass(frozen=True, repr=False)
class Undecayed:
    """Selects the biases, and the parameters that the blacklisted layers hold themselves."""

    paths: frozenset[str]

    @classmethod
    def within(cls, network: Tree, blacklist: Any) -> Self:
        index = survey(network)
        known = {name for name, value in vars(layers).items() if isinstance(value, type)}
        known |= {name for module in index.modules.values() for name in _class_names(module)}
        listed = _UNDECAYED if blacklist is None else blacklist
        names = {
            _layer(x, known) for x in (listed if isinstance(listed, list | tuple) else [listed])
        }
        owners = {dotted(path): index.owner(at) for path, at in index.routes().items()}
        return cls(frozenset(p for p, o in owners.items() if o and names & _class_names(o[0])))

    def __call__(self, path: str, _: mx.array | None = None) -> bool:
        return path.endswith("bias") or path in self.paths

    def __repr__(self) -> str:
        return f"Undecayed({['*bias', *sorted(self.paths)]})"


def _class_names(module: Any) -> set[str]:
    return {kind.__name__ for kind in type(module).__mro__}


def _layer(entry: Any, known: set[str]) -> str:
    """A class's name, from the class or from a path such as "torch.nn.BatchNorm1d"."""
    if isinstance(entry, type) and issubclass(entry, Module):
        return entry.__name__
    name = str(getattr(entry, "__name__", entry)).strip().rpartition(".")[2]
    name = re.sub(r"(?<=Norm)\dd$", "", name)
    if name not in known:
        raise BuildError(f"{BLACKLIST} names no layer with {entry!r}. {suggest(name, known)}")
    return name
