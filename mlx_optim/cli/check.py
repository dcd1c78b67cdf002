"""Check this device's kernels against the fallback, and time them beside mlx.optimizers.

The report is Markdown, to be pasted.
"""

import os
import platform
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any, get_args

import mlx.core as mx
import mlx.optimizers

from mlx_optim.core.optimizer import Optimizer
from mlx_optim.kernels.agreement import disagreement
from mlx_optim.kernels.executor import executor_for
from mlx_optim.kernels.paths import SWITCH, choose_path
from mlx_optim.kernels.step import PARAMETER
from mlx_optim.optimizers import LAMB, AdamW
from mlx_optim.precision.slots import Precision, Shape
from mlx_optim.quirks.tracing import is_compiling_on
from mlx_optim.transforms import clip_by_global_norm

_CHECKED: dict[str, Shape] = {"matrix": (131, 517), "few": (5,)}
_TIMED: list[Shape] = [(2304, 768), (768, 768), (3072, 768), (768, 3072), (768,), (768,)] * 2
_ROUNDS = 7
_SETUPS = [
    (mx.float32, "float32"),
    (mx.float16, "float32"),
    *((mx.bfloat16, precision) for precision in get_args(Precision)),
]


def run() -> int:
    """Prints the report. Returns 1 if any kernel was wrong, and otherwise 0."""
    _table(["Device", "System", "Python", "MLX", "mlx_optim"], [_machine()], "mlx_optim check")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the table says the same
        rows = [_verdict(kind, *setup) for kind in (AdamW, LAMB) for setup in _SETUPS]
        _table(["Rule", "Weights", "Precision", "Path", "Agrees with the graph"], rows, "Paths")
        millions = sum(mx.zeros(shape).size for shape in _TIMED) / 1e6
        _table(
            ["Optimizer", "Weights", "Step, ms", "Peak, bytes per parameter"],
            list(_costs()),
            f"One AdamW update of {millions:.0f} million parameters, with their gradients held",
        )
    return int(any(row[-1].startswith("**") for row in rows))


def _machine() -> list[str]:
    device = mx.default_device()
    name = mx.device_info(device).get("device_name", platform.machine())
    versions = [platform.python_version(), version("mlx"), version("mlx_optim")]
    return [f"{name} ({device.type.name.upper()})", platform.platform(), *versions]


def _table(columns: Sequence[str], rows: Sequence[Sequence[str]], title: str) -> None:
    lines = (
        " | ".join(x.replace("|", r"\|") for x in row)
        for row in [columns, ["---"] * len(columns), *rows]
    )
    print(f"### {title}\n", *(f"| {line} |" for line in lines), "", sep="\n", flush=True)


def _name(dtype: mx.Dtype) -> str:
    return str(dtype).rpartition(".")[2]


def _verdict(kind: type[Optimizer], dtype: mx.Dtype, precision: str) -> list[str]:
    """Each step starts from one state on both paths, so that a tipped rounding cannot grow."""
    # The paths add up a norm in different orders, so it is compared alone, and clips nothing.
    options: Any = {"transforms": [clip_by_global_norm(1e9)], "skip_nonfinite": True}
    optimizer = kind(0.01, precision=precision, **options)
    model = {name: mx.random.normal(shape).astype(dtype) for name, shape in _CHECKED.items()}
    optimizer.init(model)

    def stored(optimizer: Optimizer, model: dict[str, mx.array], name: str) -> dict[str, mx.array]:
        return {**optimizer.state[name], PARAMETER: model[name]}

    variant, path = optimizer._settings.variant((0,)), choose_path()
    executors = [executor_for(kind, variant, shape, dtype) for shape in _CHECKED.values()]
    found = None
    for factor in (1.0, 1e-3, mx.nan, 1e3):
        gradients = {
            n: (factor * mx.random.normal(p.shape)).astype(dtype) for n, p in model.items()
        }
        old = {name: stored(optimizer, model, name) for name in model}
        twin, twin_model = optimizer.clone(), dict(model)
        with _plain_graph():
            twin.update(twin_model, gradients)
        optimizer.update(model, gradients)
        for name in model:
            both = stored(optimizer, model, name), stored(twin, twin_model, name)
            found = found or disagreement(*both, old[name], model[name].shape)
        norms = optimizer.metrics["grad_norm"], twin.metrics["grad_norm"]
        if not mx.allclose(*norms, rtol=1e-3, equal_nan=True):
            found = found or f"the norm is {norms[0].item()}, and not {norms[1].item()}"
    failures = [str(failure) for each in executors for failure in each.failures(path)]
    found = found or next(iter(failures), None)
    route = f"graph: {path}" if isinstance(path, str) else executors[0].route
    return [kind.__name__, _name(dtype), precision, route, f"**no**: {found}" if found else "yes"]


@contextmanager
def _plain_graph() -> Iterator[None]:
    """Uncompiled too, so that the reference owes nothing to any code generator."""
    was_on, setting = is_compiling_on(), os.environ.get(SWITCH, "")
    mx.disable_compile()
    os.environ[SWITCH] = "0"
    try:
        yield
    finally:
        os.environ[SWITCH] = setting
        if was_on:
            mx.enable_compile()


def _costs() -> Iterator[list[str]]:
    for dtype, precision in _SETUPS:
        ours = AdamW(1e-3, bias_correction=True, precision=precision)  # type: ignore[arg-type]
        yield [f"mlx_optim, precision {precision}", _name(dtype), *_cost(ours, dtype, False)]
        del ours
    for dtype in (mx.float32, mx.bfloat16):
        for name, compiled in (("mlx.optimizers", False), ("mlx.optimizers in mx.compile", True)):
            theirs = mlx.optimizers.AdamW(1e-3, bias_correction=True)
            yield [name, _name(dtype), *_cost(theirs, dtype, compiled)]
            del theirs


def _cost(optimizer: Any, dtype: mx.Dtype, compiled: bool) -> list[str]:
    mx.synchronize()
    others = mx.get_active_memory()
    model, gradients = ({"w": [mx.random.normal(s, dtype) for s in _TIMED]} for _ in range(2))
    optimizer.init(model)
    state = [model, optimizer.state]

    def update(gradients: Any) -> None:
        model.update(optimizer.apply_gradients(gradients, model))

    step: Callable[[Any], None] = mx.compile(update, state, state) if compiled else update
    times = []
    for _ in range(2 + _ROUNDS):
        mx.eval(state, gradients)
        mx.synchronize()
        mx.reset_peak_memory()
        start = time.perf_counter()
        step(gradients)
        mx.eval(state)
        times.append(time.perf_counter() - start)
    peak = (mx.get_peak_memory() - others) / sum(weight.size for weight in model["w"])
    return [f"{1e3 * statistics.median(times[2:]):.1f}", f"{peak:.1f}"]
