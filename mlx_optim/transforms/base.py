"""How built-in transforms and plain functions are called and chained."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, dataclass_transform

import mlx.core as mx

from mlx_optim.errors import BuildError, GradientError
from mlx_optim.options.checks import from_data
from mlx_optim.options.scalars import read
from mlx_optim.tree.paths import Path, Tree, dotted, flatten, nest, replace_leaves

Transform = Callable[[Tree], Tree]
"""Any function from a tree of gradients to one of the same structure."""

Transforms = Sequence[Transform | Mapping[str, Any]]
"""Transforms, or the same as data: `{"name": "clip_by_global_norm", "max_norm": 1.0}`."""

_BY_NAME: dict[str, Callable[..., Any]] = {
    "chain": lambda steps: chain(*check_transforms("steps", steps))
}


@dataclass(frozen=True)
class Context:
    """What a transform may need besides the gradients."""

    paths: Sequence[Path]
    parameters: Sequence[mx.array] | None
    step: mx.array
    key: mx.array | None

    def read(self, value: Any) -> mx.array:
        return read(value, self.step) if callable(value) else mx.array(value)


@dataclass_transform(frozen_default=True)
class Builtin(ABC):
    """A transform that works on flat lists, so that an optimizer need not build a tree for it.

    A subclass is a frozen dataclass of numbers or schedules, whose types carry their ranges.
    """

    def __init_subclass__(cls) -> None:
        dataclass(cls, frozen=True, init="__init__" not in vars(cls))
        _BY_NAME.setdefault(cls.__name__, cls)

    def __post_init__(self) -> None:
        for name, annotation in inspect.get_annotations(type(self)).items():
            (check,) = annotation.__metadata__
            vars(self)[name] = check(name, getattr(self, name))

    @abstractmethod
    def _apply(self, gradients: Sequence[mx.array], context: Context) -> list[mx.array]:
        """The new gradients, in float32 or in their own dtype."""

    def __call__(self, gradients: Tree, parameters: Tree = None, *, step: int = 0) -> Tree:
        """Transform a tree. Dtypes are kept, and noise comes from MLX's global random state."""
        leaves = flatten(gradients)
        chosen = floating(leaves)
        weights = None if parameters is None else _matching(parameters, chosen, "The parameters")
        context = Context(list(chosen), weights, mx.array(step, mx.int32), key=None)
        new = dict(zip(chosen, self._apply(list(chosen.values()), context)))
        return replace_leaves(
            gradients, (new[path].astype(old.dtype) if path in new else old for path, old in leaves)
        )


def floating(leaves: Iterable[tuple[Path, Any]]) -> dict[Path, mx.array]:
    chosen = {}
    for path, leaf in leaves:
        if leaf is None:
            continue
        if not isinstance(leaf, mx.array) or leaf.dtype == mx.complex64:
            raise GradientError(f"The gradient at {dotted(path)!r} is not a real MLX array.")
        if leaf.size and mx.issubdtype(leaf.dtype, mx.floating):
            chosen[path] = leaf
    return chosen


def _matching(tree: Tree, like: dict[Path, mx.array], what: str) -> list[mx.array]:
    exact = dict(flatten(tree))
    by_name = {dotted(path): leaf for path, leaf in exact.items()}
    found = []
    for path, expected in like.items():
        leaf = exact[path] if path in exact else by_name.get(dotted(path))
        if not isinstance(leaf, mx.array) or leaf.shape != expected.shape:
            got = f"shape {leaf.shape}" if isinstance(leaf, mx.array) else "no array"
            raise GradientError(
                f"{what} must have shape {expected.shape} at {dotted(path)!r}, and has {got}."
            )
        found.append(leaf)
    return found


def run(transform: Transform, gradients: Sequence[mx.array], context: Context) -> list[mx.array]:
    """Apply a built-in transform or a user's function to flat gradients."""
    if isinstance(transform, Builtin):
        return transform._apply(gradients, context)
    by_path = dict(zip(context.paths, gradients))
    result = transform(nest(by_path.items()))
    if isinstance(result, tuple):
        raise GradientError(f"{transform!r} returned a tuple. To clip, use clip_by_global_norm.")
    return _matching(result, by_path, f"The result of {transform!r}")


def steps_of(transforms: Iterable[Transform]) -> list[Transform]:
    """The transforms in order, with nested chains flattened."""
    return [
        step
        for transform in transforms
        for step in (steps_of(transform.steps) if isinstance(transform, chain) else [transform])
    ]


class chain(Builtin):
    """Apply transforms in order."""

    steps: tuple[Transform, ...]

    def __init__(self, *transforms: Transform | Mapping[str, Any]) -> None:
        object.__setattr__(self, "steps", check_transforms("chain", transforms))

    def _apply(self, gradients: Sequence[mx.array], context: Context) -> list[mx.array]:
        for step in self.steps:
            gradients = run(step, gradients, context)
        return list(gradients)


def check_transforms(name: str, value: Any) -> tuple[Transform, ...]:
    if not isinstance(value, list | tuple):
        value = [] if value is None else [value]
    transforms = tuple(from_data(name, x, _BY_NAME) if isinstance(x, Mapping) else x for x in value)
    for transform in transforms:
        if isinstance(transform, type):
            raise BuildError(f"{name} needs {transform.__name__}(...), with the parentheses.")
        if not callable(transform):
            raise BuildError(f"{name} takes functions of the gradients, not {transform!r}.")
    return transforms
