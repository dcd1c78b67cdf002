"""Pairs gradients with parameters, and remembers how, since most steps are like the last."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx

from mlx_optim.engine.request import Request
from mlx_optim.errors import GradientError, suggest
from mlx_optim.tree.model import (
    TAGS,
    ModelIndex,
    is_any_swapped,
    require_training_weights,
    survey,
)
from mlx_optim.tree.outline import Outline, picker
from mlx_optim.tree.paths import Path, Tree, dotted, flatten

Write = Callable[[Sequence[mx.array]], None]
"""Puts new values for a request's parameters into the model."""

_FLOATING = frozenset((mx.float32, mx.bfloat16, mx.float16, mx.float64))


def locate(index: ModelIndex, leaves: Sequence[tuple[Path, Any]]) -> list[int | None]:
    """Each gradient's position in the model. Only a None gradient may have none."""
    routes = index.routes()
    positions = [routes.get(path) for path, _ in leaves]
    if None in positions:
        by_name: dict[str, set[int]] = {}
        for path, position in routes.items():
            by_name.setdefault(dotted(path), set()).add(position)
        for at, (path, gradient) in enumerate(leaves):
            if positions[at] is None:
                positions[at] = _by_name(dotted(path), by_name, gradient is not None)
    return positions


def _by_name(name: str, by_name: dict[str, set[int]], required: bool) -> int | None:
    found = by_name.get(name, set())
    if len(found) == 1:
        return next(iter(found))
    if not required:
        return None
    if found:
        raise GradientError(f"Several parameters are spelt {name!r}: nest the gradients instead.")
    raise GradientError(f"The model has no parameter {name!r}. {suggest(name, by_name)}")


def pair(
    index: ModelIndex, leaves: Sequence[tuple[Path, Any]], positions: Sequence[int | None]
) -> tuple[Request, list[int]]:
    """Check the gradients. Returns the request, and the positions of its parameters."""
    require_training_weights(index)
    arrays, frozen = index.arrays, index.frozen
    summed: dict[int, mx.array] = {}
    for (path, gradient), position in zip(leaves, positions):
        if gradient is None or position is None or position in frozen:
            continue
        if not is_trainable(path, gradient, arrays[position]):
            continue
        if position in summed:
            if position not in index.aliases.values():
                raise GradientError(f"There are two gradients for {dotted(path)!r}.")
            gradient = summed[position].astype(mx.float32) + gradient
        summed[position] = gradient
    order = sorted(summed)
    request = Request(
        paths=[index.paths[position] for position in order],
        gradients=[summed[position] for position in order],
        parameters=[arrays[position] for position in order],
        tags=[index.tags.get(position) for position in order],
        model=index,
    )
    return request, order


def is_trainable(path: Path, gradient: Any, parameter: mx.array) -> bool:
    """Check one gradient. Integer and empty parameters are valid, and are left alone."""
    if not isinstance(gradient, mx.array):
        raise GradientError(
            f"The gradient for {dotted(path)!r} is a {type(gradient).__name__}, not an mx.array."
        )
    shape = parameter.shape
    if gradient.shape != shape:
        raise GradientError(
            f"The gradient for {dotted(path)!r} has shape {gradient.shape}, "
            f"but the parameter has shape {shape}."
        )
    floating = parameter.dtype in _FLOATING
    if gradient.dtype == mx.complex64 or (not floating and parameter.dtype == mx.complex64):
        raise GradientError(
            f"{dotted(path)!r} or its gradient is complex. "
            "Keep its real and imaginary parts as two real parameters."
        )
    return floating and 0 not in shape


class Pairer:
    """Recognises a repeated structure by its `Outline`s, which is quicker than pairing it anew."""

    def __init__(self) -> None:
        self._last: _Remembered | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Pairer, ()

    def __call__(self, model: Tree, gradients: Tree) -> tuple[Request, Write]:
        if self._last and not is_any_swapped() and (again := self._last.again(model, gradients)):
            return again
        index, leaves = survey(model), flatten(gradients)
        located = locate(index, leaves)
        request, positions = pair(index, leaves, located)
        index.require_writable(positions)
        has_only_arrays = all(g is None or isinstance(g, mx.array) for _, g in leaves)
        if has_only_arrays and not (
            index.aliases or any(TAGS in m for m in index.modules.values())
        ):
            given = [at for at, (_, g) in zip(located, leaves) if g is not None]
            self._last = _Remembered(model, gradients, request, positions, given)
        return request, partial(index.write, positions)


class _Remembered:
    """One pairing, without any of its arrays or containers."""

    def __init__(
        self,
        model: Tree,
        gradients: Tree,
        request: Request,
        positions: list[int],
        with_gradient: list[int | None],
    ) -> None:
        self._model, self._gradients = (
            Outline(model, is_model=True),
            Outline(gradients, is_model=False),
        )
        self._index = ModelIndex(request.model.paths, frozen=request.model.frozen)
        self._paths, self._structure = request.paths, object()
        self._pick_parameters = picker(positions)
        sources = dict(zip(with_gradient, self._gradients.arrays))
        self._pick_gradients = picker([sources[position] for position in positions])
        places = [self._model.place(self._model.arrays[position]) for position in positions]
        self._pick_holders = picker([holder for holder, _ in places])
        self._keys = [key for _, key in places]

    def again(self, model: Tree, gradients: Tree) -> tuple[Request, Write] | None:
        nodes, given = self._model.follow(model), self._gradients.follow(gradients)
        if nodes is None or given is None:
            return None
        arrays = self._model.pick_arrays(nodes)
        request = Request(
            paths=self._paths,
            gradients=self._pick_gradients(given),
            parameters=self._pick_parameters(arrays),
            tags=[None] * len(self._paths),
            model=replace(self._index, arrays=arrays),
            structure=self._structure,
        )
        return request, partial(_write, self._pick_holders(nodes), self._keys)


def _write(holders: list[Any], keys: list[Any], arrays: Sequence[mx.array]) -> None:
    for holder, key, array in zip(holders, keys, arrays):
        holder[key] = array
