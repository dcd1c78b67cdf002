"""Some of a step's stages as one generated kernel, made when it is first needed."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import mlx.core as mx

from mlx_optim.kernels.backend import Backend, Blueprint, KernelFailure, Launch, Scalars, warn_once
from mlx_optim.kernels.program import Program, Unsupported
from mlx_optim.kernels.step import Columns, Stage, Step, is_stored, run_stages
from mlx_optim.kernels.trace import shape_of, trace
from mlx_optim.options.values import Numbers
from mlx_optim.precision.slots import Layout, Shape
from mlx_optim.quirks.fusion import boundary
from mlx_optim.tree.paths import flatten, replace_leaves


def signature_of(numbers: Numbers) -> object:
    """All that a trace depends on. A frozenset remembers its hash."""
    leaves = flatten(numbers)
    forms = [(p, x.shape, x.dtype) if isinstance(x, mx.array) else (p, x) for p, x in leaves]
    return frozenset(enumerate(forms))


def forms_of(columns: Columns) -> Layout:
    return {name: (column[0].shape, column[0].dtype) for name, column in columns.items()}


class Target:
    """A back end, with one step's numbers laid out once for all the kernels that take them."""

    def __init__(self, backend: Backend, numbers: Numbers) -> None:
        self.backend, self.numbers = backend, numbers
        self._leaves = [leaf for _, leaf in flatten(numbers)]
        self.signature = (backend, signature_of(numbers))
        self._scalars: dict[tuple[int, ...], Scalars] = {}

    def scalars(self, numbers: tuple[int, ...]) -> Scalars:
        if numbers not in self._scalars:
            self._scalars[numbers] = Scalars(self._leaves[position] for position in numbers)
        return self._scalars[numbers]


class _Kernel:
    def __init__(self, program: Program, launch: Launch) -> None:
        self.launch, self.numbers = launch, tuple(int(number.name) for number in program.numbers)
        self.inputs = [str(operand.name) for operand in program.inputs]
        self.outputs = [str(operand.name) for operand in program.outputs]


class Generated:
    """Keeps a kernel for each combination of dtypes, flags and device that it has met."""

    def __init__(self, step: Step, *stages: Stage) -> None:
        self._step, self._stages = step, stages
        self._kernels: dict[object, _Kernel | None] = {}
        self.obstacles: dict[Backend, Unsupported | KernelFailure] = {}

    def __call__(self, columns: Columns, target: Target) -> Columns | None:
        """The new columns, or None if the graph must do this."""
        kernel = self.kernel_for(columns, target)
        return kernel and kernel(columns)

    def kernel_for(
        self, columns: Columns, target: Target
    ) -> Callable[[Columns], Columns | None] | None:
        """A function for columns like these, which gives None for any that need the graph."""
        forms = forms_of(columns)
        if (key := (target.signature, *forms.items())) not in self._kernels:
            self._kernels[key] = self._build(forms, target.numbers, target.backend)
        if (kernel := self._kernels[key]) is None:
            return None
        scalars = target.scalars(kernel.numbers)

        def run(columns: Columns) -> Columns | None:
            results = kernel.launch(scalars, [columns[name] for name in kernel.inputs])
            if results is not None:
                return dict(zip(kernel.outputs, results))
            return self._one_by_one(columns, target)

        return run

    def _one_by_one(self, columns: Columns, target: Target) -> Columns | None:
        """For a batch whose gradients differ in dtype."""
        rows = [{n: [x] for n, x in zip(columns, row)} for row in zip(*columns.values())]
        results = [new for row in rows if (new := self(row, target))]
        if len(results) < len(rows):
            return None
        return {name: [new[name][0] for new in results] for name in results[0]}

    def _build(self, forms: Layout, numbers: Numbers, backend: Backend) -> _Kernel | None:
        try:
            blueprint = draw_up(self._stages, self._step.shape, forms, numbers)
            return _Kernel(blueprint.program, backend.build(blueprint))
        except Unsupported as obstacle:
            self.obstacles[backend] = Unsupported(str(obstacle))  # without the frames' arrays
            return None
        except KernelFailure as failure:
            self.obstacles[backend] = KernelFailure(str(failure))
            warn_once(
                "kernel",
                f"{self._step.name} takes the slower graph path, since its "
                f"{backend.name} kernel cannot be used: {failure}",
            )
            return None


def draw_up(stages: tuple[Stage, ...], shape: Shape, forms: Layout, numbers: Numbers) -> Blueprint:
    program = trace(stages, shape, forms, numbers)
    # Zeros stand in for what the program does not read, so that no array of a step is kept.
    blanks = [
        mx.zeros(x.shape, x.dtype) if isinstance(x, mx.array) else x for _, x in flatten(numbers)
    ]
    skeleton = replace_leaves(numbers, blanks)

    def on_graph(arrays: Sequence[mx.array]) -> list[mx.array]:
        given = {operand.name: array for operand, array in zip(program.operands, arrays)}
        own = {name: given.get(name, mx.zeros(*form)) for name, form in forms.items()}
        leaves = (given.get(position, blank) for position, blank in enumerate(blanks))
        results = run_stages(stages, own, replace_leaves(skeleton, leaves))
        # A kernel is differentiated as a whole, and a slot's rounding has no derivative.
        rounded = [n for n, x in results.items() if is_stored(n) and x.dtype != mx.float32]
        # `mx.vjp` would pass over a result that is itself stopped, and misalign the cotangents.
        results |= {name: boundary(mx.stop_gradient(results[name])) for name in rounded}
        return [results[str(operand.name)] for operand in program.outputs]

    def of_odd_size() -> Blueprint:
        odd = (3, *(1,) * (len(shape) - 2), 367) if len(shape) > 1 else (1101,)
        resized = {name: (shape_of(name, odd), x[1]) for name, x in forms.items()}
        with suppress(Unsupported):
            if (other := draw_up(stages, odd, resized, skeleton)).program == program:
                return other
        return blueprint

    if not program.inputs:
        raise Unsupported("it reads nothing of the tensor")
    made = {str(x.name): (shape, x.dtype) for x in program.outputs if x.name not in forms}
    if any(x.name in forms and forms[str(x.name)][1] != x.dtype for x in program.outputs):
        raise Unsupported("an array would change its dtype")
    blueprint = Blueprint(program, shape, forms | made, on_graph, of_odd_size)
    return blueprint
