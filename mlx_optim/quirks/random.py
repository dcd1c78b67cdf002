"""Restores MLX's read-only random state by seeding: a seed's halves become the key's two words."""

from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx


def current_key() -> mx.array:
    return mx.random.state[0]  # type: ignore[index,no-any-return]


def seed_for(key: mx.array) -> int:
    """The seed that makes this the current key."""
    seed = int(key[0]) << 32 | int(key[1])
    if not mx.array_equal(mx.random.key(seed), key):
        raise RuntimeError("This MLX seeds in a new way, so its random state cannot be restored.")
    return seed


@contextmanager
def same_random_state() -> Iterator[None]:
    """Undo whatever the block draws or seeds."""
    seed = seed_for(current_key())
    try:
        yield
    finally:
        mx.random.seed(seed)
