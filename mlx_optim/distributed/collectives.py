"""A few large collectives in place of one for each tensor."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, zip_longest
from typing import Any

import mlx.core as mx

from mlx_optim.distributed.order import ORDER, catch_up
from mlx_optim.errors import GradientError
from mlx_optim.precision.residual import HALF
from mlx_optim.storage.limits import dump_json, parse_json

BUCKET = 1 << 24
_FEWEST_IN_A_BUCKET, _BUCKETS = 1 << 16, 128
_MARK = 0x6A736F6E
"""Tells the start of an exchange of JSON from the bytes of any other collective."""

Span = tuple[int, int, int]
"""An array's index, and the start and the end of some of its elements."""


def has_sum_scatter(group: mx.distributed.Group) -> bool:
    """JACCL and NCCL have it; the ring and MPI do not. All ranks must ask together."""
    try:
        mx.eval(mx.distributed.sum_scatter(mx.zeros(group.size()), group=group))
    except RuntimeError:
        return False
    return True


class Collectives:
    """Ranks build different graphs, so each collective is made to wait for the one before it.

    Args:
        is_traced: A transformation is tracing, so nothing can be evaluated.
        is_chained: Chain the collectives through `ORDER`. A trace must have captured `ORDER`.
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
        self.group, self._is_traced, self._is_chained = group, is_traced, is_chained
        self._previous = [ORDER["last"], *after] if is_chained else list(after)

    @classmethod
    def unchained(cls, group: mx.distributed.Group) -> "Collectives":
        """For a caller that orders its collectives among any others by itself."""
        return cls(group, is_traced=True, is_chained=False)

    def _run(self, collective: Any, array: mx.array) -> mx.array:
        ordered = mx.depends(array, self._previous) if self._previous else array
        self._wait_for([result := collective(ordered, group=self.group)])
        return result  # type: ignore[no-any-return]

    def _wait_for(self, arrays: list[mx.array]) -> None:
        """Make the next collective wait for these."""
        self._previous = arrays
        if self._is_chained:
            ORDER["last"] = mx.depends(mx.array(0), arrays)

    def agree(self, call: list[str], options: list[str]) -> mx.array | None:
        """Check that every rank is making this call. A trace gets the answer as an array."""
        own = mx.array([_digest(call), _digest(options)], mx.uint32)
        if self._is_traced:  # a trace may outlive the options, so compare only the call
            agreed = mx.all(self.of_all_ranks(own)[:, 0] == own[0])
            if self._is_chained:
                ORDER["agreed"] = ORDER["agreed"] & agreed
            return agreed
        rows: Any = self._wait(mx.distributed.all_gather, own[None]).tolist()
        if len({row[0] for row in rows}) > 1:
            raise GradientError(
                "The ranks must make the same calls with gradients for the same parameters, but "
                f"{self._difference(call)}. Pass zeros for one that a rank did not use."
            )
        if len({row[1] for row in rows}) > 1:
            raise GradientError(
                f"The ranks' optimizers must have the same options, but {self._difference(options)}"
                ". A scheduler needs one metric for all ranks."
            )
        return None

    def _difference(self, own: list[str]) -> str:
        """Name a line that only some ranks have."""
        every = self.exchange(own)
        odd = min(set().union(*every) - set(own).intersection(*every))
        return f"only ranks {[at for at, lines in enumerate(every) if odd in lines]} have {odd}"

    def _wait(self, collective: Any, array: mx.array) -> mx.array:
        """Run a collective and evaluate it now, since Metal times out waiting for a late rank."""
        mx.eval(result := self._run(collective, array))
        return result

    def total(self, values: mx.array) -> mx.array:
        return self._run(mx.distributed.all_sum, values)

    def of_all_ranks(self, array: mx.array) -> mx.array:
        return self._run(mx.distributed.all_gather, array[None])

    def _divisor(self, weight: mx.array | None) -> mx.array | int:
        """What this rank's term of a mean is divided by."""
        if weight is None:
            return self.group.size()
        return mx.where(weight == 0, mx.inf, self.total(weight) / weight)

    def average(self, arrays: Sequence[mx.array], weight: mx.array | None = None) -> list[mx.array]:
        """Each array's mean over the ranks. It is summed in float32."""
        divisor = self._divisor(weight)
        return self._in_buckets(arrays, [0] * len(arrays), lambda x: {0: self._mean(x[0], divisor)})

    def _mean(self, array: mx.array, divisor: mx.array | int) -> mx.array:
        # Per element and other rank, a float32 sum sends 8/ranks bytes, and a gather `itemsize`.
        if isinstance(divisor, int) and array.itemsize * self.group.size() < 8:
            return mx.sum(_mean_term(self.of_all_ranks(array), divisor), axis=0)
        return self.total(_mean_term(array, divisor))

    def average_for_owners(
        self,
        arrays: Sequence[mx.array],
        owners: Sequence[int],
        weight: mx.array | None,
        can_scatter: bool,
    ) -> list[mx.array]:
        """The means of the arrays that this rank owns. The others stay as they are."""
        rank, ranks = self.group.rank(), self.group.size()
        own = other = self._divisor(weight)
        if ranks == 2 and isinstance(own, mx.array):
            other = self.of_all_ranks(own)[1 - rank]

        def reduce(rows: list[mx.array]) -> dict[int, mx.array]:
            if ranks == 2:  # each sends only what the other owns
                received = self.of_all_ranks(_padded(rows)[1 - rank])[1 - rank]
                return {rank: _mean_term(_padded(rows)[rank], own) + _mean_term(received, other)}
            if can_scatter:
                parts = _mean_term(mx.concatenate(_padded(rows)), own)
                return {rank: self._run(mx.distributed.sum_scatter, parts)}
            return {rank: _separate(self._mean(mx.concatenate(rows), own), rows)[rank]}

        return self._in_buckets(arrays, owners, reduce, ranks)

    def own_mean(self, rows: mx.array, can_scatter: bool) -> mx.array:
        """This rank's row of the mean, summed in the rows' dtype, which halves what is sent."""
        rank, ranks = self.group.rank(), self.group.size()
        if ranks == 2:
            total = rows[rank] + self.of_all_ranks(rows[1 - rank])[1 - rank]
        elif can_scatter:
            total = self._run(mx.distributed.sum_scatter, rows)
        else:
            total = self.total(rows)[rank]
        self._wait_for([mean := mx.contiguous(total / ranks)])
        return mean

    def gather(self, arrays: Sequence[mx.array], owners: Sequence[int]) -> list[mx.array]:
        """Return the owner's copy of each array, on every rank."""
        rank = self.group.rank()

        def others(rows: list[mx.array]) -> dict[int, mx.array]:
            gathered = self.of_all_ranks(_padded(rows)[rank])
            return {other: gathered[other] for other in range(len(rows)) if other != rank}

        return self._in_buckets(arrays, owners, others, self.group.size())

    def _in_buckets(
        self,
        arrays: Sequence[mx.array],
        owners: Sequence[int],
        exchange: Callable[[list[mx.array]], dict[int, mx.array]],
        rows: int = 1,
    ) -> list[mx.array]:
        """`exchange` gets a row of each owner's elements, and returns new rows for some owners.

        The last arrays go first, as in the backward pass. Each result is copied out before the next
        exchange, so that each bucket can be freed by then.
        """
        results, parts = list(arrays), defaultdict[int, list[mx.array]](list)
        in_a_bucket = max(sum(x.size for x in arrays) // _BUCKETS, _FEWEST_IN_A_BUCKET)
        width = min(in_a_bucket, BUCKET) // rows
        for dtype in dict.fromkeys(array.dtype for array in arrays):
            alike = [i for i in reversed(range(len(arrays))) if arrays[i].dtype == dtype]
            shares = [[i for i in alike if owners[i] == row] for row in range(rows)]
            for bucket in zip_longest(*(_spans(arrays, x, width) for x in shares), fillvalue=[]):
                pieces = [[arrays[i].reshape(-1)[a:b] for i, a, b in spans] for spans in bucket]
                new = exchange([mx.concatenate(x) if x else mx.zeros(0, dtype) for x in pieces])
                copies = []
                for row, joined in new.items():
                    for (i, _, end), piece in zip(bucket[row], _separate(joined, pieces[row])):
                        piece = piece.astype(dtype) if dtype in HALF else piece
                        parts[i].append(piece := mx.contiguous(piece))
                        if end == arrays[i].size:
                            piece = mx.concatenate(parts.pop(i)).reshape(arrays[i].shape)
                            results[i] = piece
                        copies.append(piece)
                self._wait_for(self._previous + copies)
        return results

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's JSON value. This waits for them all."""
        text = dump_json({"value": value}, "what the ranks exchange", is_users=True).encode()
        heads: Any = self._wait(mx.distributed.all_gather, mx.array([[_MARK, len(text)]])).tolist()
        if any(mark != _MARK for mark, _ in heads):
            raise GradientError("The ranks must make the same calls, but another is elsewhere.")
        padded: Any = memoryview(text.ljust(max(length for _, length in heads)))
        rows: Any = self._wait(mx.distributed.all_gather, mx.array(padded)[None]).tolist()
        return [parse_json(bytes(row), "a rank's message")["value"] for row in rows]

    def broadcast(self, array: mx.array, source: int) -> mx.array:
        """The source's array, bit for bit. Elsewhere `array` gives only the shape and dtype."""
        raw = array.flatten().view(mx.uint8)
        sent = raw if self.group.rank() == source else mx.zeros_like(raw)
        return self._wait(mx.distributed.all_sum, sent).view(array.dtype).reshape(array.shape)


def _digest(lines: list[str]) -> int:
    return zlib.crc32(ascii(lines).encode())


def _mean_term(array: mx.array, divisor: mx.array | int) -> mx.array:
    """Return this rank's term of a mean, or 0 if it has no tokens and so a gradient of 0/0."""
    part = array.astype(mx.float32) / divisor
    return part if isinstance(divisor, int) else mx.where(divisor == mx.inf, 0.0, part)


def _padded(rows: list[mx.array]) -> list[mx.array]:
    width = max(row.size for row in rows)
    return [row if row.size == width else mx.pad(row, (0, width - row.size)) for row in rows]


def _spans(arrays: Sequence[mx.array], indices: Sequence[int], width: int) -> Iterator[list[Span]]:
    """The elements of these arrays, `width` at a time."""
    spans, room = list[Span](), width
    for index in indices:
        start, size = 0, arrays[index].size
        while start < size:
            end = min(size, start + room)
            spans.append((index, start, end))
            start, room = end, room - (end - start)
            if not room:
                yield spans
                spans, room = [], width
    if spans:
        yield spans


def _separate(joined: mx.array, like: Sequence[mx.array]) -> list[mx.array]:
    ends = accumulate(array.size for array in like)
    return [joined[end - a.size : end].reshape(a.shape) for a, end in zip(like, ends)]
