"""Brings other ranks' state to rank 0 one piece at a time, as it writes them to a file."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import mlx.core as mx

from mlx_optim.distributed.collectives import BUCKET, Collectives
from mlx_optim.storage.snapshot import Remote, Snapshot

_DONE = (-1, -1)


class Fetcher:
    """Every rank must construct this together. Rank 0 then requests pieces; the others `serve`."""

    def __init__(self, snapshot: Snapshot, collectives: Collectives) -> None:
        """On rank 0, each part of the snapshot gains a `Remote` for every array that it lacks."""
        self._collectives, parts = collectives, snapshot.walk()
        rank = collectives.group.rank()
        contents = [
            (at, path, [(name, x.shape, str(x.dtype).split(".")[-1]) for name, x in slots.items()])
            for at, part in enumerate(parts)
            for path, slots in part.slots.items()
        ]
        self._arrays: list[tuple[int, mx.array]] = []
        """Each array's owning rank, with the array on that rank and lazy zeros on the others."""
        for owner, entries in enumerate(collectives.exchange(contents)[1:], start=1):
            for at, path, forms in entries:
                holder: Any = parts[at].slots if rank in (0, owner) else {}
                slots = holder.setdefault(tuple(path), {})
                for name, shape, dtype in forms:
                    array = slots[name] if rank == owner else mx.zeros(shape, getattr(mx, dtype))
                    if rank == 0:
                        pieces = partial(self._pieces, len(self._arrays))
                        slots[name] = Remote(array.shape, array.dtype, pieces)
                    self._arrays.append((owner, array))

    def serve(self) -> None:
        while (wanted := self._ask((0, 0))) != _DONE:
            self._send(*wanted)

    def finish(self) -> None:
        self._ask(_DONE)

    def _ask(self, wanted: tuple[int, int]) -> tuple[int, int]:
        number, start = self._collectives.broadcast(mx.array(wanted), source=0)
        return int(number), int(start)

    def _pieces(self, number: int) -> Iterator[mx.array]:
        rows, columns = _as_rows(self._arrays[number][1].shape)
        for start in range(0, max(rows, 1), max(BUCKET // columns, 1)):
            yield self._send(*self._ask((number, start)))

    def _send(self, number: int, start: int) -> mx.array:
        owner, array = self._arrays[number]
        rows, columns = _as_rows(array.shape)
        piece = array.reshape(rows, columns)[start : start + max(BUCKET // columns, 1)]
        return self._collectives.broadcast(piece, owner) if piece.size else piece


def _as_rows(shape: tuple[int, ...]) -> tuple[int, int]:
    """Return a 2-D shape, since a flattened array could exceed MLX's limit on an axis."""
    columns = shape[-1] if len(shape) > 1 and shape[-1] else 1
    return math.prod(shape) // columns, columns
