"""Updates a batch of like tensors: in one kernel, in kernels around a graph, or as a graph."""

from collections.abc import Iterator
from functools import lru_cache, partial

import mlx.core as mx

from mlx_optim.kernels.generated import Generated, Target
from mlx_optim.kernels.graph import Graph
from mlx_optim.kernels.rule import Rule, Slots
from mlx_optim.kernels.step import GRADIENT, PARAMETER, Columns, Step, run_stages
from mlx_optim.kernels.values import Numbers, Variant
from mlx_optim.precision.slots import Shape, slot_of


class Executor:
    def __init__(self, step: Step) -> None:
        self.step = step
        self._kernel = Generated(step, *step.stages)
        self._graph = Graph(step, partial(run_stages, step.stages))
        self._measure = Graph(step, step.measure)
        # For a rule that is not elementwise.
        self._decode, self._store = Generated(step, step.decode), Generated(step, step.store)
        self._rule = Graph(step, self._rule_alone)
        shaped = {name for name, slot in step.slots.items() if slot.shape == step.shape}
        self._coded = [key for key in step.inputs if key != slot_of(key) and slot_of(key) in shaped]
        self._other = {key for key in step.inputs if slot_of(key) in step.slots.keys() - shaped}

    def update(self, columns: Columns, numbers: Numbers, target: Target | None) -> Columns:
        """The new parameters and stored arrays. Without a target, this is the graph path."""
        new = None
        if target is not None:
            new = self._kernel(columns, target)
            if new is None and self.step.converts:
                new = self._around_graph(columns, target)
        return self._graph(columns, numbers) if new is None else new

    def measure(self, columns: Columns, numbers: Numbers) -> Iterator[Slots]:
        """Partial sums of the rule's totals."""
        return self._measure.sums(columns, numbers)

    def _around_graph(self, columns: Columns, target: Target) -> Columns | None:
        """Kernels decode and store all that has the tensor's shape, and the graph does the rest."""
        coded = {key: columns[key] for key in self._coded}
        decoded = self._decode(coded, target) if coded else {}
        if decoded is None:
            return None
        plain = {key: column for key, column in columns.items() if key not in coded}
        results = self._rule(plain | decoded, target.numbers)
        stored = {key: results.pop(key) for key in self._other & results.keys()}
        old = {key: x for key, x in columns.items() if key not in (*self._other, GRADIENT)}
        new = self._store(old | results, target)
        return None if new is None else new | stored

    def _rule_alone(self, arrays: Slots, numbers: Numbers) -> Slots:
        step = self.step
        results = run_stages((step.decode, step.apply), arrays, numbers)
        other = {key: x for key, x in results.items() if x.shape != arrays[PARAMETER].shape}
        shaped = {key: x for key, x in results.items() if key not in other}
        return shaped | step.store.function(arrays | other, numbers)


@lru_cache(maxsize=1024)
def executor_for(rule: type[Rule], variant: Variant, shape: Shape, dtype: mx.Dtype) -> Executor:
    """Optimizers of one kind and variant share their traces and kernels."""
    return Executor(Step(rule, variant, shape, dtype))
