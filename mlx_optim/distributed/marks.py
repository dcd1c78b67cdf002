"""Marks a module as sharded, where MLX's own sharding functions do not record it."""

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import pairwise
from typing import Literal

import mlx.core as mx
from mlx.nn.layers.base import Module

from mlx_optim.errors import BuildError
from mlx_optim.options import checks
from mlx_optim.tree.model import SHARDS, index_model
from mlx_optim.tree.paths import dotted
from mlx_optim.tree.shards import Sharding


def mark_sharded(
    module: Module,
    sharding: Literal["all-to-sharded", "sharded-to-all"],
    *,
    segments: int | Sequence[float] = 1,
    group: mx.distributed.Group | None = None,
) -> None:
    """Say that MLX's `shard_inplace` or `shard_linear` has divided a module, with these arguments.

    This is needed because `shard_inplace` leaves no mark, and neither function records `segments`.
    """
    by_output = checks.Choice(("all-to-sharded", "sharded-to-all"))("sharding", sharding)[0] == "a"
    group, index = mx.distributed.init() if group is None else group, index_model(module)
    marks = []
    for at, (path, array) in enumerate(zip(index.paths, index.arrays)):
        is_bias = str(path[-1]).endswith("bias")
        if by_output or not is_bias:
            axis = max(array.ndim - 2, 0) if by_output and not is_bias else -1
            owner, name = index.owner(at)  # type: ignore[misc]
            # A quantized layer packs its inputs, so its arrays are shorter than its features.
            is_packed = not by_output and "scales" in owner
            length = owner.weight.shape[-1] * 32 // owner.bits if is_packed else array.shape[axis]
            lengths = [x * array.shape[axis] for x in _shares(segments, length * group.size())]
            if any(x <= 0 or x.denominator != 1 for x in lengths):
                raise BuildError(f"segments={segments} cannot have divided {dotted(path)!r}.")
            mark = Sharding.of(array.shape, axis, group, tuple(map(int, lengths)))
            marks.append((owner, name, mark))
    for owner, name, mark in marks:
        vars(owner).setdefault(SHARDS, {})[name] = mark


def _shares(segments: int | Sequence[float], length: int) -> list[Fraction]:
    """As in MLX, segments are a count, or boundaries as indices or as shares of the length."""
    if isinstance(segments, int):
        return [Fraction(1, checks.positive_count("segments", segments))] * segments
    ends = [x if isinstance(x, int) else math.floor(x * length) for x in segments]
    return [Fraction(end - start, length) for start, end in pairwise([0, *ends, length])]
