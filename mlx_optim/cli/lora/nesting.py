"""Limits the depth of a config or a data row, so that recursion over it cannot overflow."""

from typing import Any

from mlx_optim.errors import BuildError

DEEPEST = 64


def too_deep(where: str) -> BuildError:
    return BuildError(f"{where} is nested more than {DEEPEST} levels deep.")


def check_nesting(value: Any, where: str) -> None:
    level = [value]
    for _ in range(DEEPEST + 1):
        if not (parents := [x for x in level if isinstance(x, dict | list)]):
            return
        level = [y for x in parents for y in (x.values() if isinstance(x, dict) else x)]
    raise too_deep(where)
