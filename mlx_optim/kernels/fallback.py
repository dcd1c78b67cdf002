"""The fallback: MLX's own operations under `mx.compile`. It is portable, and the reference."""

from collections.abc import Callable, Iterator

import mlx.core as mx

from mlx_optim.kernels.rule import Slots
from mlx_optim.kernels.step import GRADIENT, Columns, Step
from mlx_optim.options.values import Numbers
from mlx_optim.quirks.tracing import is_shapeless

_SMALL = 1 << 16
_STACKED_ELEMENTS = 1 << 20
# Stacking costs little compared with matrix products, so only memory limits those stacks.
_STACKED_FOR_PRODUCTS = 1 << 25
_STACKED_TENSORS = 128
# MLX's fusion pass is quadratic in the number of tensors that one function updates.
_BATCH = 32


class Fallback:
    """Runs a function of one tensor on a batch, stacking small tensors if the rule reduces."""

    def __init__(self, step: Step, function: Callable[[Slots, Numbers], Slots]) -> None:
        self._size = size = step.size
        has_large_products = step.multiplies_matrices and size > _SMALL
        limit = _STACKED_FOR_PRODUCTS if has_large_products else _STACKED_ELEMENTS
        self._function = function
        self._stacks = step.is_stackable and (size <= _SMALL or step.multiplies_matrices)
        self._capacity = min(_STACKED_TENSORS, max(limit // size, 1)) if self._stacks else _BATCH
        self._compiled_each = mx.compile(self._each)
        self._compiled_sums = mx.compile(self._sums)

    def __call__(self, columns: Columns, numbers: Numbers) -> Columns:
        results: Columns = {}
        for part in self._parts(columns):
            for name, column in self._compiled_each(part, numbers).items():
                results.setdefault(name, []).extend(column)
        return results

    def tensors_within(self, elements: int) -> int:
        """How many tensors to run together, if memory is short. Small ones always stack."""
        is_small_stack = self._stacks and self._size <= _SMALL
        return self._capacity if is_small_stack else min(max(elements // self._size, 1), _BATCH)

    def sums(self, columns: Columns, numbers: Numbers) -> Iterator[Slots]:
        """For a function that gives scalars: their sums over each part of the batch."""
        return (self._compiled_sums(part, numbers) for part in self._parts(columns))

    def _parts(self, columns: Columns) -> Iterator[Columns]:
        for start in range(0, len(columns[GRADIENT]), self._capacity):
            yield {name: column[start : start + self._capacity] for name, column in columns.items()}

    def _sums(self, columns: Columns, numbers: Numbers) -> Slots:
        return {name: mx.sum(mx.stack(x)) for name, x in self._each(columns, numbers).items()}

    def _each(self, columns: Columns, numbers: Numbers) -> Columns:
        if self._stacks and len(columns[GRADIENT]) > 2 and not is_shapeless():
            stacked = {name: _stack(column) for name, column in columns.items()}
            results = mx.vmap(lambda arrays: self._function(arrays, numbers))(stacked)
            return {name: _unstack(stack) for name, stack in results.items()}
        rows = [self._function(dict(zip(columns, row)), numbers) for row in zip(*columns.values())]
        return {name: [row[name] for row in rows] for name in rows[0]}


# `mx.stack` and `mx.unstack` would add a view for each tensor, and each node costs microseconds.


def _stack(arrays: list[mx.array]) -> mx.array:
    if not arrays[0].ndim:
        return mx.stack(arrays)
    return mx.concatenate(arrays).reshape(len(arrays), *arrays[0].shape)


def _unstack(stack: mx.array) -> list[mx.array]:
    if stack.ndim == 1:
        return list(stack)
    joined, rows = stack.flatten(0, 1), stack.shape[1]
    return [joined[start : start + rows] for start in range(0, joined.shape[0], rows)]
