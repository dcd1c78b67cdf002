"""Whether this device's kernels agree with the fallback."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import get_args

import mlx.core as mx

from mlx_optim.core.optimizer import Optimizer
from mlx_optim.kernels.agreement import ELEMENTWISE_ERROR, SUM_ERROR, disagreement
from mlx_optim.kernels.executor import executor_for
from mlx_optim.kernels.paths import SWITCH, choose_path
from mlx_optim.kernels.step import PARAMETER
from mlx_optim.optimizers import LAMB, Adafactor, AdamP, AdamW, Novograd
from mlx_optim.precision.slots import Precision, Shape
from mlx_optim.quirks.tracing import uncompiled
from mlx_optim.transforms import clip_by_global_norm

_CHECKED: dict[str, Shape] = {"matrix": (131, 517), "few": (5,)}
AGREES = "Agrees with the fallback"
SETUPS: list[tuple[mx.Dtype, Precision]] = [
    (mx.float32, "float32"),
    (mx.float16, "float32"),
    *((mx.bfloat16, precision) for precision in get_args(Precision)),
]


def verdicts() -> list[dict[str, str]]:
    """AdamW tests every way of storing, and the rules that reduce test every kind of pass."""
    rows = [_verdict("AdamW", AdamW(0.01), *setup) for setup in SETUPS]
    for setup in (SETUPS[0], (mx.bfloat16, "int8")):
        reducing: dict[str, Optimizer] = {
            x.__name__: x() for x in (Adafactor, AdamP, LAMB, Novograd)
        }
        reducing["AdamW, cautious"] = AdamW(0.01, cautious=True)
        rows += [_verdict(*named, *setup, SUM_ERROR) for named in reducing.items()]
    return rows


def name_of(dtype: mx.Dtype) -> str:
    return str(dtype).rpartition(".")[2]


def _verdict(
    rule: str,
    optimizer: Optimizer,
    dtype: mx.Dtype,
    precision: str,
    rtol: float = ELEMENTWISE_ERROR,
) -> dict[str, str]:
    """Compare kernel and fallback. Each step starts both from one state, so errors cannot grow."""
    # The paths sum the norm in different orders, so compare it separately and never clip.
    optimizer.configure(
        precision=precision, transforms=[clip_by_global_norm(1e9)], skip_nonfinite=True
    )
    model = {name: mx.random.normal(shape).astype(dtype) for name, shape in _CHECKED.items()}
    optimizer.init(model)

    def stored(optimizer: Optimizer, model: dict[str, mx.array], name: str) -> dict[str, mx.array]:
        return {**optimizer.state[name], PARAMETER: model[name]}

    variant, path = optimizer._settings.variant((0,)), choose_path()
    executors = [
        executor_for(type(optimizer), variant, shape, dtype) for shape in _CHECKED.values()
    ]
    found = None
    for factor in (1.0, 1e-3, mx.nan, 1e3):
        gradients = {
            n: (factor * mx.random.normal(p.shape)).astype(dtype) for n, p in model.items()
        }
        old = {name: stored(optimizer, model, name) for name in model}
        twin, twin_model = optimizer.clone(), dict(model)
        with on_fallback(), uncompiled():  # so the reference uses no generated code
            twin.update(twin_model, gradients)
        optimizer.update(model, gradients)
        for name in model:
            both = stored(optimizer, model, name), stored(twin, twin_model, name)
            found = found or disagreement(*both, old[name], model[name].shape, rtol)
        norms = optimizer.metrics["grad_norm"], twin.metrics["grad_norm"]
        if not mx.allclose(*norms, rtol=1e-3, equal_nan=True):
            found = found or f"the norm is {norms[0].item()}, and not {norms[1].item()}"
    failures = [str(failure) for each in executors for failure in each.failures(path)]
    found = found or next(iter(failures), None)
    return {
        "Rule": rule,
        "Weights": name_of(dtype),
        "Precision": precision,
        "Path": f"fallback: {path}" if isinstance(path, str) else executors[0].route,
        AGREES: f"**no**: {found}" if found else "yes",
    }


@contextmanager
def on_fallback() -> Iterator[None]:
    setting, os.environ[SWITCH] = os.environ.get(SWITCH, ""), "0"
    try:
        yield
    finally:
        os.environ[SWITCH] = setting
