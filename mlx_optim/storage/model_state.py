"""A model's weights, frozen sets and tags, taken out as plain data and put back in place."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import mlx.core as mx
from mlx.nn.layers.normalization import BatchNorm

from mlx_optim.errors import CheckpointError, suggest
from mlx_optim.quirks.private import frozen_names
from mlx_optim.storage.native import ModelState, ModuleMarks
from mlx_optim.storage.shards import Gatherer, ShardCutter
from mlx_optim.tree.model import TAGS, ModelIndex, Tag, unsharded_path
from mlx_optim.tree.paths import Path, dotted, undotted


def capture(index: ModelIndex, left_out: Collection[int]) -> ModelState:
    weights = enumerate(zip(index.paths, index.arrays))
    return ModelState(
        weights={path: array for position, (path, array) in weights if position not in left_out},
        left_out=[index.paths[position] for position in sorted(left_out)],
        modules={
            path: ModuleMarks(sorted(frozen_names(module)), module.get(TAGS, {}))
            for path, module in index.modules.items()
            if frozen_names(module) or module.get(TAGS)
        },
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
    tags = {
        name: {
            key: move((*path, *undotted(name)), x) if isinstance(x, mx.array) else x
            for key, x in tag.items()
        }
        for name, tag in marks.tags.items()
    }
    return ModuleMarks(marks.frozen, tags)


def omittable_frozen(index: ModelIndex, trained: Collection[str]) -> set[int]:
    """Return the frozen weights' positions, except once-trained ones and BatchNorm's."""
    return {
        position
        for position in index.frozen
        if dotted(index.paths[position]) not in trained
        and not isinstance((index.owners[position] or [None])[0], BatchNorm)
    }


class Restoration:
    """The constructor checks that the state fits the model, so that the call cannot fail."""

    def __init__(self, index: ModelIndex, state: ModelState) -> None:
        self._index, self._state, self._modules = index, state, index.modules
        routes = index.routes()
        _check_paths(index.paths, [*state.weights, *state.left_out])
        self._positions = [routes[path] for path in state.weights]
        index.require_writable(self._positions)
        for position, saved in zip(self._positions, state.weights.values()):
            _check_shape(dotted(index.paths[position]), saved, index.arrays[position])
        by_name = {dotted(path): index.arrays[position] for path, position in routes.items()}
        for path, marks in state.modules.items():
            if path not in self._modules:
                raise CheckpointError(
                    f"The file has frozen or tagged parameters in {dotted(path) or 'the model'!r}, "
                    "which is not an nn.Module here."
                )
            for local, tag in marks.tags.items():
                name = dotted((*path, local))
                _check_tag(name, tag, by_name.get(name))

    def __call__(self) -> None:
        self._index.write(self._positions, list(self._state.weights.values()))
        for path, module in self._modules.items():
            marks = self._state.modules.get(path, ModuleMarks([], {}))
            frozen_names(module).clear()
            frozen_names(module).update(marks.frozen)
            if marks.tags:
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
        raise CheckpointError(
            f"{name!r} has shape {saved.shape} in the file, but {own.shape} in the model."
        )


def _check_tag(name: str, tag: Tag, parameter: mx.array | None) -> None:
    if parameter is None:
        raise CheckpointError(f"The file has a tag for {name!r}, which the model lacks.")
    if ("mask" in tag) != ("values" in tag) or tag.get("optimizer_id", 0) < 0:
        raise CheckpointError(f"The file's tag for {name!r} is damaged.")
    for key in tag.keys() & {"mask", "values"}:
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
