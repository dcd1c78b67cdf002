"""Converts an optimizer's state from and to the `state_dict()` of its `torch.optim` counterpart."""
