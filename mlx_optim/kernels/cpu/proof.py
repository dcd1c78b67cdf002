"""Tries a new runtime on all that it assumes of MLX. A crash or an error here rejects it."""

import sys
from pathlib import Path

import mlx.core as mx

from mlx_optim.kernels.cpu.runtime import Runtime
from mlx_optim.kernels.generated import draw_up
from mlx_optim.kernels.rule import Slots
from mlx_optim.kernels.step import Stage
from mlx_optim.kernels.values import Numbers

_SHAPE = (3, 20_001)


def _mix(arrays: Slots, numbers: Numbers) -> Slots:
    return {"x": arrays["x"] + numbers["k"] * arrays["y"], "y": arrays["y"] - arrays["x"]}


def _require(fact: str, holds: mx.array | bool) -> None:
    if not holds:
        raise SystemExit(f"error: it is not true that {fact}")


def prove(runtime: Runtime) -> None:
    forms = dict.fromkeys("xy", (_SHAPE, mx.float32))
    launch = runtime.build(draw_up((Stage(_mix, False),), _SHAPE, forms, {"k": mx.array(2.0)}))

    def mixed(x: mx.array, y: mx.array) -> list[mx.array]:
        return [column[0] for column in launch([mx.array(2.0)], [[x], [y]]) or []]

    def fresh() -> list[mx.array]:
        return [mx.full(_SHAPE, 1.0) + 0, mx.full(_SHAPE[::-1], 3.0).T]

    held = fresh()
    mx.eval(held)
    pending = held[0] + 1
    for results in (mixed(*held), mixed(*fresh()), mixed(held.pop(0), held[0])):
        _require("a kernel computes its results", mx.all((results[0] == 7) & (results[1] == 2)))
    _require("an array that is held stays as it is", mx.all((pending == 2) & (held[0] == 3)))
    _require("the norm is right", runtime.norm([mx.array([3.0]), mx.array([4], mx.bfloat16)]) == 5)


if __name__ == "__main__":
    mx.set_default_device(mx.Device(mx.cpu))
    prove(Runtime(Path(sys.argv[1])))
