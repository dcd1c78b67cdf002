"""Measures the time and peak memory of updates and whole steps, ours and MLX's."""

import gc
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.optimizers
from mlx.nn.utils import value_and_grad
from mlx.utils import tree_map

from mlx_optim.cli.check.agreement import SETUPS, name_of, on_fallback
from mlx_optim.cli.check.transformer import Size, Transformer, loss
from mlx_optim.memory import LossGraph, Plan, UpdateGraph
from mlx_optim.memory.queues import MEGABYTES, SMALL_BUFFERS, small_buffers
from mlx_optim.optimizers import AdamW
from mlx_optim.transforms import clip_by_global_norm
from mlx_optim.tree.arrays import arrays_in, bytes_of, size_text

UPDATED_LAYERS = 4
THEIRS = "mlx.optimizers, compiled"
_WARM_UPS, _ROUNDS = 2, 3
_NOISE = 1.1


class CompiledByMlx:
    """MLX's AdamW, with its update under `mx.compile`. It serves one model."""

    def __init__(self) -> None:
        self._optimizer = mlx.optimizers.AdamW(1e-5)
        self.state = self._optimizer.state
        self._update: Callable[[Any], None] | None = None

    def init(self, model: Any) -> None:
        self._optimizer.init(model.trainable_parameters())
        state = [model.state, self.state]
        self._update = mx.compile(partial(self._optimizer.update, model), state, state)

    def update(self, model: Any, gradients: Any) -> None:
        if self._update is None:
            self.init(model)
        assert self._update is not None
        self._update(gradients)


def bandwidth() -> float:
    """The bytes that the device reads and writes in a second, when it adds 1 to a large array."""
    mx.eval(arrays := [mx.arange(1 << 26, dtype=mx.float32)])

    def add_in_place() -> list[mx.array]:  # a new array would time the page faults
        arrays.append(arrays.pop() + 1)
        return arrays

    return 2 * arrays[0].nbytes / _seconds(add_in_place)


def updates(size: Size, bandwidth: float) -> Iterator[dict[str, str]]:
    """Time the update of each setup.

    The share of the bandwidth assumes one read of the gradients, and one read and one write of the
    weights and the state.
    """
    setups: list[tuple[str, mx.Dtype, Callable[[], Any]]] = [
        *((f"precision {x}", dtype, partial(AdamW, 1e-5, precision=x)) for dtype, x in SETUPS),
        *((THEIRS, dtype, CompiledByMlx) for dtype in (mx.float32, mx.bfloat16)),
    ]
    for name, dtype, new_optimizer in setups:
        seconds, moved = _update_cost(size, dtype, new_optimizer())
        fallback = ""
        if name != THEIRS:
            with on_fallback():
                other = _update_cost(size, dtype, new_optimizer())[0]
            fallback = f"{1e3 * other:.1f}"
            if seconds > _NOISE * other:
                fallback += ": **our kernel is slower**"
        yield {
            "Optimizer": name,
            "Weights": name_of(dtype),
            "ms": f"{1e3 * seconds:.1f}",
            "Of the bandwidth": f"{moved / seconds / bandwidth:.0%}",
            "The fallback, ms": fallback,
        }


def _update_cost(size: Size, dtype: mx.Dtype, optimizer: Any) -> tuple[float, int]:
    model = Transformer(size._replace(layers=UPDATED_LAYERS))
    model.set_dtype(dtype)
    mx.eval(gradients := tree_map(lambda x: mx.random.normal(x.shape, dtype), model.state))

    def update() -> Any:
        optimizer.update(model, gradients)
        return model.state, optimizer.state

    seconds = _seconds(update)
    return seconds, bytes_of(arrays_in([gradients, *[model.state, optimizer.state] * 2]))


def steps(size: Size) -> Iterator[dict[str, str]]:
    guarded: Any = {"skip_nonfinite": True, "transforms": [clip_by_global_norm(1.0)]}
    setups: list[tuple[str, str, Callable[[], Any]]] = [
        ("LoRA", THEIRS, CompiledByMlx),
        ("LoRA", "ours", partial(AdamW, 1e-5)),
        ("LoRA", "ours, guarded and clipped", partial(AdamW, 1e-5, **guarded)),
        ("full", THEIRS, CompiledByMlx),
        *(
            ("full", f"ours, precision {x}", partial(AdamW, 1e-5, precision=x))
            for dtype, x in SETUPS
            if dtype == mx.bfloat16
        ),
    ]
    for kind, name, new_optimizer in setups:
        yield {"Step": kind, "Optimizer": name} | _step_cost(size, kind == "LoRA", new_optimizer)
    if mx.metal.is_available():
        with small_buffers():
            cost = _step_cost(size, False, partial(AdamW, 1e-5, precision="int8"), True)
        yield {"Step": f"full, {MEGABYTES}={SMALL_BUFFERS}", "Optimizer": "ours, int8"} | cost


def _step_cost(
    size: Size, is_adapted: bool, new_optimizer: Callable[[], Any], has_small_buffers: bool = False
) -> dict[str, str]:
    gc.collect()
    mx.synchronize()
    others, tokens = mx.get_active_memory(), mx.arange(size.tokens + 1)[None]
    model, optimizer = Transformer(size, is_adapted), new_optimizer()
    graphs = UpdateGraph(model, optimizer), [LossGraph(model, loss, tokens)]
    predicted = Plan.of(*graphs, has_small_buffers=has_small_buffers).peak
    differentiate = mx.compile(
        value_and_grad(model, partial(loss, model)), model.state, model.state
    )

    def step() -> Any:
        value, gradients = differentiate(tokens)
        optimizer.update(model, gradients)
        return model.state, optimizer.state, value

    seconds = _seconds(step)
    return {
        "ms": f"{1e3 * seconds:.0f}",
        "Peak": size_text(mx.get_peak_memory() - others),
        "Predicted": size_text(predicted),
    }


def _seconds(work: Callable[[], Any]) -> float:
    """Return the median time. Afterwards, MLX's peak memory is that of the last round."""
    times = []
    for _ in range(_WARM_UPS + _ROUNDS):
        mx.synchronize()
        mx.reset_peak_memory()
        start = time.perf_counter()
        mx.eval(work())
        times.append(time.perf_counter() - start)
    return statistics.median(times[_WARM_UPS:])
