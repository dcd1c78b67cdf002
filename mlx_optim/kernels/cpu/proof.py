"""Tests a new runtime's assumptions about MLX. A crash or an error here rejects the runtime."""

import sys
from pathlib import Path

import mlx.core as mx

from mlx_optim.kernels.backend import Scalars
from mlx_optim.kernels.cpu.runtime import Runtime
from mlx_optim.kernels.rule import Slots
from mlx_optim.kernels.step import Stage
from mlx_optim.kernels.trace import make_blueprint
from mlx_optim.options.values import Numbers


def _mix(arrays: Slots, numbers: Numbers) -> Slots:
    return {"x": arrays["x"] + numbers["k"] * arrays["y"], "y": arrays["y"] - arrays["x"]}


def _enum_primitives(arrays: Slots, numbers: Numbers) -> Slots:
    """Use the primitives whose operation a trace identifies only by an enum value."""
    x, n = arrays["x"], arrays["x"].astype(mx.int32)
    bitwise = (n & 5) + 3 * (n | 6) + 5 * (n ^ 9) + 7 * (n << 2) + 11 * (n >> 1)
    logarithms = mx.log(x) + 3 * mx.log2(x) + 5 * mx.log10(x) + mx.sqrt(x) + 7 * mx.rsqrt(x)
    return {"x": bitwise + logarithms + mx.max(n, axis=1, keepdims=True)}


def prove_tracing(runtime: Runtime) -> None:
    x = mx.arange(1.0, 65.0).reshape(2, 32)
    stages = (Stage(_enum_primitives, True),)
    blueprint = make_blueprint(stages, x.shape, {"x": (x.shape, x.dtype)}, {})
    [[result]] = runtime.build(blueprint)(Scalars([]), [[x]]) or []
    _require("a trace means what it did", mx.allclose(result, blueprint.on_fallback([x])[0]))


def _require(fact: str, holds: mx.array | bool) -> None:
    if not holds:
        raise SystemExit(f"error: it is not true that {fact}")


def prove(runtime: Runtime, shape: tuple[int, ...], tensors: int) -> None:
    forms, k = dict.fromkeys("xy", (shape, mx.float32)), mx.array(2.0)
    launch = runtime.build(make_blueprint((Stage(_mix, False),), shape, forms, {"k": k}))

    def fresh() -> list[list[mx.array]]:
        x, y = mx.full(shape, 1.0), mx.full(shape[::-1], 3.0)
        return [[x + 0 for _ in range(tensors)], [y.T for _ in range(tensors)]]

    held, dropped = fresh(), fresh()
    mx.eval(held, dropped)
    pending = dropped[0][0] + 1
    results = [launch(Scalars([k]), columns) or [] for columns in (held, dropped, fresh())]
    del dropped
    for x, y in results:
        _require("a kernel is right", mx.all((mx.stack(x) == 7) & (mx.stack(y) == 2)))
    _require("a held array stays as it is", mx.all((mx.stack(held[0]) == 1) & (pending == 2)))
    _require("the norm is right", runtime.norm([mx.array([3.0]), mx.array([4], mx.bfloat16)]) == 5)


if __name__ == "__main__":
    mx.set_default_device(mx.Device(mx.cpu))
    runtime = Runtime(Path(sys.argv[1]))
    prove_tracing(runtime)
    prove(runtime, (3, 50_001), tensors=2)
    prove(runtime, (3, 5), tensors=20)
