"""What a device offers to the executor, and how it reports that it cannot."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import mlx.core as mx

from mlx_optim.kernels.program import Program
from mlx_optim.precision.slots import Layout, Shape

Launch = Callable[[list[mx.array], list[list[mx.array]]], list[list[mx.array]] | None]
"""From a program's numbers and a column for each input, to a lazy column for each output.

It gives None if an array's shape or dtype is not the one that the kernel was made for.
"""


class KernelFailure(Exception):
    """A kernel that should have worked did not. The graph path takes over, with a warning."""


@dataclass(frozen=True)
class Blueprint:
    """A program for tensors of one shape."""

    program: Program
    shape: Shape
    forms: Layout
    """The shape and dtype of each of the program's inputs and outputs."""
    on_graph: Callable[[Sequence[mx.array]], list[mx.array]]
    """The same as MLX operations: from the numbers and one tensor's inputs, to its outputs."""


class Backend(Protocol):
    name: str

    def build(self, blueprint: Blueprint) -> Launch:
        """Raises `Unsupported` or `KernelFailure`."""

    def norm(self, arrays: Sequence[mx.array]) -> mx.array | None:
        """The norm of all the elements, or None if the graph must find it."""


_reported: set[str] = set()


def warn_once(topic: str, message: str) -> None:
    if topic not in _reported:
        _reported.add(topic)
        warnings.warn(message, stacklevel=2)
