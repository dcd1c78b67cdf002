"""Updates batches of like tensors: in kernels, in kernels around the rule, or on the fallback."""

from collections.abc import Sequence
from functools import cached_property, lru_cache, partial

import mlx.core as mx

from mlx_optim.errors import BuildError
from mlx_optim.kernels import step as steps
from mlx_optim.kernels.backend import Backend, KernelFailure, Scalars, warn_once
from mlx_optim.kernels.fallback import Fallback
from mlx_optim.kernels.pacing import Queue, can_cut
from mlx_optim.kernels.paths import choose_path
from mlx_optim.kernels.program import Unsupported
from mlx_optim.kernels.rule import Rule, Slots
from mlx_optim.kernels.step import FACTOR, GRADIENT, NEW, Columns, Stage, Step, run_stages
from mlx_optim.kernels.trace import Kernel, generate
from mlx_optim.options.values import Numbers, Variant
from mlx_optim.precision.slots import Layout, Precision, Shape, slot_of
from mlx_optim.quirks.tracing import Trace, is_shapeless

Work = tuple["Executor", Columns, Numbers]
"""One batch: its executor, its arrays, and the step's scalars."""


def update(work: Sequence[Work], trace: Trace) -> list[Columns]:
    """Return each batch's new arrays. The batches come in the order that `batches` gives."""
    path = choose_path(trace.is_captured)
    backend = None if isinstance(path, str) else path
    if trace.may_be_mapped and is_shapeless() and any(x.step.is_dithered for x, _, _ in work):
        raise BuildError(
            "A shapeless mx.compile cannot reinterpret bits, as a precision below float32 needs. "
            'Leave out shapeless=True, or pass precision="float32".'
        )
    size = sum(executor.step.size * len(columns[GRADIENT]) for executor, columns, _ in work)
    queue = Queue(size, trace.may_be_mapped, {n for x, _, _ in work for n in x.step.factorized})
    scalars = {key: Scalars(x) for key, x in {id(x): x for _, _, x in work}.items()}
    return [each.update(columns, scalars[id(x)], backend, queue) for each, columns, x in work]


def totals(work: Sequence[Work], names: Sequence[str]) -> mx.array:
    """A rule's sums over all these tensors."""
    parts = (part for each, columns, x in work for part in each.measure.sums(columns, x))
    return sum((mx.stack([part[name] for name in names]) for part in parts), mx.zeros(len(names)))


class Executor:
    """Runs one step. It keeps a kernel for each combination of dtypes, flags and device."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self.route = ""
        """Which path the latest update with a back end took, and why."""
        self._kernels: dict[tuple[object, ...], Kernel | Unsupported | KernelFailure] = {}
        self._fallback = Fallback(step, partial(run_stages, step.stages))
        self._can_cut: dict[object, bool] = {}
        # For a rule that no kernel can express, such as one with matrix products.
        self._rule = Fallback(step, self._rule_alone)
        shaped = {name for name, slot in step.slots.items() if slot.shape == step.shape}
        shaped -= set(step.factorized)
        self._quantized = [k for k in step.inputs if k != slot_of(k) and slot_of(k) in shaped]
        self._other_slots = step.slots.keys() - shaped
        self._other = {key for key in step.inputs if slot_of(key) in self._other_slots}

    def update(
        self, columns: Columns, scalars: Scalars, backend: Backend | None, queue: Queue
    ) -> Columns:
        """Return the new parameters and stored arrays."""
        step, split_on = self.step, None
        fallback = partial(self._fallback, numbers=scalars.numbers)
        tensors = len(columns[GRADIENT])
        is_one_launch = step.is_elementwise and not step.converts
        if backend and is_one_launch and not backend.beats_one_launch(tensors, step.size):
            self.route = "fallback: with nothing to decode or round, a kernel would gain nothing"
        elif backend:
            kernel = self._kernel(backend, step.stages, columns, scalars)
            if not isinstance(kernel, Exception):
                self.route = f"generated {backend.name} kernels"
                run = partial(self._run, backend, step.stages, scalars=scalars)
                return queue.if_large(
                    lambda x: kernel(x, scalars) or run(x) or fallback(x), columns
                )
            self.route = f"fallback: {kernel}"
            if step.converts and isinstance(kernel, Unsupported):
                split_on = backend, kernel

        def update(columns: Columns) -> Columns:
            if split_on and (new := self._around_rule(split_on[0], columns, scalars)) is not None:
                self.route = f"{split_on[0].name} kernels around the rule's graph: {split_on[1]}"
                return new
            return fallback(columns)

        if not step.is_paced:
            return update(columns)
        if self._is_cut(columns, scalars, queue.piece):
            return queue.in_pieces(fallback, columns)
        return queue.in_groups(update, columns, self._fallback.tensors_within(queue.piece))

    def failures(self, path: Backend | str) -> list[KernelFailure]:
        own = (kernel for key, kernel in self._kernels.items() if key[0] is path)
        return [kernel for kernel in own if isinstance(kernel, KernelFailure)]

    @cached_property
    def measure(self) -> Fallback:
        """Gives partial sums of the rule's totals."""
        assert isinstance(self.step, steps.RuleStep)
        return Fallback(self.step, self.step.measure)

    def _kernel(
        self, backend: Backend, stages: tuple[Stage, ...], columns: Columns, scalars: Scalars
    ) -> Kernel | Unsupported | KernelFailure:
        """The kernel for tensors like the first of these, or why there is none."""
        forms = _forms(columns)
        if (key := (backend, stages, scalars.signature, *forms.items())) not in self._kernels:
            try:
                self._kernels[key] = generate(backend, stages, self.step.shape, forms, scalars)
            except (Unsupported, KernelFailure) as error:
                self._kernels[key] = type(error)(str(error))  # a traceback would keep arrays alive
                if isinstance(error, KernelFailure):
                    warn_once(
                        "kernel",
                        f"{self.step.name} takes the slower fallback, since its "
                        f"{backend.name} kernel cannot be used: {error}",
                    )
        return self._kernels[key]

    def _run(
        self, backend: Backend, stages: tuple[Stage, ...], columns: Columns, scalars: Scalars
    ) -> Columns | None:
        """Run these stages in kernels, or return None if they have none."""
        kernel = self._kernel(backend, stages, columns, scalars)
        if isinstance(kernel, Exception):
            return None
        if (new := kernel(columns, scalars)) is not None or len(columns[next(iter(columns))]) == 1:
            return new
        # The gradients of one batch may differ in dtype.
        rows = [{n: [x] for n, x in zip(columns, row)} for row in zip(*columns.values())]
        results = [new for row in rows if (new := self._run(backend, stages, row, scalars))]
        if len(results) < len(rows):
            return None
        return {name: [new[name][0] for new in results] for name in results[0]}

    def _is_cut(self, columns: Columns, scalars: Scalars, piece: int) -> bool:
        if self.step.size <= 2 * piece:
            return False
        forms = _forms(columns)
        if (key := (piece, scalars.signature, *forms.items())) not in self._can_cut:
            self._can_cut[key] = can_cut(self.step, forms, scalars.numbers, piece)
        return self._can_cut[key]

    def _around_rule(self, backend: Backend, columns: Columns, scalars: Scalars) -> Columns | None:
        """Decode and store the tensor-shaped arrays in kernels, and run the rule in MLX between."""
        decoded: Columns | None = {}
        if quantized := {key: columns[key] for key in self._quantized}:
            given = quantized | {GRADIENT: columns[GRADIENT]}
            decoded = self._run(backend, (self.step.decode,), given, scalars)
        if decoded is None:
            return None
        plain = {key: column for key, column in columns.items() if key not in quantized}
        results = self._rule(plain | decoded, scalars.numbers)
        stored = {key: results.pop(key) for key in self._other & results.keys()}
        old = {key: x for key, x in columns.items() if key not in (*self._other, GRADIENT, FACTOR)}
        new = self._run(backend, (self.step.store,), old | results, scalars)
        return None if new is None else new | stored

    def _rule_alone(self, arrays: Slots, numbers: Numbers) -> Slots:
        step = self.step
        results = run_stages((step.decode, step.apply), arrays, numbers)
        other = {key: x for key, x in results.items() if key.removeprefix(NEW) in self._other_slots}
        shaped = {key: x for key, x in results.items() if key not in other}
        return shaped | step.store.function(arrays | other, numbers)


def _forms(columns: Columns) -> Layout:
    return {name: (column[0].shape, column[0].dtype) for name, column in columns.items()}


@lru_cache(maxsize=1024)
def executor_for(rule: type[Rule], variant: Variant, shape: Shape, dtype: mx.Dtype) -> Executor:
    """Optimizers of one kind and variant share their traces and kernels."""
    return Executor(steps.RuleStep(rule, variant, shape, dtype))


@lru_cache(maxsize=1024)
def formula_executor(
    formula: steps.Formula, slot: str, shape: Shape, precision: Precision
) -> Executor:
    return Executor(steps.FormulaStep(formula, slot, shape, precision))
