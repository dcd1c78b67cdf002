"""Muon and NorMuon."""

from mlx_optim.optimizers.muon.optimizer import Muon, NorMuon

__all__ = ["Muon", "NorMuon"]
