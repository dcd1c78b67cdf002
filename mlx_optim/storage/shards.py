"""Sharded runs use unsharded files: tensors are gathered to be written, and cut when read."""

import math
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx

from mlx_optim.errors import CheckpointError
from mlx_optim.precision.blocks import BLOCK, block_count
from mlx_optim.precision.slots import Shape, decode, is_packed, is_scale, is_shape_record, slot_of
from mlx_optim.storage.atomic import Location
from mlx_optim.storage.snapshot import Remote, Snapshot
from mlx_optim.tree.paths import Path, dotted
from mlx_optim.tree.shards import Sharding, Shardings

Entry = dict[str, mx.array]
Move = Callable[[mx.array, Shape], Any]

_NOTHING = -1
_SAMPLED, _MOST_DRIFT = 256, 0.05


def _moved(entry: Entry, sharding: Sharding, old: Shape, new: Shape, move: Move) -> Entry:
    """Convert a parameter's slots from shape `old` to `new`. Other arrays are left unchanged."""
    moved = dict(entry)
    for name in dict.fromkeys(map(slot_of, entry)):
        keys = [key for key in entry if slot_of(key) == name]
        if name in entry:
            # uint32 is a random key
            if entry[name].shape == old and entry[name].dtype != mx.uint32:
                moved[name] = move(entry[name], new)
        elif not any(is_scale(k) and entry[k].size == block_count(math.prod(old)) for k in keys):
            continue
        elif not sharding.has_runs_of(BLOCK):
            moved = {key: x for key, x in moved.items() if key not in keys}
            moved[name] = move(decode(entry, name, old), new)
        else:
            for key in keys:
                blocks = (block_count(math.prod(new)), *entry[key].shape[1:])
                shape = blocks if is_scale(key) or is_packed(key) else new
                is_record = is_shape_record(key)
                moved[key] = mx.array(new, mx.int32) if is_record else move(entry[key], shape)
    return moved


class ShardCutter:
    """Cuts this rank's shards from whole tensors. Tensors that are already shards are unchanged."""

    def __init__(self, shardings: Shardings) -> None:
        self._shardings = shardings
        self._paths = {dotted(sharding.path): path for path, sharding in shardings.items()}

    def weight(self, path: Path, array: mx.array) -> tuple[Path, mx.array]:
        sharding = self._shardings.get(path := self.path(path))
        if sharding and array.shape == sharding.whole_shape:
            mx.eval(array := sharding.cut(array))
        return path, array

    def entry(self, path: Path, entry: Entry) -> tuple[Path, Entry]:
        if sharding := self._shardings.get(path := self.path(path)):
            mx.eval(entry := _cut(entry, sharding))
        return path, entry

    def path(self, plain: Path) -> Path:
        return self._paths.get(dotted(plain), plain)

    def is_needed_for(self, snapshot: Snapshot) -> bool:
        for path, entry in (item for part in snapshot.walk() for item in part.slots.items()):
            if sharding := self._shardings.get(own := self.path(path)):
                is_whole = any(x is not entry.get(k) for k, x in _cut(entry, sharding).items())
                if is_whole or dotted(own) != dotted(path):
                    return True
        return False

    def snapshot(self, snapshot: Snapshot) -> Snapshot:
        slots = dict(self.entry(path, entry) for path, entry in snapshot.slots.items())
        return replace(snapshot, slots=slots, parts=list(map(self.snapshot, snapshot.parts)))


def _cut(entry: Entry, sharding: Sharding) -> Entry:
    return _moved(entry, sharding, sharding.whole_shape, sharding.shape, sharding.cut)


class Gatherer:
    """Replaces each shard with a `Remote`. Every rank must create one, for the same tensors."""

    def __init__(self, shardings: Shardings) -> None:
        self._shardings, self._any = shardings, next(iter(shardings.values()))
        self._gathers: list[Callable[[], mx.array]] = []
        self._shards: list[mx.array] = []

    def weights(self, weights: dict[Path, mx.array]) -> dict[Path, Any]:
        self._require_replicated({p: x for p, x in weights.items() if p not in self._shardings})
        return {self.path(path): self.weight(path, array) for path, array in weights.items()}

    def weight(self, path: Path, array: mx.array) -> mx.array | Remote:
        sharding = self._shardings.get(path)
        if sharding and array.shape == sharding.shape:
            return self._remote(sharding, array, sharding.whole_shape)
        return array

    def path(self, path: Path) -> Path:
        return self._shardings[path].path if path in self._shardings else path

    def snapshot(self, snapshot: Snapshot) -> Snapshot:
        slots = {}
        for path, entry in snapshot.slots.items():
            if each := self._shardings.get(path):
                remote = partial(self._remote, each)
                entry = _moved(entry, each, each.shape, each.whole_shape, remote)
            slots[self.path(path)] = entry
        return replace(snapshot, slots=slots, parts=list(map(self.snapshot, snapshot.parts)))

    @contextmanager
    def saving(self, location: Location) -> Iterator[bool]:
        """Yield whether this rank writes, which it does if no lower rank has the same path.

        The others serve their shards meanwhile. If one rank fails, they all do.
        """
        mx.eval(self._shards)
        names = self._of_all_ranks(zlib.crc32(os.fsencode(location)))
        has_failed = True
        try:
            yield names.index(names[self._any.rank]) == self._any.rank
            has_failed = False
        finally:
            while (number := max(self._of_all_ranks(_NOTHING))) != _NOTHING:
                mx.eval(self._gathers[number]())
            failures = self._of_all_ranks(has_failed)
        if any(failures):
            raise CheckpointError(f"Rank {failures.index(True)} could not write the file.")

    def _remote(self, sharding: Sharding, shard: mx.array, shape: Shape) -> Remote:
        self._shards.append(shard)
        self._gathers.append(partial(sharding.gather, shard, shape))
        return Remote(shape, shard.dtype, partial(self._fetch, len(self._gathers) - 1))

    def _fetch(self, number: int) -> Iterator[mx.array]:
        self._of_all_ranks(number)
        mx.eval(whole := self._gathers[number]())
        yield whole

    def _of_all_ranks(self, number: int) -> list[int]:
        with mx.stream(mx.cpu):  # a rank may be late, and Metal times out while waiting
            return self._any.of_all_ranks(mx.array(number, mx.int64)).tolist()  # type: ignore[return-value]

    def _require_replicated(self, weights: dict[Path, mx.array]) -> None:
        """Raise if unsharded weights differ between the ranks, since only one copy is saved.

        BatchNorm's running statistics may differ.
        """
        mx.eval(list(weights.values()))
        for path, weight in weights.items():
            if not str(path[-1]).startswith("running_") and weight.size:
                copies = self._any.of_all_ranks(weight.reshape(-1)[:_SAMPLED].astype(mx.float32))
                if mx.abs(copies - copies[0]).max() > _MOST_DRIFT * mx.abs(copies).max():
                    raise CheckpointError(
                        f"{dotted(path)!r} differs between the ranks, but is not known to be "
                        "sharded. If it is, say so with distributed.mark_sharded. If not, give all "
                        "ranks one seed, and average its gradient."
                    )
