"""The quintics `a·σ + b·σ³ + c·σ⁵` with which Muon pushes each singular value σ towards 1."""

import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

from mlx_optim.errors import BuildError
from mlx_optim.options import checks

Triple = tuple[float, float, float]

ORIGINAL = (3.4445, -4.775, 2.0315)

# The best five steps for singular values above 0.001 (Amsel et al. 2025, arXiv 2505.16932).
_POLAR_EXPRESS = (
    (8.156554525, -22.483292926, 15.878769915),
    (4.042929935, -2.808917466, 0.500017845),
    (3.891667802, -2.772484153, 0.506064818),
    (3.285753658, -2.368129493, 0.464490242),
    (2.346541326, -1.709782838, 0.423235512),
)
_NAME = checks.Choice(("polar_express",))


def _check(name: str, value: Any) -> str | Triple | tuple[Triple, ...]:
    if isinstance(value, str):
        if value.strip()[:1].isalpha():
            return _NAME(name, re.sub(r"[\s-]", "_", value.strip()))
        value = re.split(r"[\])]\s*,\s*[\[(]", value)
    rows = checks.list_of(lambda _, item: item)(name, value)
    if not rows or not all(map(_is_row, rows)):
        return _triple(name, rows)
    table = tuple(_triple(f"{name}[{index}]", row) for index, row in enumerate(rows))
    return table[0] if len(table) == 1 else table


def _is_row(item: Any) -> bool:
    if isinstance(item, str):
        return "," in item
    return isinstance(item, Iterable) and getattr(item, "ndim", 1) > 0


def _triple(name: str, value: Any) -> Triple:
    items = value.strip("()[], \n").split(",") if isinstance(value, str) else value
    numbers: Any = checks.list_of(checks.finite)(name, items)
    if len(numbers) != 3:
        raise BuildError(f"{name} must be 3 numbers (a, b, c), but is {value!r}.")
    return numbers  # type: ignore[no-any-return]


Coefficients = Annotated[
    Sequence[float] | Sequence[Sequence[float]] | Literal["polar_express"], _check
]


def is_table(coefficients: Any) -> bool:
    return isinstance(coefficients[0], tuple)


def for_each_step(coefficients: Any, steps: int) -> list[Triple]:
    """One triple per step. If the table is too short, its last triple repeats."""
    table: Any = _POLAR_EXPRESS if isinstance(coefficients, str) else coefficients
    table = table if is_table(table) else (table,)
    return [table[min(step, len(table) - 1)] for step in range(steps)]


def margin(coefficients: Any) -> float:
    """A safety factor on the norm: Polar Express diverges if a singular value is just over 1."""
    return 1.01 if isinstance(coefficients, str) else 1.0
