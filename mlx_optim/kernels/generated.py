"""Some of a step's stages as one generated kernel."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import mlx.core as mx

from mlx_optim.kernels.backend import Backend, Blueprint, Scalars
from mlx_optim.kernels.program import Unsupported
from mlx_optim.kernels.step import Columns, Stage, is_stored, run_stages
from mlx_optim.kernels.trace import shape_of, trace
from mlx_optim.options.values import Numbers
from mlx_optim.precision.slots import Layout, Shape
from mlx_optim.quirks.fusion import boundary
from mlx_optim.tree.paths import flatten, replace_leaves

Kernel = Callable[[Columns, Scalars], Columns | None]
"""A kernel returns None if an array's shape or dtype is not the one that it was built for."""


def generate(
    backend: Backend, stages: tuple[Stage, ...], shape: Shape, forms: Layout, example: Scalars
) -> Kernel:
    """Raises `Unsupported` or `KernelFailure`."""
    blueprint = make_blueprint(stages, shape, forms, example.numbers)
    launch, program = backend.build(blueprint), blueprint.program
    inputs, outputs = [str(x.name) for x in program.inputs], [str(x.name) for x in program.outputs]

    def kernel(columns: Columns, scalars: Scalars) -> Columns | None:
        results = launch(scalars, [columns[name] for name in inputs])
        return None if results is None else dict(zip(outputs, results))

    return kernel


def make_blueprint(
    stages: tuple[Stage, ...], shape: Shape, forms: Layout, numbers: Numbers
) -> Blueprint:
    program = trace(stages, shape, forms, numbers)
    # Zeros stand in for what the program does not read, so that no array of a step is kept.
    blanks = [
        mx.zeros(x.shape, x.dtype) if isinstance(x, mx.array) else x for _, x in flatten(numbers)
    ]
    skeleton = replace_leaves(numbers, blanks)

    def on_fallback(arrays: Sequence[mx.array]) -> list[mx.array]:
        shared, each = len(program.numbers), len(program.inputs)
        rows = (arrays[at : at + each] for at in range(shared, len(arrays), each))
        return [new for row in rows for new in of_one_tensor([*arrays[:shared], *row])]

    def of_one_tensor(arrays: Sequence[mx.array]) -> list[mx.array]:
        given = {operand.name: array for operand, array in zip(program.operands, arrays)}
        own = {name: given.get(name, mx.zeros(*form)) for name, form in forms.items()}
        leaves = (given.get(position, blank) for position, blank in enumerate(blanks))
        results = run_stages(stages, own, replace_leaves(skeleton, leaves))
        # A kernel is differentiated as a whole, and a slot's rounding has no derivative.
        rounded = [n for n, x in results.items() if is_stored(n) and x.dtype != mx.float32]
        # Without the boundary, `mx.vjp` would skip a stopped result and misalign the cotangents.
        results |= {name: boundary(mx.stop_gradient(results[name])) for name in rounded}
        return [results[str(operand.name)] for operand in program.outputs]

    def of_odd_size() -> Blueprint:
        odd = (3, *(1,) * (len(shape) - 2), 367) if len(shape) > 1 else (1101,)
        resized = {name: (shape_of(name, odd), x[1]) for name, x in forms.items()}
        with suppress(Unsupported):
            if (other := make_blueprint(stages, odd, resized, skeleton)).program == program:
                return other
        return blueprint

    if not program.inputs:
        raise Unsupported("it reads nothing of the tensor")
    made = {str(x.name): (shape, x.dtype) for x in program.outputs if x.name not in forms}
    if any(x.name in forms and forms[str(x.name)][1] != x.dtype for x in program.outputs):
        raise Unsupported("an array would change its dtype")
    names = tuple(str(flatten(numbers)[int(x.name)][0][0]) for x in program.numbers)
    blueprint = Blueprint(program, shape, forms | made, names, on_fallback, of_odd_size)
    return blueprint
