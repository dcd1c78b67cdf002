"""A model's weights, frozen sets, tags and other values, taken out as data and put back."""

import copy
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx.nn.layers.normalization import BatchNorm

from mlx_optim.errors import CheckpointError, suggest
from mlx_optim.quirks.private import frozen_names
from mlx_optim.storage.native import ModelState, ModuleMarks
from mlx_optim.storage.shards import Gatherer, ShardCutter
from mlx_optim.tree.model import TAGS, ModelIndex, Tag, children, unsharded_path
from mlx_optim.tree.paths import Path, Tree, dotted, insert, undotted

Write = Callable[[], None]
_MASKING = ("mask", "values")


def capture(model: Tree, index: ModelIndex, left_out: Collection[int]) -> ModelState:
    weights = enumerate(zip(index.paths, index.arrays))
    return ModelState(
        weights={path: array for position, (path, array) in weights if position not in left_out},
        left_out=[index.paths[position] for position in sorted(left_out)],
        modules={
            path: ModuleMarks(sorted(frozen_names(module)), module.get(TAGS, {}))
            for path, module in index.modules.items()
            if frozen_names(module) or module.get(TAGS)
        },
        values=_host_values(model),
    )


def gathered(state: ModelState, index: ModelIndex, gatherer: Gatherer) -> ModelState:
    """Convert a sharded model's state to the state of the unsharded model."""
    modules = {
        unsharded_path(path, index): _with_tags(marks, path, gatherer.weight)
        for path, marks in state.modules.items()
    }
    left_out = list(map(gatherer.path, state.left_out))
    return ModelState(gatherer.weights(state.weights), left_out, modules, state.values)


def with_own_marks(state: ModelState, index: ModelIndex, cutter: ShardCutter) -> ModelState:
    """Reverse `gathered` for the modules' marks. The weights were already cut when read."""
    own = {unsharded_path(path, index): path for path in index.modules}
    modules = {
        own.get(path, path): _with_tags(marks, path, lambda at, x: cutter.weight(at, x)[1])
        for path, marks in state.modules.items()
    }
    return replace(state, modules=modules)


def _with_tags(marks: ModuleMarks, path: Path, move: Callable[[Path, Any], Any]) -> ModuleMarks:
    tags = {name: dict(tag) for name, tag in marks.tags.items()}
    for name, tag in tags.items():
        tag |= {key: move((*path, *undotted(name)), tag[key]) for key in _MASKING if key in tag}
    return ModuleMarks(marks.frozen, tags)


def omittable_frozen(index: ModelIndex, trained: Collection[str]) -> set[int]:
    """Return the frozen weights' positions, except once-trained ones and BatchNorm's."""
    owned = ((at, index.owners[at]) for at in index.frozen)
    statistics = {at for at, owner in owned if owner and isinstance(owner[0], BatchNorm)}
    return {at for at in index.frozen - statistics if dotted(index.paths[at]) not in trained}


def restoring(model: Tree, index: ModelIndex, state: ModelState) -> list[Write]:
    """Check that the state fits the model, and return the writes that restore it."""
    routes = index.routes()
    _check_paths(index.paths, [*state.weights, *state.left_out])
    positions, weights = [routes[path] for path in state.weights], list(state.weights.values())
    index.require_writable(positions)
    for position, saved in zip(positions, weights):
        _check_shape(dotted(index.paths[position]), saved, index.arrays[position])
    by_name = {dotted(path): index.arrays[position] for path, position in routes.items()}
    for path, marks in state.modules.items():
        if path not in index.modules:
            place = dotted(path) or "the model"
            raise CheckpointError(f"The file marks {place!r}, which is not an nn.Module here.")
        for local, tag in marks.tags.items():
            _check_tag(name := dotted((*path, local)), tag, by_name.get(name))
    marking = (partial(_mark, x, state.modules.get(path)) for path, x in index.modules.items())
    return [partial(index.write, positions, weights), *marking, *_value_writes(model, state.values)]


def _mark(module: Module, marks: ModuleMarks | None) -> None:
    frozen_names(module).clear()
    frozen_names(module).update(marks.frozen if marks else ())
    if marks and marks.tags:
        _assign_in_place(module.setdefault(TAGS, {}), marks.tags)
    else:
        module.pop(TAGS, None)


def _check_paths(own: list[Path], saved: list[Path]) -> None:
    own_set, saved_set = set(own), set(saved)
    missing = [dotted(path) for path in own if path not in saved_set]
    unknown = [dotted(path) for path in saved if path not in own_set]
    if unknown and unknown[0] in missing:
        raise CheckpointError(f"{unknown[0]!r} is nested differently in the file and the model.")
    if unknown:
        hint = f" {suggest(unknown[0], missing)}" if missing else ""
        raise CheckpointError(f"The file has {unknown[0]!r}, which the model lacks.{hint}")
    if missing:
        raise CheckpointError(f"The model has {missing[0]!r}, which the file lacks.")


def _check_shape(name: str, saved: mx.array, own: mx.array) -> None:
    if saved.shape != own.shape:
        raise CheckpointError(f"{name!r} has shape {saved.shape} in the file, not {own.shape}.")


def _check_tag(name: str, tag: Tag, parameter: mx.array | None) -> None:
    if parameter is None:
        raise CheckpointError(f"The file has a tag for {name!r}, which the model lacks.")
    if ("mask" in tag) != ("values" in tag) or tag.get("optimizer_id", 0) < 0:
        raise CheckpointError(f"The file's tag for {name!r} is damaged.")
    for key in tag.keys() & _MASKING:
        _check_shape(f"{name}.{key}", tag[key], parameter)
    if "mask" in tag and tag["mask"].dtype != mx.bool_:
        raise CheckpointError(f"The mask of {name!r} is not boolean.")


def _assign_in_place(target: dict[str, Any], source: dict[str, Any]) -> None:
    """Make `target` equal `source`, keeping key order: compiled steps match arrays by position."""
    for key in target.keys() - source.keys():
        del target[key]
    for key, value in source.items():
        if isinstance(value, dict):
            _assign_in_place(target.setdefault(key, {}), value)
        else:
            target[key] = value


def _host_values(model: Tree) -> dict[Path, Any]:
    """The JSON values of a dict or list model, and its NumPy arrays converted to MLX arrays."""
    values, lost = {}, []
    for path, (container, key) in _places(model, ()):
        if (array := _from_numpy(leaf := container[key])) is not None:
            values[path] = array
        elif _is_json(leaf):
            values[path] = copy.deepcopy(leaf)
        elif not callable(leaf):
            lost.append(f"{dotted(path)!r} ({type(leaf).__name__})")
    if lost:
        raise CheckpointError(
            f"A checkpoint cannot hold the model's {', '.join(lost)}. Leave such values out of the "
            "model that you pass, and save what must last in `extra` or a helper."
        )
    return values


def _value_writes(model: Tree, saved: Mapping[Path, Any]) -> list[Write]:
    """Values other than weights may come and go, so the model gains those that the file has."""
    places = dict(_places(model, ()))
    writes: list[Write] = []
    additions: list[Write] = []

    def add(node: Any, path: Path, value: Any) -> None:
        """Follow the path as far as the model has it, and plan to insert the rest."""
        for depth, part in enumerate(path):
            container = dict if isinstance(part, str) else list
            if isinstance(node, Module) or not isinstance(node, container):
                break
            keys = {str(key): key for key, _ in children(node)}
            key = keys.get(str(part), part)
            if str(part) in keys and node[key] is not None and depth < len(path) - 1:
                node = node[key]
                continue
            if str(part) in keys:
                writes.append(partial(node.__setitem__, key, {}))
            return additions.append(partial(insert, node, path[depth:], value))
        raise CheckpointError(f"The file has {dotted(path)!r}, for which the model has no place.")

    for path, value in saved.items():
        if path not in places:
            add(model, path, _like(None, value, dotted(path)))
            continue
        container, key = places[path]
        value = _like(container[key], value, dotted(path))
        if not isinstance(container, tuple):
            writes.append(partial(container.__setitem__, key, value))
            continue
        is_equal = container[key] == value
        if not (is_equal.all() if _is_numpy(is_equal) else is_equal):
            raise CheckpointError(f"{dotted(path)!r} is in a tuple, which cannot be changed.")
    reached = {path[:length] for path in saved for length in range(1, len(path) + 1)}
    new = [p for p, (node, key) in places.items() if p not in reached and _is_data(node[key])]
    if names := ", ".join(repr(dotted(path)) for path in new[:8]):
        warnings.warn(f"Not restored: the model's {names}, which the file lacks.", stacklevel=4)
    return writes + additions


def _places(node: Any, path: Path) -> Iterator[tuple[Path, tuple[Any, Any]]]:
    """Yield the path, container and key of each value that is not an MLX array.

    A list of plain values counts as one value, so that its length may change. Modules are skipped:
    as in MLX, their non-array attributes are configuration.
    """
    if isinstance(node, Module):
        return
    for key, child in children(node):
        here = (*path, str(key) if isinstance(node, dict) else key)
        if isinstance(child, dict) or (isinstance(child, list | tuple) and not _is_json(child)):
            yield from _places(child, here)
        elif not isinstance(child, mx.array):
            yield here, (node, key)


def _is_json(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_json, value))
    return value is None or type(value) in (bool, int, float, str)


def _is_data(value: Any) -> bool:
    return _is_numpy(value) or (_is_json(value) and value not in (None, [], ()))


def _is_numpy(value: Any) -> bool:
    return hasattr(value, "__array_interface__") and hasattr(value, "dtype")


def _from_numpy(value: Any) -> mx.array | None:
    """Copy a NumPy value to MLX. Return None for other values, and for dtypes that MLX lacks."""
    if not _is_numpy(value):
        return None
    dtype = getattr(mx, value.dtype.name.replace("bool", "bool_"), None)
    if not isinstance(dtype, mx.Dtype) or dtype.size != value.dtype.itemsize:
        return None
    with mx.stream(mx.cpu):
        return mx.array(import_module("numpy").array(value, value.dtype.name), dtype)


def _like(own: Any, saved: Any, name: str) -> Any:
    """Convert the saved value to the type that the model uses: tuple, list or NumPy."""
    if isinstance(saved, list):
        items = own if type(own) in (list, tuple) and len(own) == len(saved) else None
        values = [_like(items[i] if items else None, x, name) for i, x in enumerate(saved)]
        return tuple(values) if type(own) is tuple else values
    if not isinstance(saved, mx.array):
        return saved
    if _is_numpy(own):
        _check_shape(name, saved, own)
    numpy = import_module("numpy")
    array = numpy.array(saved)
    array = array.view(array.dtype.name)  # `int64`, where the buffer says `long long`
    return array if isinstance(own, numpy.ndarray) else array[()]
