"""Matches PyTorch's parameters to the model's, and converts their tensors and axis orders."""

import importlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import mlx.core as mx
from mlx.nn.layers import convolution, convolution_transpose, linear

from mlx_optim.errors import CheckpointError, suggest
from mlx_optim.precision.slots import Shape
from mlx_optim.tree.model import ModelIndex, spellings
from mlx_optim.tree.paths import Tree, dotted, flatten, replace_leaves

Names = Sequence[str] | Sequence[Sequence[str]] | Mapping[str, str] | None
"""Our names in PyTorch's order, flat or one list per group; or a dict from its names to ours."""

_TORCH_AXES = {
    convolution.Conv1d: (0, 2, 1),
    convolution.Conv2d: (0, 3, 1, 2),
    convolution.Conv3d: (0, 4, 1, 2, 3),
    convolution_transpose.ConvTranspose1d: (2, 0, 1),
    convolution_transpose.ConvTranspose2d: (3, 0, 1, 2),
    convolution_transpose.ConvTranspose3d: (4, 0, 1, 2, 3),
    linear.Bilinear: (0, 2, 1),
}
"""The transposition that turns the layer's `weight` into PyTorch's."""


class Parameter:
    def __init__(self, model: ModelIndex, position: int) -> None:
        self.path, self.array = model.paths[position], model.arrays[position]
        self.names = spellings(self.path, model)
        self.name, self.is_frozen = self.names[0], position in model.frozen
        layer, key = model.owner(position) or (None, None)
        known = next((axes for kind, axes in _TORCH_AXES.items() if isinstance(layer, kind)), ())
        self.is_transposed = key == "weight" and len(known) == self.array.ndim > 0
        self.torch_axes = known if self.is_transposed else tuple(range(self.array.ndim))
        self.torch_shape = tuple(self.array.shape[axis] for axis in self.torch_axes)

    def in_torch_order(self, array: mx.array) -> mx.array:
        return mx.transpose(array, self.torch_axes)

    def in_mlx_order(self, array: mx.array) -> mx.array:
        axes = [self.torch_axes.index(axis) for axis in range(array.ndim)]
        return mx.contiguous(mx.transpose(array, axes))

    def read(self, state: Mapping[str, Any], key: str, shape: Shape) -> mx.array:
        if state.get(key) is None:
            raise CheckpointError(f"The state of {self.name!r} has no {key!r}, only {[*state]}.")
        return as_array(state[key], f"{key!r} of {self.name!r}", shape)


def look_up(model: ModelIndex, names: Sequence[str]) -> list[Parameter]:
    by_name = {dotted(path): position for path, position in model.routes().items()}
    for name in names:
        if name not in by_name:
            raise CheckpointError(
                f"The model has no parameter {name!r}. {suggest(name, by_name)} "
                "`names` can map PyTorch's names to the model's."
            )
    positions = [by_name[name] for name in names]
    if twice := [position for position, count in Counter(positions).items() if count > 1]:
        raise CheckpointError(f"The parameter {dotted(model.paths[twice[0]])!r} is named twice.")
    return [Parameter(model, position) for position in positions]


def names_in(param_groups: Sequence[Mapping[str, Any]], names: Names) -> list[str]:
    """Our name for each parameter of PyTorch's groups, in their order."""
    sizes = [len(group["params"]) for group in param_groups]
    if names is None or isinstance(names, Mapping):
        # `torch.distributed.checkpoint` has names in the place of indices.
        theirs = [x for group in param_groups for x in group.get("param_names", group["params"])]
        if len(theirs) != sum(sizes) or not all(isinstance(name, str) for name in theirs):
            raise CheckpointError(
                "The state dict has no `param_names`. Pass `names`: a list of the model's names "
                "for the parameters, in the order that PyTorch's optimizer has them."
            )
        return [(names or {}).get(name, name) for name in theirs]
    flat, given_sizes = _flattened(names)
    if len(flat) != sum(sizes):
        raise CheckpointError(f"There are {len(flat)} names for {sum(sizes)} parameters.")
    if given_sizes not in (None, sizes):
        raise CheckpointError(f"The groups have {sizes} parameters, but `names` {given_sizes}.")
    return flat


def names_out(model: ModelIndex, names: Names) -> tuple[list[str], list[str], list[int] | None]:
    """Our names, PyTorch's, and the sizes of the groups if `names` gives them."""
    if not (names is None or isinstance(names, Mapping)):
        flat, sizes = _flattened(names)
        return flat, flat, sizes
    renamed = dict(zip((p.name for p in look_up(model, [*(names or {}).values()])), names or {}))
    ours = [dotted(path) for at, path in enumerate(model.paths) if at not in model.frozen]
    if renamed.keys() >= set(ours):  # a dict that has them all also gives their order
        ours = list(renamed)
    return ours, [renamed.get(name, name) for name in ours], None


def _flattened(names: Any) -> tuple[list[str], list[int] | None]:
    if isinstance(names, list | tuple):
        is_grouped = bool(names) and all(isinstance(item, list | tuple) for item in names)
        flat = [name for group in names for name in group] if is_grouped else list(names)
        if all(isinstance(name, str) for name in flat):
            return flat, list(map(len, names)) if is_grouped else None
    raise CheckpointError(f"`names` is a list of names, a list of lists, or a dict, not {names!r}.")


def as_array(value: Any, what: str, shape: Shape) -> mx.array:
    """A float32 copy of a tensor, an array or a number, which must have this shape."""
    try:
        if hasattr(value, "detach"):
            # Clone, because PyTorch keeps updating its tensor in place.
            value = value.detach().cpu().to_dense().float().contiguous().clone()
        array = mx.array(value).astype(mx.float32)
    except (TypeError, ValueError, RuntimeError) as error:
        raise CheckpointError(f"{what} is not a tensor: {error}") from None
    if array.shape != shape:
        raise CheckpointError(f"{what} has shape {array.shape}, not {shape} in PyTorch's order.")
    return array


def as_python(value: Any) -> Any:
    """Convert an option or a step, which PyTorch may keep as a tensor, to Python values."""
    if isinstance(value, list | tuple):
        return tuple(map(as_python, value))
    return value.item() if hasattr(value, "item") else value


def with_tensors(tree: Tree) -> Tree:
    """The tree with a float32 CPU tensor for each array, computed one at a time."""
    try:
        torch = importlib.import_module("torch")
    except ImportError as error:
        raise ImportError("to_torch makes PyTorch's tensors: pip install torch.") from error

    def converted(leaf: Any) -> Any:
        if not isinstance(leaf, mx.array):
            return leaf
        if not leaf.size:
            return torch.zeros(leaf.shape, dtype=torch.float32, device="cpu")
        data = bytearray(memoryview(leaf.astype(mx.float32).flatten()))  # type: ignore[arg-type]
        return torch.frombuffer(data, dtype=torch.float32).reshape(leaf.shape)

    return replace_leaves(tree, (converted(leaf) for _, leaf in flatten(tree)))
