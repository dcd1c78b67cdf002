"""A run's log, which has one JSON record on each line."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlx_optim.storage.atomic import naming

Record = dict[str, Any]
"""A report has a `train_loss`, a validation a `val_loss`, and a change of settings `CHANGED`."""
CHANGED = "changed"


def line_of(record: Mapping[str, Any]) -> bytes:
    """Non-finite numbers become null, since JSON lacks them."""
    clean = {
        key: None if isinstance(x, float) and not math.isfinite(x) else x
        for key, x in record.items()
    }
    return f"{json.dumps(clean)}\n".encode()


def append(log: Path, record: Mapping[str, Any]) -> None:
    with naming(log), log.open("ab") as file:  # a buffered file finishes a short write, or raises
        file.write(line_of(record))


def read(log: Path) -> list[Record]:
    """Lines that are no records are skipped, such as one that a crash cut short."""
    values = []
    for line in log.read_bytes().splitlines() if log.exists() else ():
        with suppress(ValueError, RecursionError):
            values.append(json.loads(line))
    return list(filter(is_record, values))


def is_record(value: Any) -> bool:
    if not (isinstance(value, dict) and isinstance(value.get("iteration"), int)):
        return False
    changes = value.get(CHANGED, {})
    return (
        all(isinstance(value.get(key), int | float | None) for key in ("train_loss", "val_loss"))
        and isinstance(changes, dict)
        and all(isinstance(x, dict) and x.keys() == {"from", "to"} for x in changes.values())
    )
