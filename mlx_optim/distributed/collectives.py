"""A few large collectives in place of one for each tensor."""

import json
import warnings
import zlib
from collections.abc import Iterator, Sequence
from itertools import accumulate, zip_longest
from typing import Any

import mlx.core as mx

from mlx_optim.distributed.order import ORDER, catch_up
from mlx_optim.errors import GradientError

BUCKET = 1 << 24


class Collectives:
    """Ranks build different graphs, so each collective is made to wait for the one before it.

    Args:
        is_traced: A transformation is tracing, so nothing can be evaluated.
        is_chained: It may write to `ORDER`, which a trace must have captured for that.
    """

    def __init__(
        self,
        group: mx.distributed.Group,
        after: Sequence[mx.array] = (),
        *,
        is_traced: bool = False,
        is_chained: bool = True,
    ) -> None:
        if not is_traced:
            catch_up()
        self.group, self.is_traced, self._is_chained = group, is_traced, is_chained
        self._previous = [ORDER["last"], *after] if is_chained else list(after)

    def _run(self, collective: Any, array: mx.array) -> mx.array:
        ordered = mx.depends(array, self._previous) if self._previous else array
        self._previous = [collective(ordered, group=self.group)]
        if self._is_chained:
            ORDER["last"] = mx.depends(mx.array(0), self._previous)
        return self._previous[0]

    def agree(self, call: list[str], options: list[str]) -> mx.array | None:
        """Check that every rank is making this call. A trace gets the answer as an array."""
        own = mx.array([_digest(call), _digest(options)], mx.uint32)
        if self.is_traced:  # and may be older than the options
            agreed = mx.all(self._run(mx.distributed.all_gather, own[None])[:, 0] == own[0])
            if self._is_chained:
                ORDER["agreed"] = ORDER["agreed"] & agreed
            return agreed
        rows: Any = self._wait(mx.distributed.all_gather, own[None]).tolist()
        is_one_call = len({row[0] for row in rows}) == 1
        if is_one_call and len({row[1] for row in rows}) > 1:
            warnings.warn(
                "The ranks' optimizers have different options, so each tensor follows its owner's. "
                f"This rank has {', '.join(options)}. A scheduler needs one metric for all ranks.",
                stacklevel=2,
            )
        if not is_one_call:
            calls = self.exchange(call)
            odd = min(set().union(*calls) - set(call).intersection(*calls))
            ranks = [rank for rank, lines in enumerate(calls) if odd in lines]
            raise GradientError(
                f"The ranks must make the same calls with gradients for the same parameters, but "
                f"only ranks {ranks} have {odd}. Pass zeros for one that a rank did not use."
            )
        return None

    def _wait(self, collective: Any, array: mx.array) -> mx.array:
        """A rank may be long in coming, and Metal gives up on a command buffer that waits."""
        mx.eval(result := self._run(collective, array))
        return result

    def total(self, values: mx.array) -> mx.array:
        return self._run(mx.distributed.all_sum, values)

    def _divisor(self, weight: mx.array | None) -> mx.array | int:
        """What this rank's term of a mean is divided by."""
        if weight is None:
            return self.group.size()
        return mx.where(weight == 0, mx.inf, self.total(weight) / weight)

    def average(self, arrays: Sequence[mx.array], weight: mx.array | None = None) -> list[mx.array]:
        """Each array's mean over the ranks, in float32."""
        averaged, divisor, ranks = [], self._divisor(weight), self.group.size()
        for bucket in _buckets(arrays, range(len(arrays))):
            members = [arrays[i] for i in bucket]
            joined = mx.concatenate(members, axis=None)
            # A sum in float32 sends 8/ranks bytes to each other rank, and a gather the item's size.
            if weight is None and joined.itemsize * ranks < 8:
                mean = mx.sum(
                    _part(self._run(mx.distributed.all_gather, joined[None]), divisor), axis=0
                )
            else:
                mean = self.total(_part(joined, divisor))
            averaged += _separate(mean, members)
        return averaged

    def average_for_owners(
        self, arrays: Sequence[mx.array], owners: Sequence[int], weight: mx.array | None
    ) -> list[mx.array]:
        """For two ranks: each sends only what the other owns, and has the means of its own."""
        own = other = self._divisor(weight)
        if isinstance(own, mx.array):
            other = self._run(mx.distributed.all_gather, own[None])[1 - self.group.rank()]
        theirs = self.gather(arrays, [1 - owner for owner in owners])
        return [
            _part(mine, own) + _part(sent, other) if owner == self.group.rank() else mine
            for mine, sent, owner in zip(arrays, theirs, owners)
        ]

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


def _digest(lines: list[str]) -> int:
    return zlib.crc32(ascii(lines).encode())


def _part(array: mx.array, divisor: mx.array | int) -> mx.array:
    """A rank with no tokens has no part in a mean, and a gradient of 0/0."""
    part = array.astype(mx.float32) / divisor
    return part if isinstance(divisor, int) else mx.where(divisor == mx.inf, 0.0, part)


def _buckets(arrays: Sequence[mx.array], indices: Sequence[int]) -> Iterator[list[int]]:
    bucket: list[int] = []
    size = 0
    for index in indices:
        if bucket and size + arrays[index].size > BUCKET:
            yield bucket
            bucket, size = [], 0
        bucket.append(index)
        size += arrays[index].size
    if bucket:
        yield bucket


def _separate(joined: mx.array, like: Sequence[mx.array]) -> list[mx.array]:
    ends = accumulate(array.size for array in like)
    return [joined[end - a.size : end].reshape(a.shape) for a, end in zip(like, ends)]
