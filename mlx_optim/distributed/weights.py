"""Weights divided between the ranks, and gathered for one layer at a time (ZeRO stage 3)."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache
from itertools import count
from typing import Any, NoReturn, TypeVar

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx.utils import tree_flatten, tree_map

from mlx_optim.distributed.collectives import Collectives, has_sum_scatter
from mlx_optim.errors import BuildError, GradientError
from mlx_optim.quirks.tracing import after, is_transforming
from mlx_optim.training.cross_entropy import WHOLE_WEIGHTS
from mlx_optim.training.recompute import checkpointed
from mlx_optim.tree.model import SHARDS, ModelIndex, index_model
from mlx_optim.tree.paths import Path, dotted, pick
from mlx_optim.tree.shards import Sharding, checksum, shardings_of

Model = TypeVar("Model", bound=Module)

_UNIT = "_optim_unit"
_GATHERS = count()
_SMALL_TENSOR_RATIO = 50
"""A tensor over this many times smaller than its layer's largest is not worth sharding."""


def shard_weights(model: Model, group: mx.distributed.Group | None = None) -> Model:
    """Divide the model's weights between the ranks, in place, and so its gradients and state.

    Each layer gathers its weights when it is called, and is computed again in the backward pass,
    as under gradient checkpointing. Give each rank its own data: the gradients that come back are
    already the means over the ranks. Paths and classes' names stay as they are.

    A module inside a layer has its whole weights only during that layer's call.
    A lazily loaded model is read one tensor at a time. Add any adapters first.
    """
    group = mx.distributed.init() if group is None else group
    if group.size() > 1:
        divide(model, group, has_sum_scatter(group), is_eager=True)
    return model


def divide(model: Module, group: Any, can_scatter: bool, is_eager: bool = False) -> None:
    """Shard the model. If `is_eager`, evaluate each array before the next weight is read."""
    if not isinstance(model, Module):
        raise BuildError(f"shard_weights takes an nn.Module, not {type(model).__name__}.")
    if index_model(model).has_shards:
        raise BuildError("This model's weights are sharded already.")
    for module, is_layer, is_leaf in _units(model):
        index = index_model(module)
        owned = [at for at, owner in enumerate(index.owners) if is_leaf or owner[0] is module]  # type: ignore[index]
        vars(module)[_UNIT] = _Unit(pick(index.paths, owned), is_leaf, group, can_scatter)
        kind: Any = type(module)
        object.__setattr__(module, "__class__", _gathering(kind, is_layer))
        largest = max(index.arrays[at].size for at in owned)
        for at in owned:
            if is_leaf and index.arrays[at].size * _SMALL_TENSOR_RATIO >= largest:
                _shard(index, at, group, is_eager)
            if is_eager:
                mx.eval(index.arrays[at])


def _units(model: Module) -> list[tuple[Module, bool, bool]]:
    """List the modules that gather weights when called, as `(module, is_layer, is_leaf)`.

    These are the layers, which are the elements of lists, and each module outside the layers that
    has arrays of its own. A leaf contains no other such module.
    """
    index, units = index_model(model), list[tuple[Module, bool, bool]]()
    layers = [p for p, m in index.modules.items() if p and isinstance(p[-1], int) and callable(m)]
    owners, covered = {id(owner[0]) for owner in index.owners if owner}, list[Path]()
    for path, module in index.modules.items():
        is_layer = path in layers and bool(index_model(module).paths)
        if any(path[: len(x)] == x for x in covered) or not (is_layer or id(module) in owners):
            continue
        if not callable(module):
            raise BuildError(f"{dotted(path)!r} holds weights, but has no call to gather them for.")
        is_leaf = is_layer or not any(layer[: len(path)] == path for layer in layers)
        units.append((module, is_layer, is_leaf))
        covered += [path] if is_leaf else []
    return units


def _shard(index: ModelIndex, position: int, group: Any, is_eager: bool) -> None:
    (owner, name), array = index.owner(position), index.arrays[position]  # type: ignore[misc]
    axes = [at for at, length in enumerate(array.shape) if length % group.size() == 0]
    if array.ndim < 2 or not axes or not array.size or name in vars(owner).get(SHARDS, {}):
        return
    shape = tuple(n // group.size() if at == axes[0] else n for at, n in enumerate(array.shape))
    sharding = Sharding.of(shape, axes[0], group)
    shard = index.arrays[position] = sharding.cut(array)
    if is_eager:  # the last chance to see that this rank's copy is like the others'
        sharding = replace(sharding, checksums=(checksum(array), checksum(shard)))
    vars(owner).setdefault(SHARDS, {})[name] = sharding
    index.write([position], [shard])
    tag = index.tags.get(position, {})
    tag |= {key: sharding.cut(x) for key, x in tag.items() if isinstance(x, mx.array)}


@dataclass
class _Unit:
    """What one module gathers when it is called."""

    paths: list[Path]
    is_leaf: bool
    group: Any
    can_scatter: bool
    is_gathered: bool = False
    last_gather: int = -1

    def __deepcopy__(self, _: Any) -> "_Unit":
        return _Unit(self.paths, self.is_leaf, self.group, self.can_scatter)


@cache
def _gathering(base: type[Module], is_layer: bool) -> type[Module]:
    """Return a subclass whose calls gather the weights, as Python finds `__call__` on the class."""

    def method(name: str) -> Callable[..., Any]:
        def gathered(module: Module, *arguments: Any, **options: Any) -> Any:
            first = [x for x in arguments[:1] if isinstance(x, mx.array)]
            with whole_weights([module], *first) as first:
                return getattr(base, name)(module, *first, *arguments[len(first) :], **options)

        def call(module: Module, *arguments: Any, **options: Any) -> Any:
            if is_layer and is_transforming():
                return checkpointed(module, gathered, *arguments, **options)
            return gathered(module, *arguments, **options)

        return call

    def attribute(module: Module, name: str) -> Any:
        """A model may read a weight without calling its module, as in `self.positions.weight`."""
        is_weights = not name.startswith("_") and _holds_arrays(module.get(name))
        if not is_weights or vars(module)[_UNIT].is_gathered:
            return base.__getattr__(module, name)
        with whole_weights([module]):
            whole = tree_map(lambda leaf: leaf, module[name], is_leaf=Module.is_module)
        if isinstance(whole, dict):
            return _GatheredDict(whole)
        return _GatheredList(whole) if isinstance(whole, list) else whole

    members: dict[str, Any] = {n: method(n) for n in ("__call__", "as_linear") if hasattr(base, n)}
    members["__getattr__"] = attribute
    members[WHOLE_WEIGHTS] = lambda module, hidden: whole_weights([module], hidden)
    return type(base.__name__, (base,), members)


def _refuse_change(*_: Any, **__: Any) -> NoReturn:
    raise TypeError("This is a gathered copy of a sharded model's weights, so it cannot change.")


class _GatheredList(list[Any]):
    __setitem__ = __delitem__ = append = extend = insert = pop = clear = _refuse_change


class _GatheredDict(dict[str, Any]):
    __setitem__ = __delitem__ = update = setdefault = pop = clear = _refuse_change


def _holds_arrays(value: Any) -> bool:
    """Whether it is an array, or a list or dict with arrays that belong to no module inside."""
    leaves: Any = tree_flatten(value, is_leaf=Module.is_module)
    return any(isinstance(leaf, mx.array) for _, leaf in leaves)


@contextmanager
def whole_weights(modules: Sequence[Module], *inputs: mx.array) -> Iterator[list[mx.array]]:
    """Within this context, the modules that `shard_weights` divided have their whole weights.

    Continue the computation from the yielded `inputs`. Collectives run after those, and in the
    backward pass before their gradients, so all ranks run them in the same order even if their
    graphs differ.
    """
    with ExitStack() as stack:
        passed = list(inputs)
        for module in modules:
            if (unit := vars(module).get(_UNIT)) and not unit.is_gathered:
                passed = _gather(module, unit, passed, stack)
        yield passed


def modules_gathered_by(model: Module, run: Callable[[], object]) -> tuple[Module, ...]:
    """Return the modules that gather their weights during `run()`, in call order."""
    start = next(_GATHERS)
    run()
    turns = {vars(x)[_UNIT].last_gather: x for x in model.modules() if _UNIT in vars(x)}  # type: ignore[no-untyped-call]
    return tuple(turns[turn] for turn in sorted(turns) if turn > start)


def _gather(module: Module, unit: _Unit, inputs: list[mx.array], undo: ExitStack) -> list[mx.array]:
    index = index_model(module)
    routes, marks = index.routes(), shardings_of(index)
    has_more = unit.is_leaf and len(index.paths) > len(unit.paths)
    if has_more or any(path not in routes for path in unit.paths):
        raise GradientError(
            f"A {type(module).__name__} has other parameters than when shard_weights divided it. "
            "Add adapters, and quantize, before that."
        )
    shardings = {at: marks.get(path) for path in unit.paths for at in [routes[path]]}
    # An array that a caller has put in whole is left alone.
    shardings = {at: x for at, x in shardings.items() if not x or x.shape == index.arrays[at].shape}
    frozen = [at for at in shardings if at in index.frozen and shardings[at]]
    trained = [at for at in shardings if at not in index.frozen]
    whole = _gather_in_order([shardings[at] for at in frozen], pick(index.arrays, frozen), inputs)
    if trained:
        gather = _with_mean_gradients([shardings[at] for at in trained], unit, inputs + whole[-1:])
        # Only floating-point inputs have gradients to wait for. Token ids do not.
        is_floating = all(mx.issubdtype(x.dtype, mx.floating) for x in inputs)
        results = list(gather(*pick(index.arrays, trained), *(inputs if is_floating else ())))
        whole, inputs = whole + results[: len(trained)], results[len(trained) :] or inputs
    undo.callback(index.write, frozen + trained, pick(index.arrays, frozen + trained))
    undo.callback(setattr, unit, "is_gathered", False)
    index.write(frozen + trained, whole)
    unit.is_gathered, unit.last_gather = True, next(_GATHERS)
    return inputs


def _gather_in_order(
    shardings: Sequence[Sharding | None], arrays: Sequence[mx.array], earlier: list[mx.array]
) -> list[mx.array]:
    whole = []
    for sharding, array in zip(shardings, arrays):
        if sharding:
            earlier = [array := sharding.gather(after([array], earlier)[0] if earlier else array)]
        whole.append(array)
    return whole


def _with_mean_gradients(
    shardings: list[Sharding | None], unit: _Unit, earlier: list[mx.array]
) -> Callable[..., Any]:
    """Return a function that gathers shards and passes its other inputs through.

    Its backward pass averages the weights' gradients over the ranks.
    """
    size = len(shardings)

    @mx.custom_function
    def gather(*arrays: mx.array) -> list[mx.array]:
        return [*_gather_in_order(shardings, arrays[:size], earlier), *arrays[size:]]

    @gather.vjp
    def _(primals: Any, cotangents: Any, outputs: Any) -> list[mx.array]:
        collectives = Collectives.unchained(unit.group)
        means = list(cotangents[:size])
        for at in reversed(range(size)):
            if sharding := shardings[at]:
                rows = sharding.by_rank(means[at])
                means[at] = collectives.own_mean(rows, unit.can_scatter).reshape(sharding.shape)
        small = [at for at in range(size) if not shardings[at]]
        for at, mean in zip(small, collectives.average(pick(means, small))):
            means[at] = mean
        passed = list(cotangents[size:])
        return means + (after(passed, means) if passed else [])

    return gather
