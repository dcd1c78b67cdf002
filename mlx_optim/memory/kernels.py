"""Records the calls that MLX cannot export: our CPU kernels, and the compiled fallback.

While an update is built, compilation is off and each CPU kernel only returns placeholders.
Once the graph is exported, `restore` turns both back into what a real step has.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_optim.kernels import cpu, paths
from mlx_optim.kernels.backend import Blueprint, Launch, Scalars
from mlx_optim.kernels.cpu.runtime import Runtime
from mlx_optim.kernels.fallback import Fallback
from mlx_optim.memory.fusion import fuse
from mlx_optim.memory.graph import Node
from mlx_optim.memory.queues import CPU_KERNEL
from mlx_optim.memory.tracing import replaced
from mlx_optim.precision.slots import Shape
from mlx_optim.quirks.tracing import is_compiling_on, placeholders, uncompiled
from mlx_optim.tree.arrays import arrays_in

_MOST_OUTPUTS = 64


class Call(NamedTuple):
    """It holds MLX's arrays while it is recorded, and ours once it is exported."""

    inputs: list[Any]
    outputs: list[Any]
    overwrites: list[int | None] | None = None
    """For each output of a kernel, the input whose memory it may take. None for the fallback."""

    def restore(self) -> None:
        """Repair the exported graph."""
        if self.overwrites is None:
            fuse(self.outputs, self.inputs)
        else:
            Node(CPU_KERNEL, self.inputs, self.outputs, self.overwrites)


class _CpuStandIn:
    """A back end that builds no code."""

    name = "CPU"

    def __init__(self) -> None:
        self.calls: list[Call] = []

    def beats_one_launch(self, tensors: int, size: int) -> bool:
        return True

    def build(self, blueprint: Blueprint) -> Launch:
        program = blueprint.program
        forms = [blueprint.forms[str(operand.name)] for operand in program.outputs]
        positions = {operand.name: at for at, operand in enumerate(program.inputs)}
        sources = [positions.get(operand.name) for operand in program.outputs]

        def launch(scalars: Scalars, columns: list[list[mx.array]]) -> list[list[mx.array]]:
            rows = list(zip(*columns))
            inputs = [*(x for row in rows for x in row), *scalars.read_by(program)]
            starts = range(0, len(rows) * len(columns), len(columns))
            overwrites = [None if x is None else start + x for start in starts for x in sources]
            outputs = self._node(inputs, forms * len(rows), overwrites)
            return [outputs[at :: len(forms)] for at in range(len(forms))]

        return launch

    def norm(self, arrays: Sequence[mx.array]) -> mx.array:
        return self._node(list(arrays), [((), mx.float32)], [None])[0]

    def _node(
        self,
        inputs: list[mx.array],
        forms: Sequence[tuple[Shape, mx.Dtype]],
        overwrites: list[int | None],
    ) -> list[mx.array]:
        outputs = placeholders([mx.zeros(*form) for form in forms])
        self.calls.append(Call(inputs, outputs, overwrites))
        return outputs


_STAND_IN = _CpuStandIn()  # a single one, since executors keep the kernels of each back end


def _depends(original: Callable[..., Any], arrays: Any, earlier: Any) -> Any:
    """Split a wide node, since the time that MLX takes to export one is cubic in its outputs."""
    if isinstance(arrays, list) and len(arrays) > _MOST_OUTPUTS:
        return [original(array, earlier) for array in arrays]
    return original(arrays, earlier)


@contextmanager
def recording_calls() -> Iterator[list[Call]]:
    """Updates in this context can be exported, but not evaluated."""
    calls, real_backend, real_fallback = _STAND_IN.calls, cpu.backend, Fallback.__call__

    def backend() -> Any:
        return _STAND_IN if isinstance(real := real_backend(), Runtime) else real

    def fallback(*arguments: Any, **options: Any) -> Any:
        results = real_fallback(*arguments, **options)
        calls.append(Call(arrays_in([arguments, options]), arrays_in(results)))
        return results

    with ExitStack() as stack:
        stack.callback(calls.clear)
        stack.enter_context(replaced(cpu, {"backend": backend}))
        stack.enter_context(replaced(mx, {"depends": partial(_depends, mx.depends)}))
        if is_compiling_on():
            stack.enter_context(replaced(paths, {"is_compiling_on": lambda: True}))
            stack.enter_context(replaced(Fallback, {"__call__": fallback}))
            stack.enter_context(uncompiled())
        yield calls
