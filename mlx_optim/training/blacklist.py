"""Which parameters an `Updater` excludes from weight decay."""

from collections.abc import Collection
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, Self

import mlx.core as mx
from mlx.nn import layers

from mlx_optim.errors import BuildError
from mlx_optim.multi.roles import class_names, is_layer, is_norm_or_embedding, layer_name
from mlx_optim.options import checks
from mlx_optim.tree.model import ModelIndex
from mlx_optim.tree.paths import dotted

BLACKLIST = "weight_decay_modules_blacklist"

_LAYERS_NOT_IN_MLX = (
    "CausalSelfAttention",
    "ConformerConvBlock",
    "ConformerEncoderLayer",
    "CrossAttention",
    "EBranchformerLayer",
    "FeedForward",
    "GRUCell",
    "LearnedRelativePositionalEncoding",
    "LocalResponseNorm",
    "Normalize",
    "ParameterDict",
    "ParameterList",
    "RNNBase",
    "RNNCell",
    "RReLU",
    "RunningMean",
    "SelfAttention",
)
"""PyTorch and RETURNN layers that MLX lacks, except those whose name contains a known name."""


@dataclass(frozen=True, repr=False)
class Undecayed:
    """Selects the biases, and the parameters that the blacklisted layers hold themselves."""

    paths: frozenset[str]

    @classmethod
    def within(cls, network: ModelIndex, blacklist: Any) -> tuple[Self, list[str]]:
        """Return the selector for `network`, and the blacklist's entries that name no layer."""
        is_default = checks.is_none(blacklist)
        names, unknown = (set(), []) if is_default else _read(blacklist, _known(network))
        paths = set()
        for path, position in network.routes().items():
            if (owner := network.owner(position)) and (
                is_norm_or_embedding(dotted(path), network.arrays[position], owner)
                if is_default
                else is_layer(owner[0], names)
            ):
                paths.add(dotted(path))
        return cls(frozenset(paths)), unknown

    def __call__(self, path: str, _: mx.array | None = None) -> bool:
        return path.endswith("bias") or path in self.paths

    def __repr__(self) -> str:
        return f"Undecayed({['*bias', *sorted(self.paths)]})"


def _known(network: ModelIndex) -> dict[str, str]:
    names = [name for name, value in vars(layers).items() if isinstance(value, type)]
    names += [name for module in network.modules.values() for name in class_names(module)]
    return {
        layer_name(name): name
        for name in (*_LAYERS_NOT_IN_MLX, *names)
        if name not in ("dict", "object")
    }


def _read(blacklist: Any, known: dict[str, str]) -> tuple[set[str], list[str]]:
    entries = blacklist if isinstance(blacklist, list | tuple | set | frozenset) else [blacklist]
    names, unknown = set(), []
    for entry in entries:
        if isinstance(entry, type):
            names.add(layer_name(entry.__name__))
            continue
        if not isinstance(entry, str):
            raise BuildError(f"{BLACKLIST} takes classes and their names, not {entry!r}.")
        for given in filter(None, (part.strip("[]()'\" ") for part in entry.split(","))):
            names.add(name := layer_name(given))
            if name in known or _contains_known_name(name, known):
                continue
            if meant := get_close_matches(name, known, n=1, cutoff=0.8):
                raise BuildError(
                    f"{BLACKLIST} names no layer with {given!r}. Did you mean {known[meant[0]]!r}?"
                )
            unknown.append(given)
    return names, unknown


def _contains_known_name(name: str, known: Collection[str]) -> bool:
    """Whether `name` contains a known name, as `EmbeddingBag` contains `Embedding`.

    One extra letter counts as a typo. Known names of up to three letters could match by chance.
    """
    return any(len(base) > 3 and base in name and len(name) > len(base) + 1 for base in known)
