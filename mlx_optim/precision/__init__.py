"""How slots and half-precision weights are stored. All arithmetic on them is in float32."""

from mlx_optim.precision.slots import Precision, Slot

__all__ = ["Precision", "Slot"]
