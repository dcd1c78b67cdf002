"""Tells what each of a model's tensors is, from the layer that holds it, its name and its shape.

Layers of other packages, such as mlx-lm's, are recognised by class name, without an import.
"""

import re
from enum import Enum

import mlx.core as mx
from mlx.nn.layers.base import Module

from mlx_optim.options.checks import letters
from mlx_optim.precision.slots import Shape
from mlx_optim.tree.model import ModelIndex, spellings

_GAIN_OR_BIAS = re.compile(r"(^|_)(bias|biases|gain|gamma|scales?)($|_)")
_WEIGHT = re.compile(r"weights?|kernel|matrix|w[a-z]{0,2}\d*|w_\w+|lora_[ab]|\w*(proj|experts)\w*")
_TABLE = re.compile(r"(^|\.)(a_log|pos|positions|pos_emb|(\w+_)?(table|tokens?)|wte|wpe)($|\.)")
_EXPERTS = re.compile(r"expert|switch|moe")
_NORMS = ("batchnorm", "groupnorm", "instancenorm", "layernorm", "rmsnorm")
_SAYS_NORM = re.compile(r"(?:[Nn]orm|NORM)(?![a-z])|[Nn]ormali[sz]ation")
_SAYS_MAP = re.compile("linear|conv|dense|mlp")
_OUTPUT = re.compile(r"(\w+_)?heads?|classifier|logits|score|output(_layer|_proj\w*)?")


class Role(Enum):
    LINEAR = "a linear map"
    STACK = "a stack of linear maps"
    CONVOLUTION = "a convolution"
    OUTPUT = "an output layer"
    EMBEDDING = "an embedding"
    DEPTHWISE = "a depthwise filter"
    VECTOR = "a bias or a gain"
    TABLE = "a table"


MAPS = (Role.LINEAR, Role.STACK, Role.CONVOLUTION)


def class_names(module: Module) -> list[str]:
    return [kind.__name__ for kind in type(module).__mro__]


def layer_name(name: str) -> str:
    """Normalise a layer's name, so that its MLX, PyTorch and RETURNN spellings are equal."""
    name = letters(name.rpartition(".")[2])
    name = re.sub(r"^(?:lazy|sync)|(?<=norm)\dd$", "", name)
    return name.replace("transposedconv", "convtranspose")


def is_layer(module: Module, names: set[str]) -> bool:
    """Match by class name. `GemmaRMSNorm` counts as an `RMSNorm`, even if it is no subclass."""
    norms = names.intersection(_NORMS)
    return any(
        kind in names or (any(norm in kind for norm in norms) and not _SAYS_MAP.search(kind))
        for kind in map(layer_name, class_names(module))
    )


def is_norm_or_embedding(name: str, parameter: mx.array, owner: tuple[Module, str]) -> bool:
    """A vector also counts if its layer's class name or attribute name contains "norm"."""
    attribute = name.removesuffix(owner[1]).rstrip(".").rpartition(".")[2]
    is_called_norm = any(map(_SAYS_NORM.search, [*class_names(owner[0]), attribute]))
    is_vector = parameter.size == max(parameter.shape, default=1)
    return is_layer(owner[0], {"embedding", *_NORMS}) or (is_vector and is_called_norm)


def role_of(name: str, shape: Shape, owner: tuple[Module, str] | None = None) -> Role:
    """Classify one tensor. `owner` is the layer that holds it, with the tensor's name there."""
    layer = " ".join(class_names(owner[0])) if owner else ""
    name = name.lower()
    key = next((part for part in reversed(name.split(".")) if not part.isdecimal()), "")
    if "Embedding" in layer:
        return Role.EMBEDDING
    if sum(length > 1 for length in shape) < 2 or _GAIN_OR_BIAS.search(key):
        return Role.VECTOR
    if _TABLE.search(key if owner else name) or (owner and not _WEIGHT.fullmatch(key)):
        return Role.TABLE
    if "Norm" in layer and "Linear" not in layer and "Conv" not in layer:
        return Role.VECTOR
    if len(shape) == 2 or "Bilinear" in layer:
        return Role.LINEAR
    is_stack = "Linear" in layer or _EXPERTS.search(name) or (layer and shape[-1] > 1)
    if is_stack and len(shape) == 3 and "Conv" not in layer:
        return Role.STACK if min(shape[-2:]) > 1 else Role.VECTOR
    # MLX's filters are (outputs, ..., inputs of one group). Its layers have `groups`.
    is_whole = owner and getattr(owner[0], "groups", "ConvTranspose" in layer or "3d" in layer) == 1
    return Role.DEPTHWISE if shape[-1] == 1 and not is_whole else Role.CONVOLUTION


def output_layers(index: ModelIndex, roles: list[Role]) -> set[int]:
    """The positions of tensors in layers named like an output layer or as wide as a vocabulary."""
    layers = {
        position: [name.rpartition(".")[0] for name in spellings(index.paths[position], index)]
        for position, role in enumerate(roles)
        if role in MAPS
    }
    tables = [x.shape for x, role in zip(index.arrays, roles) if role is Role.EMBEDDING]
    linear = {at: index.arrays[at] for at in layers if roles[at] is Role.LINEAR}
    # A hidden layer may be as wide as the vocabulary too, but then another one reads its result.
    read = {x.shape[-1] for x in linear.values()} | {shape[-1] for shape in tables if shape}
    vocabularies = {shape[0] for shape in tables if len(shape) == 2} - read

    def is_output(position: int, layer: str) -> bool:
        outside_blocks, *inside = re.split(r"(?:^|\.)\d+(?:\.|$)", layer)
        if not any(inside) and _OUTPUT.fullmatch(outside_blocks.rpartition(".")[2].lower()):
            return True
        is_placed = not inside or position == max(layers)
        return is_placed and position in linear and len(linear[position]) in vocabularies

    return {at for at, names in layers.items() if any(is_output(at, layer) for layer in names)}
