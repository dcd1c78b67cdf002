"""The step of the one array that a wrapper keeps for each parameter, at any precision."""

from collections.abc import Callable
from functools import lru_cache

import mlx.core as mx

from mlx_optim.kernels.executor import Executor
from mlx_optim.kernels.rule import Slots
from mlx_optim.kernels.step import NEW, Step
from mlx_optim.options.values import Numbers
from mlx_optim.precision.slots import Precision, Shape, Slot

RESULT = "<result>"

Formula = Callable[[mx.array, Slots, Numbers], tuple[mx.array | None, mx.array | None]]
"""Maps (stored array in float32, the tensor's other arrays, numbers) to (new value, result).

The result is for the caller. Either of the two may be None.
"""


class _FormulaStep(Step):
    def __init__(self, formula: Formula, name: str, shape: Shape, precision: Precision) -> None:
        super().__init__(f"A wrapper's {name}", shape, {name: Slot.signed(shape)}, precision)
        self._formula, self._slot = formula, name

    def _apply(self, arrays: Slots, numbers: Numbers) -> Slots:
        new, result = self._formula(arrays[self._slot].astype(mx.float32), arrays, numbers)
        return {k: x for k, x in ((NEW + self._slot, new), (RESULT, result)) if x is not None}

    def _store(self, arrays: Slots, numbers: Numbers) -> Slots:
        return super()._store(arrays, numbers) | {k: x for k, x in arrays.items() if k == RESULT}


@lru_cache(maxsize=1024)
def formula_executor(formula: Formula, name: str, shape: Shape, precision: Precision) -> Executor:
    return Executor(_FormulaStep(formula, name, shape, precision))
