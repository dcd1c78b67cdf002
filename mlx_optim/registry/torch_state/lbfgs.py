"""L-BFGS's history, which PyTorch keeps as vectors over all the parameters."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import mlx.core as mx

from mlx_optim.errors import CheckpointError
from mlx_optim.kernels.rule import Slots
from mlx_optim.optimizers.quasi_newton import History
from mlx_optim.registry.torch_state.classes import State
from mlx_optim.registry.torch_state.parameters import Parameter, as_array, as_python
from mlx_optim.tree.paths import Path


def slots_from(state: State, parameters: Sequence[Parameter], size: int) -> dict[Path, Slots]:
    """Split PyTorch's flat history into slots for each parameter. `size` is `history_size`."""
    if state.get("d") is None:
        return {}
    if lacking := {"t", "old_stps", "old_dirs", "prev_flat_grad"} - state.keys():
        raise CheckpointError(f"The state of LBFGS has no {min(lacking)!r}.")
    ends = list(accumulate(p.array.size for p in parameters))

    def vector(value: Any) -> mx.array:
        return as_array(value, "A vector of LBFGS", (ends[-1],))

    def rows(key: str) -> list[mx.array]:
        return ([mx.zeros(ends[-1])] * size + list(map(vector, state[key])))[-size:]

    def share(vector: mx.array, p: Parameter, end: int) -> mx.array:
        return p.in_mlx_order(vector[end - p.array.size : end].reshape(p.torch_shape))

    stacks = {"s": rows("old_stps"), "y": rows("old_dirs")}
    last = {
        "last_step": vector(state["d"]) * as_python(state["t"]),
        "last_gradient": vector(state["prev_flat_grad"]),
    }
    return {
        p.path: {name: share(x, p, end) for name, x in last.items()}
        | {name: mx.stack([share(x, p, end) for x in stack]) for name, stack in stacks.items()}
        for p, end in zip(parameters, ends)
        if not p.is_frozen
    }


def state_from(slots: Mapping[Parameter, Slots], size: int, step: int) -> dict[str, Any]:
    """Join the slots into PyTorch's flat history. Every parameter needs slots, even if zeros."""

    def joined(name: str, *row: int) -> mx.array:
        return mx.concatenate([p.in_torch_order(s[name][row]) for p, s in slots.items()], axis=None)

    rows = range(-min(len(own["s"]) for own in slots.values()), 0)
    arrays = {name: mx.stack([joined(name, row) for row in rows]) for name in ("s", "y")}
    history = History(size, arrays | {n: joined(n) for n in ("last_step", "last_gradient")})
    if not mx.any(history.last_gradient):
        return {}
    scales = [pair.curvature / float(mx.sum(pair.y * pair.y)) for pair in history.pairs[-1:]]
    return {
        "func_evals": step,
        "n_iter": max(step, 1),  # at 0, PyTorch would forget the history
        "d": history.last_step,
        "t": 1.0,
        "old_dirs": [pair.y for pair in history.pairs],
        "old_stps": [pair.s for pair in history.pairs],
        "ro": [mx.array(1 / pair.curvature) for pair in history.pairs],
        "H_diag": mx.array(scales[0] if scales else 1.0),
        "prev_flat_grad": history.last_gradient,
    }
