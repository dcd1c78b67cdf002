"""Updates a batch of like tensors: in one kernel, in kernels around a graph, or as a graph."""

import math
from collections.abc import Iterator
from functools import cached_property, lru_cache, partial

import mlx.core as mx

from mlx_optim.kernels.backend import Backend, KernelFailure
from mlx_optim.kernels.generated import Generated, Target, forms_of, signature_of
from mlx_optim.kernels.graph import Graph
from mlx_optim.kernels.pacing import Queue, can_cut
from mlx_optim.kernels.program import Unsupported
from mlx_optim.kernels.rule import Rule, Slots
from mlx_optim.kernels.rule_step import RuleStep
from mlx_optim.kernels.step import GRADIENT, NEW, Columns, Step, run_stages
from mlx_optim.options.values import Numbers, Variant
from mlx_optim.precision.slots import Shape, slot_of


class Executor:
    def __init__(self, step: Step) -> None:
        self.step = step
        self.route = ""
        """How the latest update that had a back end ran, and why."""
        self._kernel = Generated(step, *step.stages)
        self._graph = Graph(step, partial(run_stages, step.stages))
        self._can_cut: dict[object, bool] = {}
        # For a rule that is not elementwise.
        self._decode, self._store = Generated(step, step.decode), Generated(step, step.store)
        self._rule = Graph(step, self._rule_alone)
        shaped = {name for name, slot in step.slots.items() if slot.shape == step.shape}
        shaped -= set(step.factorized)
        self._coded = [key for key in step.inputs if key != slot_of(key) and slot_of(key) in shaped]
        self._other_slots = step.slots.keys() - shaped
        self._other = {key for key in step.inputs if slot_of(key) in self._other_slots}

    def update(
        self, columns: Columns, numbers: Numbers, target: Target | None, queue: Queue
    ) -> Columns:
        """The new parameters and stored arrays. Without a target, this is the graph path."""
        if target and not (self.step.converts or target.backend.beats_one_launch):
            self.route = "graph: with nothing to decode or round, a kernel would gain nothing"
            target = None
        if target and (kernel := self._kernel.kernel_for(columns, target)):
            self.route = f"one {target.backend.name} kernel"
            return queue.if_large(lambda x: kernel(x) or self._graph(x, numbers), columns)
        update = partial(self._in_stages, numbers=numbers, target=target)
        if not self.step.is_dithered:
            return update(columns)
        if self._is_cut(columns, numbers, queue.piece):
            return queue.in_pieces(partial(self._graph, numbers=numbers), columns)
        return queue.in_groups(update, columns, self._graph.tensors_within(queue.piece))

    def _in_stages(self, columns: Columns, numbers: Numbers, target: Target | None) -> Columns:
        if target:
            obstacle = self._kernel.obstacles.get(target.backend)
            is_splittable = self.step.converts and isinstance(obstacle, Unsupported)
            if is_splittable and (new := self._around_graph(columns, target)) is not None:
                self.route = f"{target.backend.name} kernels around the rule's graph: {obstacle}"
                return new
            self.route = f"graph: {obstacle}"
        return self._graph(columns, numbers)

    def _is_cut(self, columns: Columns, numbers: Numbers, piece: int) -> bool:
        if math.prod(self.step.shape) <= 2 * piece:
            return False
        forms = forms_of(columns)
        if (key := (piece, signature_of(numbers), *forms.items())) not in self._can_cut:
            self._can_cut[key] = can_cut(self.step, forms, numbers, piece)
        return self._can_cut[key]

    def failures(self, path: Backend | str) -> list[KernelFailure]:
        """The faults of its kernels on this back end."""
        kernels = () if isinstance(path, str) else (self._kernel, self._decode, self._store)
        obstacles = [kernel.obstacles.get(path) for kernel in kernels]  # type: ignore[arg-type]
        return [obstacle for obstacle in obstacles if isinstance(obstacle, KernelFailure)]

    def measure(self, columns: Columns, numbers: Numbers) -> Iterator[Slots]:
        """Partial sums of the rule's totals."""
        return self._measure.sums(columns, numbers)

    @cached_property
    def _measure(self) -> Graph:
        assert isinstance(self.step, RuleStep)
        return Graph(self.step, self.step.measure)

    def _around_graph(self, columns: Columns, target: Target) -> Columns | None:
        """Kernels decode and store all that has the tensor's shape, and the graph does the rest."""
        coded = {key: columns[key] for key in self._coded}
        decoded = self._decode(coded | {GRADIENT: columns[GRADIENT]}, target) if coded else {}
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
        other = {key: x for key, x in results.items() if key.removeprefix(NEW) in self._other_slots}
        shaped = {key: x for key, x in results.items() if key not in other}
        return shaped | step.store.function(arrays | other, numbers)


def executor_for(rule: type[Rule], variant: Variant, shape: Shape, dtype: mx.Dtype) -> Executor:
    """Optimizers of one kind and variant share their traces and kernels."""
    return _shared(rule, variant, shape, dtype)  # type: ignore[arg-type]


@lru_cache(maxsize=1024)
def _shared(rule: type[Rule], variant: Variant, shape: Shape, dtype: mx.Dtype) -> Executor:
    return Executor(RuleStep(rule, variant, shape, dtype))
