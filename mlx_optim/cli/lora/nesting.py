"""Limits on parsed YAML and JSON, so that whatever walks it later is quick and cannot overflow."""

from typing import Any

from mlx_optim.errors import BuildError

DEEPEST = 64


def too_deep(where: str) -> BuildError:
    return BuildError(f"{where} is nested more than {DEEPEST} levels deep.")


def check_nesting(value: Any, where: str, most_values: int | None = None) -> None:
    """A value counts each time that a YAML alias repeats it."""
    level, count = [value], 0
    for _ in range(DEEPEST + 1):
        parents = [x for x in level if isinstance(x, dict | list | tuple)]
        if not parents:
            return
        count += sum(map(len, parents))
        if most_values is not None and count > most_values:
            raise BuildError(f"{where} has more than {most_values:,} values, aliases written out.")
        level = [y for x in parents for y in (x.values() if isinstance(x, dict) else x)]
    raise too_deep(where)
