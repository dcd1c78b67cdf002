"""Converts an optimizer's state from and to the `state_dict()` of its `torch.optim` counterpart."""

from mlx_optim.registry.torch_state.transfer import from_torch, to_torch

__all__ = ["from_torch", "to_torch"]
