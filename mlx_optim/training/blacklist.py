"""Which parameters an `Updater` excludes from weight decay."""

import warnings
from dataclasses import dataclass
from typing import Any, Self

import mlx.core as mx
from mlx.nn import layers

from mlx_optim.errors import BuildError, nearest
from mlx_optim.multi.roles import class_names, is_layer, is_norm_or_embedding, layer_name
from mlx_optim.options import checks
from mlx_optim.tree.model import ModelIndex
from mlx_optim.tree.paths import dotted

BLACKLIST = "weight_decay_modules_blacklist"

_LAYERS_NOT_IN_MLX = (
    "GRUCell LocalResponseNorm ParameterDict ParameterList RNNBase RNNCell RReLU "
    "CausalSelfAttention ConformerConvBlock ConformerEncoderLayer CrossAttention FeedForward "
    "EBranchformerLayer LearnedRelativePositionalEncoding Normalize RunningMean SelfAttention"
)
"""PyTorch and RETURNN layers that MLX lacks, except those whose name contains a known name."""


@dataclass(frozen=True, repr=False)
class Undecayed:
    """Selects the biases, and the parameters that the blacklisted layers hold themselves."""

    paths: frozenset[str]

    @classmethod
    def within(cls, network: ModelIndex, blacklist: Any) -> Self:
        is_default = checks.is_none(blacklist)
        names = set() if is_default else _read(blacklist, _known(network))
        paths = set()
        for path, position in network.routes().items():
            if (owner := network.owner(position)) and (
                is_norm_or_embedding(dotted(path), network.arrays[position], owner)
                if is_default
                else is_layer(owner[0], names)
            ):
                paths.add(dotted(path))
        return cls(frozenset(paths))

    def __call__(self, path: str, _: mx.array | None = None) -> bool:
        return path.endswith("bias") or path in self.paths

    def __repr__(self) -> str:
        return f"Undecayed({['*bias', *sorted(self.paths)]})"


def _known(network: ModelIndex) -> dict[str, str]:
    names = [name for name, value in vars(layers).items() if isinstance(value, type)]
    names += [name for module in network.modules.values() for name in class_names(module)]
    names = [*_LAYERS_NOT_IN_MLX.split(), *names]
    return {layer_name(name): name for name in names if name not in ("dict", "object")}


def _read(blacklist: Any, known: dict[str, str]) -> set[str]:
    entries = blacklist if isinstance(blacklist, list | tuple | set | frozenset) else [blacklist]
    names = set()
    for entry in entries:
        if isinstance(entry, type):
            names.add(layer_name(entry.__name__))
            continue
        if not isinstance(entry, str):
            raise BuildError(f"{BLACKLIST} takes classes and their names, not {entry!r}.")
        for given in filter(None, (part.strip("[]()'\" ") for part in entry.split(","))):
            names.add(name := layer_name(given))
            # `EmbeddingBag` contains a known name. One extra letter counts as a typo, and names
            # of up to three letters could match by chance.
            if name in known or any(3 < len(x) < len(name) - 1 and x in name for x in known):
                continue
            if meant := nearest(name, known, 0.8):
                raise BuildError(f"{BLACKLIST}: no layer {given!r}. Did you mean {known[meant]!r}?")
            warnings.warn(f"{BLACKLIST}: {given!r} matches no known layer.", stacklevel=6)
    return names
