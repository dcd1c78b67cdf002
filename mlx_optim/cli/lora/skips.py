"""Names the examples and the tensors behind a skipped update."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.utils import tree_flatten

from mlx_optim.cli.lora.batches import Batch
from mlx_optim.cli.lora.head import same_random_state
from mlx_optim.cli.lora.ranks import Ranks
from mlx_optim.kernels import global_norm
from mlx_optim.quirks.random import seed_for

_NAMED_TENSORS, _NAMED_ROWS = 3, 32


class MicroBatch(NamedTuple):
    """What is needed to recompute a micro-batch's gradients."""

    batch: Batch
    scale: mx.array | None
    random_key: mx.array
    loss: float


def replayed_cause(
    micro_batches: Sequence[MicroBatch], gradients_of: Callable[..., Any], ranks: Ranks
) -> str:
    """Explain a skipped update by recomputing its gradients, so that normal steps pay nothing."""
    nonfinite, names = [], dict[str, None]()
    with same_random_state():
        for each in micro_batches:
            mx.random.seed(seed_for(each.random_key))
            if found := _not_finite(gradients_of(each.scale, *each.batch.arrays)[1], ranks):
                nonfinite.append(each)
                names |= dict.fromkeys(found)
    return cause(nonfinite or micro_batches, list(names), ranks)


def cause(micro_batches: Sequence[MicroBatch], names: Sequence[str], ranks: Ranks) -> str:
    """Describe the examples and the tensors behind a skip.

    `names` are in the model's order. They are listed in reverse, as the backward pass reaches them.
    """
    suspects = [each for each in micro_batches if not math.isfinite(each.loss)] or micro_batches
    rows = sorted(set(_of_all_ranks([row for x in suspects for row in x.batch.rows], ranks)))
    examples = _listed([str(row + 1) for row in rows], _NAMED_ROWS)
    where = f"on example{'s' * (len(rows) > 1)} {examples} of the train set"
    if not names:
        return (
            f"{where}. The gradients were too large, or an earlier micro-batch's were not finite."
        )
    return f"{where}. The gradient was not finite for {_listed(names[::-1], _NAMED_TENSORS)}."


def _not_finite(gradients: Any, ranks: Ranks) -> list[str]:
    """Name the non-finite gradients. As in the guard, one whose norm overflows counts too."""
    named: dict[str, mx.array] = dict(tree_flatten(gradients))
    flags = mx.stack([~mx.isfinite(global_norm([x])) for x in named.values()]).astype(mx.int32)
    mx.eval(flags)
    counts: Any = ranks.total(flags).tolist()
    return [name for name, count in zip(named, counts) if count]


def _of_all_ranks(rows: list[int], ranks: Ranks) -> list[int]:
    own = ranks.group.rank()
    counts: Any = ranks.total(len(rows) * (mx.arange(ranks.size) == own)).tolist()
    placed = [0] * sum(counts[:own]) + rows + [0] * sum(counts[own + 1 :])
    return ranks.total(mx.array(placed, mx.int32)).tolist()  # type: ignore[return-value]


def _listed(items: Sequence[str], most: int) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if items[most:] else "")
