"""Builds a run's batches, in mlx-lm's order or by length, with a resumable position."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_optim.cli.lora.examples import Example, Examples
from mlx_optim.cli.lora.ranks import Ranks
from mlx_optim.cli.lora.settings import Settings, changed

_PADDED_TO = 32
_SAMPLED_BATCHES = 50
_SAVING_WORTH_A_NOTICE = 0.2
_BLANK = Example(np.zeros(2, np.int32), [], 2)
"""A filler example for a rank that has no row, since every rank must take every step."""


class Batch(NamedTuple):
    """This rank's part of one batch."""

    arrays: tuple[mx.array, ...]
    """The loss function's arguments after the model."""
    rows: list[int]
    """The index of each example in its split."""
    targets: int | None = None
    """The number of target tokens, or None unless batches are weighted by it."""


def padded_length(tokens: int, settings: Settings) -> int:
    """Return the padded length for a batch's longest example. Each new length costs a trace."""
    inputs = tokens if settings.batches == "mlx_lm" else max(tokens - 1, 1)
    return int(min(1 + _PADDED_TO * -(-inputs // _PADDED_TO), settings.max_seq_length))


def batch_of(
    examples: Examples, rows: list[int], settings: Settings, all_rows: Sequence[int] = ()
) -> Batch:
    """Build this rank's batch from `rows`.

    `all_rows` holds the rows of all ranks. With sharded weights it sets the batch's shape, since
    all ranks must run the same graph.
    """
    sizing_rows, count = rows, len(rows)
    if settings.shard_weights and all_rows:
        sizing_rows, count = list(all_rows), -(-len(all_rows) // mx.distributed.init().size())
    chosen = [examples[row] for row in rows] + [_BLANK] * (max(count, 1) - len(rows))
    width = padded_length(
        max((len(examples[row].tokens) for row in sizing_rows), default=2), settings
    )
    tokens = np.zeros((len(chosen), width), np.int32)
    spans = np.tile(np.array([1, 0], np.int32), (len(chosen), examples.most_spans))  # all empty
    for at, example in enumerate(chosen):
        tokens[at, : len(example.tokens)] = example.tokens
        spans[at, : 2 * len(example.spans)] = list(chain(*example.spans))
    targets = None if settings.batches == "mlx_lm" else sum(x.targets for x in chosen)
    return Batch((mx.array(tokens), mx.array(spans)), rows, targets)


def has_targets(examples: Examples, rows: list[int]) -> bool:
    return any(examples[row].spans for row in rows)


def shuffled_as_in_mlx_lm(rows: list[int], batch_size: int) -> list[list[int]]:
    batches = _full_batches(rows, batch_size)
    return [batches[at] for at in np.random.permutation(len(batches))]


def _full_batches(rows: list[int], size: int) -> list[list[int]]:
    return [rows[start : start + size] for start in range(0, len(rows) - size + 1, size)]


def _shuffled_by_length(rows: list[int], examples: Examples, settings: Settings) -> list[list[int]]:
    """Shuffle the rows into batches of similar length.

    Rows are assigned to updates first, so accumulation does not change which rows an update sees.
    Updates differ in size by at most one row, so that a few leftover rows do not get a whole step.
    """
    rows = [
        rows[at]
        for at in np.random.permutation(len(rows))
        if rows[at] not in examples.without_targets
    ]
    if not rows:
        return []
    rows.sort(key=lambda row: padded_length(examples.length(row), settings))
    steps = settings.grad_accumulation_steps
    updates = np.array_split(rows, -(-len(rows) // (settings.batch_size * steps)))
    order = np.random.permutation(len(updates))
    return [batch.tolist() for at in order for batch in np.array_split(updates[at], steps)]


class Batches:
    """A resumable stream of training batches.

    mlx-lm shuffles each epoch, and each validation, with NumPy's global generator. So the position
    in the data consists of that generator's state at the start of the epoch, the number of batches
    taken since, and the generator's current state. If a run resumes with another batch size or
    accumulation, the epoch's remaining rows are batched again.
    """

    def __init__(self, examples: Examples, settings: Settings, ranks: Ranks) -> None:
        self._examples, self._settings, self._ranks = examples, settings, ranks
        self._generator = self._at_start = _seeded(settings.seed)
        self._epoch: list[list[int]] = []
        self._taken = 0
        self._earlier: list[tuple[dict[str, int], int]] = []
        """This epoch's earlier `_sizes()`, each with the number of batches taken with them."""
        if settings.batches == "mlx_lm" and (
            waste := list(_inefficiencies(examples, settings, ranks))
        ):
            ranks.say(
                f"In mlx-lm's batches, {' and '.join(waste)}. "
                "For a new run, try --batches by_length."
            )

    def take(self) -> Batch:
        rows, size = self._next_rows(), self._ranks.size
        if self._settings.batches != "mlx_lm":
            return batch_of(self._examples, rows[self._ranks.rank :: size], self._settings, rows)
        while not has_targets(self._examples, rows):
            rows = self._next_rows()
        # Ranks have equal weight here, so a rank without targets repeats another rank's rows.
        parts = (rows[(self._ranks.rank + ahead) % size :: size] for ahead in range(size))
        part = next(part for part in parts if has_targets(self._examples, part))
        return batch_of(self._examples, part, self._settings, rows)

    def _next_rows(self) -> list[int]:
        if self._taken >= len(self._epoch):
            self._at_start, self._taken, self._earlier = self._generator, 0, []
            with self.using_generator():
                self._epoch = self._laid_out(self._examples.order, self._settings)
        self._taken += 1
        return self._epoch[self._taken - 1]

    def _laid_out(self, rows: list[int], settings: Settings) -> list[list[int]]:
        if settings.batches == "mlx_lm":
            return shuffled_as_in_mlx_lm(rows, settings.batch_size)
        return _shuffled_by_length(rows, self._examples, settings)

    @contextmanager
    def using_generator(self, advance: bool = True) -> Iterator[None]:
        """Set NumPy's global generator to the run's state. Keep the new state only if `advance`."""
        _set_generator(self._generator)
        yield
        if advance:
            self._generator = _get_generator()

    def _sizes(self) -> dict[str, int]:
        """The settings that the layout of an epoch depends on."""
        names = ["batch_size"] + ["grad_accumulation_steps"] * (self._settings.batches != "mlx_lm")
        return {name: getattr(self._settings, name) for name in names}

    def state_dict(self) -> dict[str, Any]:
        place = {"taken": self._taken, "at_start": self._at_start, "now": self._generator}
        return place | {"sizes": self._sizes(), "earlier": self._earlier}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._at_start, self._generator = state["at_start"], state["now"]
        self._earlier, self._taken = list(state.get("earlier", ())), state["taken"]
        if self._taken and (sizes := state.get("sizes", self._sizes())) != self._sizes():
            self._earlier, self._taken = [*self._earlier, (sizes, self._taken)], 0
        self._epoch = []
        if self._taken or self._earlier:
            _set_generator(self._at_start)
            rows = self._examples.order
            for sizes, taken in self._earlier:
                seen = set(chain(*self._laid_out(rows, changed(self._settings, **sizes))[:taken]))
                rows = [row for row in rows if row not in seen]
            self._epoch = self._laid_out(rows, self._settings)


def _inefficiencies(examples: Examples, settings: Settings, ranks: Ranks) -> Iterator[str]:
    if left_out := len(examples) % settings.batch_size:
        yield f"every epoch leaves out the same {left_out} of the {len(examples):,} examples"
    batches = _full_batches(examples.order, settings.batch_size)
    sample = batches[:: -(-len(batches) // _SAMPLED_BATCHES)]
    lengths = [
        examples.length(row)
        for batch in sample
        for rank in range(ranks.size)
        for row in batch[rank :: ranks.size]
    ]

    def padded(lengths: Sequence[int]) -> int:
        parts = _full_batches(list(lengths), settings.batch_size // ranks.size)
        return sum(len(part) * padded_length(max(part), settings) for part in parts)

    if padded(sorted(lengths)) < (1 - _SAVING_WORTH_A_NOTICE) * padded(lengths):
        yield f"about {1 - sum(lengths) / padded(lengths):.0%} of the tokens are padding"


def _seeded(seed: int) -> list[Any]:
    np.random.seed(seed)
    return _get_generator()


def _get_generator() -> list[Any]:
    name, key, *rest = np.random.get_state()
    return [name, np.asarray(key).tolist(), *rest]


def _set_generator(generator: list[Any]) -> None:
    np.random.set_state(tuple(generator))
