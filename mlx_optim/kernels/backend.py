"""The interface between the executor and a device, and how a device reports a failure."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import mlx.core as mx

from mlx_optim.kernels.program import Operand, Program
from mlx_optim.precision.slots import Layout, Shape
from mlx_optim.tree.paths import flatten

_BITS = {mx.float32: mx.uint32, mx.float16: mx.uint16, mx.bfloat16: mx.uint16}


class Scalars:
    """One step's numbers, laid out once for all the kernels that take them."""

    def __init__(self, numbers: Any) -> None:
        self.numbers, self._leaves = numbers, flatten(numbers)
        self._words: dict[tuple[Operand, ...], mx.array] = {}

    @cached_property
    def signature(self) -> object:
        """Everything about the numbers that a trace depends on. A frozenset caches its hash."""
        leaves = self._leaves
        forms = [(p, x.shape, x.dtype) if isinstance(x, mx.array) else (p, x) for p, x in leaves]
        return frozenset(enumerate(forms))

    def read_by(self, program: Program) -> list[mx.array]:
        return [self._leaves[int(number.name)][1] for number in program.numbers]

    def words(self, program: Program) -> mx.array:
        """The program's numbers in one uint32 array, since a GPU kernel has few buffers."""
        if program.numbers not in self._words:
            numbers = self.read_by(program)
            bits = [x.view(_BITS[x.dtype]) if x.dtype in _BITS else x for x in numbers]
            self._words[program.numbers] = mx.concatenate([x.astype(mx.uint32) for x in bits], None)
        return self._words[program.numbers]


Launch = Callable[[Scalars, list[list[mx.array]]], list[list[mx.array]] | None]
"""From the step's numbers and a column for each input, to a lazy column for each output.

It gives None if an array's shape or dtype is not the one that the kernel was made for.
"""


class KernelFailure(Exception):
    """A kernel failed to build or run. The fallback takes over, with a warning."""


@dataclass(frozen=True)
class Blueprint:
    """A program for tensors of one shape."""

    program: Program
    shape: Shape
    forms: Layout
    """The shape and dtype of each of the program's inputs and outputs."""
    number_names: tuple[str, ...]
    """The option or coefficient that each of the program's numbers belongs to."""
    on_fallback: Callable[[Sequence[mx.array]], list[mx.array]]
    """The program as MLX operations: from the numbers and some tensors' inputs to their outputs."""
    reshaped: Callable[[Callable[[Shape], Shape]], "Blueprint"]
    """Traces the same stages, with a function applied to the tensor's shape and each slot's."""


class Backend(Protocol):
    name: str

    def beats_one_launch(self, tensors: int, size: int) -> bool:
        """Whether a kernel beats an elementwise fallback, which has one launch per tensor."""

    def build(self, blueprint: Blueprint) -> Launch:
        """Raises `Unsupported` or `KernelFailure`."""

    def norm(self, arrays: Sequence[mx.array]) -> mx.array | None:
        """The norm of all the elements, or None if the fallback must compute it."""


_reported: set[str] = set()


def warn_once(topic: str, message: str) -> None:
    if topic not in _reported:
        _reported.add(topic)
        warnings.warn(message, stacklevel=2)
