"""A rule's scalar work, done once a step. It is the same graph on every path."""

from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

import mlx.core as mx

from mlx_optim.kernels.rule import Rule, Slots
from mlx_optim.options.values import Numbers, Values, Variant, pack
from mlx_optim.quirks.fusion import boundary
from mlx_optim.quirks.tracing import is_transforming
from mlx_optim.storage.snapshot import COUNT
from mlx_optim.tree.paths import flatten, replace_leaves


def coefficients(rule: type[Rule], variant: Variant, numbers: Numbers) -> Numbers:
    if is_transforming():  # `mx.export_function` cannot write a kernel that only constants feed
        return _compute(rule, variant, numbers)
    return _compiled(rule, variant)(numbers)  # type: ignore[arg-type]


def concluded(rule: type[Rule], variant: Variant, totals: Slots, numbers: Numbers) -> Numbers:
    return _finished(rule.conclude(totals, Values(variant, numbers)))


@lru_cache(maxsize=1024)
def _compiled(rule: type[Rule], variant: Variant) -> Callable[[Numbers], Numbers]:
    return mx.compile(partial(_compute, rule, variant))


def _compute(rule: type[Rule], variant: Variant, numbers: Numbers) -> Numbers:
    t = numbers[COUNT].astype(mx.float32)
    return _finished(rule.coefficients(t, Values(variant, numbers)))


def _finished(results: Mapping[str, Any]) -> Numbers:
    """Put a fusion boundary after each result, or MLX could recompute it for every element."""
    packed = {name: pack(value) for name, value in results.items()}
    leaves = (boundary(x) if isinstance(x, mx.array) else x for _, x in flatten(packed))
    return replace_leaves(packed, leaves)  # type: ignore[no-any-return]
