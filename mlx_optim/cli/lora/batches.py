"""An order of batches that can be resumed."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx_lm.tuner.trainer import iterate_batches

from mlx_optim.cli.lora.data import Examples
from mlx_optim.cli.lora.ranks import Ranks
from mlx_optim.cli.lora.settings import Settings

_PADDED_TO = 32


class Batch(NamedTuple):
    """This rank's part of one batch."""

    arrays: tuple[mx.array, ...]
    """What the loss takes after the model."""
    rows: list[int]
    """The index of each example in its split."""
    targets: int | None = None
    """The tokens that it trains on, if batches are weighted by them."""


def padded_length(tokens: int, settings: Settings) -> int:
    """The length of mlx-lm's batch whose longest example has so many tokens."""
    return int(min(1 + _PADDED_TO * -(-tokens // _PADDED_TO), settings.max_seq_length))


class Batches:
    """mlx-lm shuffles each epoch, and each validation too, with NumPy's global generator.

    So a place in the data is that generator as the epoch began, the batches taken since, and the
    generator as it is now.
    """

    def __init__(self, examples: Examples, settings: Settings, ranks: Ranks) -> None:
        self._examples = examples
        examples.latest = deque(maxlen=settings.batch_size // ranks.size)
        self._arguments = (examples, settings.batch_size, settings.max_seq_length)
        self._group = ranks.group
        self._generator = _seeded(settings.seed)
        self._begin_epoch(self._generator)

    def _begin_epoch(self, generator: list[Any]) -> None:
        self._epoch = iterate_batches(*self._arguments, comm_group=self._group)
        self._at_start, self._taken = generator, 0

    def take(self) -> Batch:
        with self.drawing():
            if (batch := next(self._epoch, None)) is None:
                self._begin_epoch(self._generator)
                batch = next(self._epoch)
        self._taken += 1
        return Batch(batch, list(self._examples.latest))

    @contextmanager
    def drawing(self, counts: bool = True) -> Iterator[None]:
        """Lends the run's generator to NumPy. If the draws do not count, later ones repeat them."""
        _set_generator(self._generator)
        yield
        if counts:
            self._generator = _get_generator()

    def state_dict(self) -> dict[str, Any]:
        return {"taken": self._taken, "at_start": self._at_start, "now": self._generator}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._generator = state["at_start"]
        self._begin_epoch(self._generator)
        self._examples.is_skimming = True
        try:
            for _ in range(state["taken"]):
                self.take()
        finally:
            self._examples.is_skimming = False
        self._generator = state["now"]


def _seeded(seed: int) -> list[Any]:
    np.random.seed(seed)
    return _get_generator()


def _get_generator() -> list[Any]:
    name, key, *rest = np.random.get_state()
    return [name, np.asarray(key).tolist(), *rest]


def _set_generator(generator: list[Any]) -> None:
    np.random.set_state(tuple(generator))
