"""Which of a model's tensors are divided between the ranks of a group, and how."""

import math
import zlib
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import mlx.core as mx
from mlx.nn.layers import distributed as layers

from mlx_optim.errors import GradientError
from mlx_optim.quirks.private import fully_sharded_names
from mlx_optim.tree.model import (
    BY_INPUT,
    BY_OUTPUT,
    SHARDS,
    ModelIndex,
    index_model,
    unsharded_path,
)
from mlx_optim.tree.paths import Path, Tree, dotted

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Sharding:
    """Each rank has an equal shard of the tensor, along one axis."""

    shape: Shape
    """The shape of one shard."""
    axis: int
    segments: tuple[int, ...]
    """A shard's lengths along that axis: several if, say, fused Q, K and V are split separately."""
    rank: int
    ranks: int
    group: Any = field(compare=False)
    """None is the global group."""
    path: Path = field(default=(), compare=False)
    """The tensor's path in the unsharded model."""
    checksums: tuple[str, str] | None = field(default=None, compare=False)
    """Those of the whole tensor and of this rank's shard, when `shard_weights` cut it."""

    @classmethod
    def of(cls, shape: Shape, axis: int, group: Any, segments: tuple[int, ...] = ()) -> "Sharding":
        axis %= len(shape)
        return cls(shape, axis, segments or (shape[axis],), group.rank(), group.size(), group)

    def __deepcopy__(self, _: Any) -> "Sharding":
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"group": None}

    @property
    def whole_shape(self) -> Shape:
        return tuple(n * self.ranks if at == self.axis else n for at, n in enumerate(self.shape))

    def has_runs_of(self, length: int) -> bool:
        """Whether a shard's elements lie in the whole tensor in runs of a multiple of `length`."""
        return all(n * math.prod(self.shape[self.axis + 1 :]) % length == 0 for n in self.segments)

    def of_all_ranks(self, array: mx.array) -> mx.array:
        """Every rank's array, along a new first axis."""
        return mx.distributed.all_gather(array[None], group=self.group)

    def gather(self, shard: mx.array, shape: Shape | None = None) -> mx.array:
        """The whole tensor. Give `shape` for an array with one value per run of elements."""
        shard, axis = self._with_axis(shard, self.shape)
        stacked = mx.moveaxis(self.of_all_ranks(shard), 0, axis)
        parts = [part.flatten(axis, axis + 1) for part in self._segments_of(stacked, axis + 1)]
        return mx.concatenate(parts, axis).reshape(shape or self.whole_shape)

    def by_rank(self, whole: mx.array) -> mx.array:
        """Each rank's shard, along a new first axis."""
        whole, axis = self._with_axis(whole, self.whole_shape)
        parts = [mx.unflatten(x, axis, (self.ranks, -1)) for x in self._segments_of(whole, axis)]
        return mx.moveaxis(mx.concatenate(parts, axis + 1), axis, 0)

    def cut(self, whole: mx.array, shape: Shape | None = None) -> mx.array:
        """This rank's shard. It does not keep the whole tensor alive."""
        return mx.contiguous(self.by_rank(whole)[self.rank]).reshape(shape or self.shape)

    def _with_axis(self, array: mx.array, shape: Shape) -> tuple[mx.array, int]:
        """The array and the axis to divide. Only quantized blocks are flattened for it, since a
        stack of experts can have more elements than one axis may."""
        if array.shape == shape:
            return array, self.axis
        return array.reshape(math.prod(self.shape[: self.axis]), -1), 1

    def _segments_of(self, array: mx.array, axis: int) -> list[mx.array]:
        length = array.shape[axis]
        ends = [end * length // self.shape[self.axis] for end in accumulate(self.segments)]
        return list(mx.split(array, ends[:-1], axis)) if ends[1:] else [array]


Shardings = dict[Path, Sharding]


def shardings_of(index: ModelIndex) -> Shardings:
    """The shardings that MLX's sharded layers imply, and those that modules are marked with."""
    found: Shardings = {}
    for at, path in enumerate(index.paths if index.has_shards else ()):
        ways = [x for x in (_in_layer(index, at), _fully_sharded(index, at)) if x and x.ranks > 1]
        if len(ways) > 1:
            raise GradientError(f"{dotted(path)!r} is sharded twice, which is not supported.")
        if ways:
            found[path] = replace(ways[0], path=unsharded_path(path, index))
    if len({(sharding.rank, sharding.ranks) for sharding in found.values()}) > 1:
        raise GradientError("The model is sharded over several groups, which is not supported.")
    return found


def with_whole_arrays(index: ModelIndex) -> ModelIndex:
    """The index that selectors see. Shards are gathered lazily, so their shapes cost nothing."""
    found = shardings_of(index)
    arrays = [found[p].gather(x) if p in found else x for p, x in zip(index.paths, index.arrays)]
    return replace(index, arrays=arrays)


def checksum(array: mx.array) -> str:
    mx.eval(array := mx.contiguous(array))
    buffer: Any = array
    return f"{zlib.crc32(buffer) if array.size else 0:08x}"


def weight_facts(model: Tree) -> dict[str, str | None]:
    """What all ranks' weights must have in common, with None for what this rank cannot tell."""
    index, facts = index_model(model), dict[str, str | None]()
    shardings = shardings_of(index)
    for at, (path, array) in enumerate(zip(index.paths, index.arrays)):
        use = "frozen" if at in index.frozen else "trainable"
        facts[dotted(path)] = f"{use} {str(array.dtype).rpartition('.')[2]} {array.shape}"
        if str(path[-1]).startswith("running_"):  # BatchNorm's follow each rank's own batches
            continue
        value: str | None = checksum(array)
        if path in shardings:
            whole, shard = shardings[path].checksums or (None, None)
            value = whole if value == shard else None
        facts[f"the checksum of {dotted(path)}"] = value
    return facts


def _in_layer(index: ModelIndex, position: int) -> Sharding | None:
    module, name = index.owner(position) or (None, "")
    if module is not None and name in (marks := vars(module).get(SHARDS, {})):
        return marks[name]  # type: ignore[no-any-return]
    if isinstance(module, BY_OUTPUT) or (isinstance(module, BY_INPUT) and name != "bias"):
        axis = 0 if isinstance(module, BY_OUTPUT) else -1
        return Sharding.of(index.arrays[position].shape, axis, module.group)
    return None


def _fully_sharded(index: ModelIndex, position: int) -> Sharding | None:
    """The sharding from `fully_shard`, whose wrapper hides its group: assume the global one."""
    path = index.paths[position]
    for depth in range(len(path)):
        wrapper = index.modules.get(path[:depth])
        is_wrapper = isinstance(wrapper, layers.FullyShardedModule)
        if is_wrapper and dotted(path[depth + 1 :]) in fully_sharded_names(wrapper):
            return Sharding.of(index.arrays[position].shape, 0, mx.distributed.init())
    return None
