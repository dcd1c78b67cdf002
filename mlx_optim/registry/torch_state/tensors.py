"""Copies between PyTorch's tensors and MLX's arrays. Only making a tensor needs PyTorch."""

import importlib
from typing import Any

import mlx.core as mx

from mlx_optim.errors import CheckpointError
from mlx_optim.tree.paths import Tree, flatten, replace_leaves


def as_array(value: Any, what: str) -> mx.array:
    """A tensor, an array or a number, as a float32 copy."""
    try:
        if hasattr(value, "detach"):
            # Clone, because PyTorch keeps updating its tensor in place.
            value = value.detach().cpu().to_dense().float().contiguous().clone()
        return mx.array(value).astype(mx.float32)
    except (TypeError, ValueError, RuntimeError) as error:
        raise CheckpointError(f"{what} is not a tensor: {error}") from None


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
