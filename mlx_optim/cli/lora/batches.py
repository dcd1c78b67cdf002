"""Builds a run's batches, by length or in mlx-lm's order, with a resumable position."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_optim.cli.lora.examples import Example, Examples
from mlx_optim.cli.lora.settings import Settings
from mlx_optim.run import Batch, Ranks

_PADDED_TO = 32
_BLANK = Example(np.zeros(2, np.int32), [], 2)
"""A filler example for a rank that has no row, since every rank must take every step."""


def padded_length(tokens: int, settings: Settings) -> int:
    """Return the padded length for a batch's longest example. Each new length costs a trace."""
    inputs = tokens if settings.batches == "mlx_lm" else max(tokens - 1, 1)
    return int(min(1 + _PADDED_TO * -(-inputs // _PADDED_TO), settings.max_seq_length))


def _batch_of(examples: Examples, rows: list[int], of_all: list[int], settings: Settings) -> Batch:
    """With sharded weights the rows `of_all` ranks set the shape, as all must run one graph."""
    threshold, ranks = settings.clear_cache_threshold, mx.distributed.init().size()
    if threshold is not None and mx.get_cache_memory() > threshold:
        mx.clear_cache()
    sizing, count = rows, len(rows)
    if settings.shard_weights:
        sizing, count = of_all, -(-len(of_all) // ranks)
    chosen = [examples[row] for row in rows] + [_BLANK] * (max(count, 1) - len(rows))
    width = padded_length(max((len(examples[row].tokens) for row in sizing), default=2), settings)
    tokens = np.zeros((len(chosen), width), np.int32)
    spans = np.tile(np.array([1, 0], np.int32), (len(chosen), examples.most_spans))  # all empty
    for at, example in enumerate(chosen):
        tokens[at, : len(example.tokens)] = example.tokens
        spans[at, : 2 * len(example.spans)] = list(chain(*example.spans))

    def part(at: slice) -> Batch:
        targets = sum(example.targets for example in chosen[at])
        return Batch((mx.array(tokens[at]), mx.array(spans[at])), targets, rows[at])

    whole = replace(part(slice(None)), is_weighted=settings.batches != "mlx_lm")
    size = settings.micro_batch_size
    if size is None or size >= settings.batch_size // ranks:
        return whole
    # Even one part is summed in float32, since all ranks must exchange gradients of one dtype.
    parts = [part(slice(at, at + size)) for at in range(0, len(chosen), size)]
    return replace(whole, micro_batches=parts)


def held_out_batches(examples: Examples, most: int | None, settings: Settings) -> Iterator[Batch]:
    """Yield this rank's micro-batches, from at most `most` batches of a validation or a test."""
    size, ranks = settings.batch_size, Ranks()
    if settings.batches == "mlx_lm":
        batches = _shuffled(examples.order, examples, settings)
        batches = [rows for rows in batches if _has_targets(examples, rows)][:most]
    else:  # the same rows each time, so that one validation can be compared with the next
        shuffled = np.random.RandomState(settings.seed).permutation(len(examples)).tolist()
        rows = [row for row in shuffled if examples[row].spans]
        rows = sorted(rows[: most and most * size], key=lambda row: len(examples[row].tokens))
        batches = [rows[start : start + size] for start in range(0, len(rows), size)]
    for rows in batches:
        own = rows[ranks.rank :: ranks.size]
        if _has_targets(examples, own) or settings.shard_weights:  # others need our shards
            batch = _batch_of(examples, own, rows, settings)
            yield from batch.micro_batches or [batch]


def _has_targets(examples: Examples, rows: list[int]) -> bool:
    return any(examples[row].spans for row in rows)


def _full_batches(rows: list[int], size: int) -> list[list[int]]:
    return [rows[start : start + size] for start in range(0, len(rows) - size + 1, size)]


def _shuffled(rows: list[int], examples: Examples, settings: Settings) -> list[list[int]]:
    """Shuffle the rows into batches: mlx-lm's, or else of similar length.

    Rows are assigned to updates first, so accumulation does not change which rows an update sees.
    Updates differ in size by at most one row, so that a few leftover rows do not get a whole step.
    """
    if settings.batches == "mlx_lm":
        batches = _full_batches(rows, settings.batch_size)
        return [batches[at] for at in np.random.permutation(len(batches))]
    rows = [rows[at] for at in np.random.permutation(len(rows)) if examples[rows[at]].spans]
    if not rows:
        return []
    rows.sort(key=lambda row: padded_length(len(examples[row].tokens), settings))
    steps = settings.grad_accumulation_steps
    updates = np.array_split(rows, -(-len(rows) // (settings.batch_size * steps)))
    order = np.random.permutation(len(updates))
    return [batch.tolist() for at in order for batch in np.array_split(updates[at], steps)]


def iterations_per_epoch(examples: Examples, settings: Settings) -> int:
    size, steps = settings.batch_size, settings.grad_accumulation_steps
    if settings.batches == "mlx_lm":
        return sum(_has_targets(examples, rows) for rows in _full_batches(examples.order, size))
    return steps * -(-sum(bool(example.spans) for example in examples) // (size * steps))


class Batches:
    """A resumable stream of training batches.

    mlx-lm shuffles each epoch, and each validation, with NumPy's global generator. So the position
    in the data consists of that generator's state at the start of the epoch, the number of batches
    taken since, and the generator's current state. If a run resumes with another batch size or
    accumulation, the epoch's remaining rows are batched again.
    """

    def __init__(self, examples: Examples, settings: Settings, saved_size: int = 0) -> None:
        """`saved_size` is the batch size of a state that names none, as in layout 1."""
        self._examples, self._settings, self._saved_size = examples, settings, saved_size
        self._sizes = {"batch_size": settings.batch_size}
        """The settings that the layout of an epoch depends on."""
        if settings.batches != "mlx_lm":
            self._sizes["grad_accumulation_steps"] = settings.grad_accumulation_steps
        np.random.seed(settings.seed)
        self._generator = self._at_start = _generator_state()
        self._epoch: list[list[int]] = []
        self._taken = 0
        self._earlier: list[tuple[dict[str, Any], int]] = []
        """This epoch's earlier `_sizes`, each with the number of batches taken with them."""

    def __iter__(self) -> Iterator[Batch]:
        return iter(self.take, None)

    def take(self) -> Batch:
        examples, ranks, rows = self._examples, Ranks(), self._next_rows()
        own = rows[ranks.rank :: ranks.size]
        if self._settings.batches == "mlx_lm":
            while not _has_targets(examples, rows):
                rows = self._next_rows()
            # Ranks have equal weight here, so a rank without targets repeats another rank's rows.
            parts = [rows[rank :: ranks.size] for rank in range(ranks.size)]
            own = next(x for x in parts[ranks.rank :] + parts if _has_targets(examples, x))
        return _batch_of(examples, own, rows, self._settings)

    def _next_rows(self) -> list[int]:
        if self._taken >= len(self._epoch):
            self._at_start, self._taken, self._earlier = self._generator, 0, []
            with self.using_generator():
                self._epoch = _shuffled(self._examples.order, self._examples, self._settings)
        self._taken += 1
        return self._epoch[self._taken - 1]

    @contextmanager
    def using_generator(self, advance: bool = True) -> Iterator[None]:
        """Set NumPy's global generator to the run's state. Keep the new state only if `advance`."""
        np.random.set_state(tuple(self._generator))
        yield
        if advance:
            self._generator = _generator_state()

    def state_dict(self) -> dict[str, Any]:
        place = {"taken": self._taken, "at_start": self._at_start, "now": self._generator}
        return place | {"sizes": self._sizes, "earlier": self._earlier}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._at_start, self._generator = state["at_start"], state["now"]
        self._earlier, self._taken = list(state.get("earlier", ())), state["taken"]
        sizes = state.get("sizes", {"batch_size": self._saved_size})
        if self._taken and sizes != self._sizes:
            self._earlier, self._taken = [*self._earlier, (sizes, self._taken)], 0
        self._epoch = []
        if self._taken or self._earlier:
            np.random.set_state(tuple(self._at_start))
            rows = self._examples.order
            for sizes, taken in self._earlier:
                batches = _shuffled(rows, self._examples, replace(self._settings, **sizes))
                seen = set(chain(*batches[:taken]))
                rows = [row for row in rows if row not in seen]
            self._epoch = _shuffled(rows, self._examples, self._settings)


def _generator_state() -> list[Any]:
    name, key, *rest = np.random.get_state()
    return [name, np.asarray(key).tolist(), *rest]
