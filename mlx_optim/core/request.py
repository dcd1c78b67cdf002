"""One update on its way through the optimizers: what is asked, and what is proposed."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import mlx.core as mx

from mlx_optim.errors import GradientError, suggest
from mlx_optim.models import Sites, Tag, require_training_weights
from mlx_optim.trees import Path, dotted

__all__: list[str] = []

Commit = Callable[[], None]
"""Writes results that are already computed. It cannot fail, and may be called twice."""

_FLOATING = frozenset((mx.float32, mx.bfloat16, mx.float16, mx.float64))


class Share(Protocol):
    """This process's part in an update that several processes divide between them."""

    def owns(self, path: Path) -> bool: ...

    def total(self, values: mx.array) -> mx.array: ...


@dataclass
class Request:
    """The parameters that have a gradient, in the model's order."""

    paths: list[Path]
    gradients: list[mx.array]
    parameters: list[mx.array]
    tags: list[Tag | None]
    model: Sites | None = None
    """The whole model, or None for `update_single`."""
    when: mx.array | None = None
    """A boolean on the device. If it is false, nothing may change."""
    share: Share | None = None

    def subset(self, positions: Sequence[int]) -> "Request":
        return replace(
            self,
            paths=[self.paths[i] for i in positions],
            gradients=[self.gradients[i] for i in positions],
            parameters=[self.parameters[i] for i in positions],
            tags=[self.tags[i] for i in positions],
        )


@dataclass
class Proposal:
    """New values, and the commits that will store them. Until those run nothing has changed."""

    parameters: list[mx.array]
    applied: mx.array | None = None
    """False on the device if the step is skipped; None if it cannot be."""
    commits: list[Commit] = field(default_factory=list)
    trailing: list[mx.array] = field(default_factory=list)
    """New state that no parameter is computed from."""
    residuals: dict[Path, tuple[mx.array, dict[str, mx.array]]] = field(default_factory=dict)
    """Each half-precision weight's new residual, and the slots that will hold it."""

    def residual(self, path: Path) -> mx.array | None:
        return self.residuals[path][0] if path in self.residuals else None

    def absorb(self, part: "Proposal", positions: Iterable[int]) -> None:
        """Take over the proposal for a subset of the parameters."""
        for position, parameter in zip(positions, part.parameters):
            self.parameters[position] = parameter
        self.commits += part.commits
        self.trailing += part.trailing
        self.residuals |= part.residuals


def commit(commits: Sequence[Commit]) -> None:
    """Run all the commits, even if Ctrl-C arrives among them."""
    done = 0
    try:
        for done in range(len(commits)):
            commits[done]()
    except KeyboardInterrupt:
        commit(commits[done:])
        raise


def locate(sites: Sites, leaves: Sequence[tuple[Path, Any]]) -> list[int | None]:
    """Each gradient's position in the model. Only a None gradient may have none."""
    routes = sites.routes()
    positions = [routes.get(path) for path, _ in leaves]
    if None in positions:
        by_name: dict[str, set[int]] = {}
        for path, position in routes.items():
            by_name.setdefault(dotted(path), set()).add(position)
        for index, (path, gradient) in enumerate(leaves):
            if positions[index] is None:
                positions[index] = _by_name(dotted(path), by_name, gradient is not None)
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
    sites: Sites, leaves: Sequence[tuple[Path, Any]], positions: Sequence[int | None]
) -> tuple[Request, list[int]]:
    """Check the gradients. Returns the request, and the positions of its parameters."""
    require_training_weights(sites)
    arrays, frozen = sites.arrays, sites.frozen
    summed: dict[int, mx.array] = {}
    for (path, gradient), position in zip(leaves, positions):
        if gradient is None or position is None or position in frozen:
            continue
        if not is_trainable(path, gradient, arrays[position]):
            continue
        if position in summed:
            if position not in sites.aliases.values():
                raise GradientError(f"There are two gradients for {dotted(path)!r}.")
            gradient = summed[position].astype(mx.float32) + gradient
        summed[position] = gradient
    order = sorted(summed)
    request = Request(
        paths=[sites.paths[position] for position in order],
        gradients=[summed[position] for position in order],
        parameters=[arrays[position] for position in order],
        tags=[sites.tags.get(position) for position in order],
        model=sites,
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
