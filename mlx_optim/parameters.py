"""Freezing and routing a model's parameters. Nothing here adds to `model.parameters()`."""

import copy
from collections.abc import Iterable, Mapping
from itertools import combinations
from typing import Any

import mlx.core as mx

from mlx_optim.errors import BuildError, suggest
from mlx_optim.options import checks
from mlx_optim.tree.model import TAGS, ModelIndex, index_model, unmatched_selector_message
from mlx_optim.tree.paths import Selector, Tree, check_selector, dotted, nest, selects
from mlx_optim.tree.shards import with_whole_arrays

__all__ = [
    "disable_optimization",
    "enable_optimization",
    "freeze_weights",
    "recover_frozen_weights",
    "set_optimizer_id",
    "split_optimizer_parameters",
]


def freeze_weights(model: Tree, selector: Selector, masks: Mapping[str, Any] | None = None) -> None:
    """Make `update` leave chosen elements of the selected parameters bit-identical.

    `masks` maps a dotted path to as many booleans as that parameter has elements; true is frozen.
    A selected parameter without a mask is frozen whole. A new mask replaces the old one.
    """
    index, chosen = _select(model, selector)
    if not isinstance(masks, Mapping | None):
        raise BuildError(f"masks maps dotted paths to booleans, but is a {type(masks).__name__}.")
    frozen = {at: mx.ones(index.arrays[at].shape, mx.bool_) for at in chosen.values()}
    for name, mask in (masks or {}).items():
        if name not in chosen:
            raise BuildError(f"The mask {name!r} matches no selected path. {suggest(name, chosen)}")
        frozen[chosen[name]] = _as_mask(name, mask, index.arrays[chosen[name]])
    mx.eval(list(frozen.values()))
    for position, mask in frozen.items():
        _tag(index, position, mask=mask, values=copy.copy(index.arrays[position]))


def _as_mask(name: str, given: Any, parameter: mx.array) -> mx.array:
    mask = mx.array(given)
    if mask.size != parameter.size or (mask.ndim > 1 and mask.shape != parameter.shape):
        raise BuildError(f"The mask for {name!r} has shape {mask.shape}, not {parameter.shape}.")
    if mask.dtype != mx.bool_ and not mx.all((mask == 0) | (mask == 1)):
        raise BuildError(f"The mask for {name!r} must hold only true and false.")
    return mask.astype(mx.bool_).reshape(parameter.shape)


def recover_frozen_weights(model: Tree) -> None:
    """Put the frozen values back, after anything but this package's optimizers changed them."""
    index = index_model(model)
    for position, tag in index.tags.items():
        if "mask" in tag:
            current = index.arrays[position]
            recovered = mx.where(tag["mask"], tag["values"].astype(current.dtype), current)
            index.write([position], [recovered])


def disable_optimization(model: Tree, selector: Selector) -> None:
    """Freeze whole parameters as `nn.Module.freeze` does, so that they get no gradient."""
    index, chosen = _select(model, selector)
    _freeze(index, chosen.values())


def enable_optimization(model: Tree, selector: Selector) -> None:
    """Undo `disable_optimization`. Masks from `freeze_weights` stay."""
    index, chosen = _select(model, selector)
    # A parameter is also frozen by the name of any module or list that it is in.
    for path in (index.paths[position] for position in chosen.values()):
        for start, end in combinations(range(len(path) + 1), 2):
            if path[:start] in index.modules:
                index.modules[path[:start]].unfreeze(keys=dotted(path[start:end]), recurse=False)
    _freeze(index, index.frozen - set(chosen.values()) - index_model(model).frozen)


def set_optimizer_id(model: Tree, selector: Selector, optimizer_id: int) -> None:
    """Tag parameters for `split_optimizer_parameters`, and for a `MultiOptimizer` to route by."""
    optimizer_id = checks.Integer()("optimizer_id", optimizer_id)
    index, chosen = _select(model, selector)
    for position in chosen.values():
        _tag(index, position, optimizer_id=optimizer_id)


def split_optimizer_parameters(model: Tree) -> list[Tree]:
    """At index `i`, the nested trainable parameters with id `i`. Untagged ones have id 0."""
    index = index_model(model)
    ids = [index.tags.get(at, {}).get("optimizer_id", 0) for at in range(len(index.paths))]
    trainable = [at for at in range(len(ids)) if at not in index.frozen]
    return [
        nest((index.paths[at], index.arrays[at]) for at in trainable if ids[at] == optimizer_id)
        for optimizer_id in range(max(ids, default=0) + 1)
    ]


def _select(model: Tree, selector: Selector) -> tuple[ModelIndex, dict[str, int]]:
    index, selector = index_model(model), check_selector(selector)
    named = {dotted(path): position for path, position in index.routes().items()}
    whole = with_whole_arrays(index)
    if message := unmatched_selector_message([selector], whole):
        raise BuildError(message)
    chosen = {name: at for name, at in named.items() if selects(selector, name, whole.arrays[at])}
    for name, position in chosen.items():
        if index.owner(position) is None:
            raise BuildError(f"{name!r} is not inside an nn.Module, which would record this.")
    return index, chosen


def _freeze(index: ModelIndex, positions: Iterable[int]) -> None:
    for module, name in filter(None, map(index.owner, positions)):
        module.freeze(keys=name, recurse=False)


def _tag(index: ModelIndex, position: int, **entries: Any) -> None:
    if owner := index.owner(position):
        module, name = owner
        module.setdefault(TAGS, {}).setdefault(name, {}).update(entries)
