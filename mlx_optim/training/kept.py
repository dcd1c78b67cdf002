"""Updates the one array that a wrapper keeps for each parameter, at any precision."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

import mlx.core as mx

from mlx_optim.kernels.executor import Executor
from mlx_optim.kernels.generated import Target
from mlx_optim.kernels.pacing import Queue, in_spans
from mlx_optim.kernels.paths import choose_path
from mlx_optim.kernels.rule import Slots
from mlx_optim.kernels.step import GRADIENT, NEW, Step
from mlx_optim.options.values import Numbers
from mlx_optim.precision.slots import Precision, Shape, Slot
from mlx_optim.quirks.tracing import is_transforming

RESULT = "<result>"

Formula = Callable[[mx.array, Slots, Numbers], tuple[mx.array | None, mx.array | None]]
"""From the kept array in float32, the tensor's other arrays and the numbers: the array's new
value, and a result for the caller. Either may be None."""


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
def _executor(formula: Formula, name: str, shape: Shape, precision: Precision) -> Executor:
    return Executor(_FormulaStep(formula, name, shape, precision))


def follow(
    formula: Formula,
    name: str,
    precision: Precision,
    tensors: Sequence[Mapping[str, mx.array]],
    numbers: Numbers,
    is_captured: bool,
) -> list[Slots]:
    """For each tensor's arrays, among which is a `GRADIENT` of its shape: those that are new."""
    path, inputs = choose_path(is_captured), [arrays[GRADIENT] for arrays in tensors]
    target = None if isinstance(path, str) else Target(path, numbers)
    queue = Queue(inputs, may_be_mapped=target is None and not is_captured and is_transforming())
    batches: dict[object, list[int]] = {}
    for position, (arrays, span) in enumerate(zip(tensors, in_spans(inputs))):
        forms = tuple((key, array.dtype) for key, array in arrays.items())
        batches.setdefault((span, inputs[position].shape, forms), []).append(position)
    results: list[Slots] = [{} for _ in tensors]
    for positions in reversed(batches.values()):
        executor = _executor(formula, name, inputs[positions[0]].shape, precision)
        columns = {key: [tensors[at][key] for at in positions] for key in tensors[positions[0]]}
        for key, column in executor.update(columns, numbers, target, queue).items():
            for position, array in zip(positions, column):
                results[position][key] = array
    return results
