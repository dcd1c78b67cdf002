"""Which parameters an `Updater` spares from weight decay."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, Self

import mlx.core as mx
from mlx.nn import layers

from mlx_optim.errors import BuildError
from mlx_optim.options import checks
from mlx_optim.tree.model import ModelIndex
from mlx_optim.tree.paths import dotted

BLACKLIST = "weight_decay_modules_blacklist"

_NORMS = ("batchnorm", "groupnorm", "instancenorm", "layernorm", "rmsnorm")
_SAYS_NORM = re.compile(r"(?:[Nn]orm|NORM)(?![a-z])|[Nn]ormali[sz]ation")
_SAYS_MAP = re.compile("linear|conv|dense|mlp")

_ELSEWHERE = (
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
"""Layers of PyTorch and RETURNN that MLX lacks. Others have a known layer's name in theirs."""


@dataclass(frozen=True, repr=False)
class Undecayed:
    """Selects the biases, and the parameters that the blacklisted layers hold themselves."""

    paths: frozenset[str]

    @classmethod
    def within(cls, network: ModelIndex, blacklist: Any) -> tuple[Self, list[str]]:
        """Also returns the blacklist's entries that name nothing known, here or elsewhere."""
        is_default = checks.is_none(blacklist)
        names, unknown = (
            ({"embedding", *_NORMS}, []) if is_default else _read(blacklist, _known(network))
        )
        paths = set()
        for path, position in network.routes().items():
            if owner := network.owner(position):
                kinds, parameter = _class_names(owner[0]), network.arrays[position]
                holder = dotted(path).removesuffix(owner[1]).rstrip(".").rpartition(".")[2]
                if _is_listed(kinds, names) or (
                    is_default and _is_gain(parameter, [*kinds, holder])
                ):
                    paths.add(dotted(path))
        return cls(frozenset(paths)), unknown

    def __call__(self, path: str, _: mx.array | None = None) -> bool:
        return path.endswith("bias") or path in self.paths

    def __repr__(self) -> str:
        return f"Undecayed({['*bias', *sorted(self.paths)]})"


def _is_listed(kinds: Iterable[str], names: set[str]) -> bool:
    """A model's own `GemmaRMSNorm` is an `RMSNorm` without inheriting from one."""
    norms = names.intersection(_NORMS)
    return any(
        kind in names or (any(norm in kind for norm in norms) and not _SAYS_MAP.search(kind))
        for kind in map(_plain, kinds)
    )


def _is_gain(parameter: mx.array, names: Iterable[str]) -> bool:
    """Whether it is a vector in a layer whose class or attribute is called a norm."""
    is_vector = parameter.size == max(parameter.shape, default=1)
    return is_vector and any(map(_SAYS_NORM.search, names))


def _class_names(module: Any) -> list[str]:
    return [kind.__name__ for kind in type(module).__mro__]


def _plain(name: str) -> str:
    """The one spelling of a layer's name in MLX, PyTorch and RETURNN."""
    name = re.sub(r"[\s_-]", "", name.rpartition(".")[2]).lower()
    return re.sub(r"^(?:lazy|sync)|(?<=norm)\dd$", "", name).replace(
        "transposedconv", "convtranspose"
    )


def _known(network: ModelIndex) -> dict[str, str]:
    names = [name for name, value in vars(layers).items() if isinstance(value, type)]
    names += [name for module in network.modules.values() for name in _class_names(module)]
    return {_plain(name): name for name in (*_ELSEWHERE, *names) if name not in ("dict", "object")}


def _read(blacklist: Any, known: dict[str, str]) -> tuple[set[str], list[str]]:
    entries = blacklist if isinstance(blacklist, list | tuple | set | frozenset) else [blacklist]
    names, unknown = set(), []
    for entry in entries:
        if isinstance(entry, type):
            names.add(_plain(entry.__name__))
            continue
        if not isinstance(entry, str):
            raise BuildError(f"{BLACKLIST} takes classes and their names, not {entry!r}.")
        for given in filter(None, (part.strip("[]()'\" ") for part in entry.split(","))):
            names.add(name := _plain(given))
            if name in known or _is_built_on(name, known):
                continue
            if meant := get_close_matches(name, known, n=1, cutoff=0.8):
                raise BuildError(
                    f"{BLACKLIST} names no layer with {given!r}. Did you mean {known[meant[0]]!r}?"
                )
            unknown.append(given)
    return names, unknown


def _is_built_on(name: str, known: Collection[str]) -> bool:
    """As `EmbeddingBag` is on `Embedding`. One letter more is a slip, and three can be chance."""
    return any(len(base) > 3 and base in name and len(name) > len(base) + 1 for base in known)
