"""A few large collectives in place of one for each tensor."""

import json
from collections.abc import Iterator, Sequence
from itertools import accumulate, zip_longest
from typing import Any

import mlx.core as mx

_BUCKET = 1 << 24


class Collectives:
    """Each collective waits for the one before it.

    Ranks build different graphs, and MLX would otherwise be free to run their collectives in
    different orders.
    """

    def __init__(self, group: mx.distributed.Group, after: Sequence[mx.array] = ()) -> None:
        self.group = group
        self._previous = list(after)

    def _run(self, collective: Any, array: mx.array) -> mx.array:
        ordered = mx.depends(array, self._previous) if self._previous else array
        self._previous = [collective(ordered, group=self.group)]
        return self._previous[0]

    def _wait(self, collective: Any, array: mx.array) -> mx.array:
        """A rank may be long in coming, and Metal gives up on a command buffer that waits."""
        mx.eval(result := self._run(collective, array))
        return result

    def total(self, values: mx.array) -> mx.array:
        return self._run(mx.distributed.all_sum, values)

    def average(self, arrays: Sequence[mx.array]) -> list[mx.array]:
        """Each array's mean over the ranks, in float32."""
        averaged = []
        for bucket in _buckets(arrays, range(len(arrays))):
            members = [arrays[i] for i in bucket]
            joined = mx.concatenate(members, axis=None).astype(mx.float32)
            averaged += _separate(self.total(joined / self.group.size()), members)
        return averaged

    def gather(self, arrays: Sequence[mx.array], owners: Sequence[int]) -> list[mx.array]:
        """Each array as its owner has it."""
        gathered = list(arrays)
        for dtype in dict.fromkeys(array.dtype for array in arrays):
            alike = [i for i, array in enumerate(arrays) if array.dtype == dtype]
            shares = [[i for i in alike if owners[i] == rank] for rank in range(self.group.size())]
            for buckets in zip_longest(*(_buckets(arrays, s) for s in shares), fillvalue=[]):
                sizes = [sum(arrays[i].size for i in bucket) for bucket in buckets]
                rank, width = self.group.rank(), max(sizes)
                mine = [*(arrays[i] for i in buckets[rank]), mx.zeros(width - sizes[rank], dtype)]
                rows = self._run(mx.distributed.all_gather, mx.concatenate(mine, axis=None)[None])
                for row, bucket in zip(rows, buckets):
                    for i, array in zip(bucket, _separate(row, [arrays[i] for i in bucket])):
                        gathered[i] = array
        return gathered

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's JSON value. This waits for them all."""
        text = json.dumps(value).encode()
        lengths: Any = self._wait(mx.distributed.all_gather, mx.array([len(text)])).tolist()
        padded: Any = memoryview(text.ljust(max(lengths)))
        rows: Any = self._wait(mx.distributed.all_gather, mx.array(padded)[None]).tolist()
        return [json.loads(bytes(row)) for row in rows]

    def broadcast(self, arrays: Sequence[mx.array], source: int) -> list[mx.array]:
        """The source's arrays, bit for bit. Elsewhere `arrays` gives only the shapes and dtypes."""
        received = []
        for bucket in _buckets(arrays, range(len(arrays))):
            raw = [arrays[i].flatten().view(mx.uint8) for i in bucket]
            size = sum(piece.size for piece in raw)
            is_source = self.group.rank() == source
            sent = mx.concatenate(raw) if is_source else mx.zeros(size, mx.uint8)
            joined = self._wait(mx.distributed.all_sum, sent)
            for i, piece in zip(bucket, _separate(joined, raw)):
                # A copy, since a view as a wider dtype must start on an aligned address.
                received.append((piece + 0).view(arrays[i].dtype).reshape(arrays[i].shape))
        return received


def _buckets(arrays: Sequence[mx.array], indices: Sequence[int]) -> Iterator[list[int]]:
    bucket: list[int] = []
    size = 0
    for index in indices:
        if bucket and size + arrays[index].size > _BUCKET:
            yield bucket
            bucket, size = [], 0
        bucket.append(index)
        size += arrays[index].size
    if bucket:
        yield bucket


def _separate(joined: mx.array, like: Sequence[mx.array]) -> list[mx.array]:
    ends = accumulate(array.size for array in like)
    return [joined[end - a.size : end].reshape(a.shape) for a, end in zip(like, ends)]
