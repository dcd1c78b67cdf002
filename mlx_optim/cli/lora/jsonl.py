"""Reads the rows of one data file."""

import codecs
import json
from pathlib import Path
from typing import Any

from mlx_optim.cli.lora.nesting import check_nesting, too_deep
from mlx_optim.errors import BuildError

Row = dict[str, Any]

_SHOWN = 20


def read_rows(path: Path) -> list[Row]:
    """An object on each line, or one JSON array of objects. A missing file has no rows."""
    if not path.exists():
        return []
    with path.open("rb") as file:
        if file.peek().removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"["):
            where = f"{path}, which starts as one array and not with an object on each line,"
            items = enumerate(_parsed(file.read(), where), start=1)
            return [_row(item, f"Item {number} of {path}") for number, item in items]
        lines = ((f"Line {number} of {path}", x) for number, x in enumerate(file, start=1))
        return [_row(_parsed(line, where), where) for where, line in lines if line.strip()]


def _parsed(source: bytes, where: str) -> Any:
    try:
        return json.loads(source)
    except RecursionError:
        raise too_deep(where) from None
    except json.JSONDecodeError as error:
        if source.strip() == b"{":
            raise BuildError(f"{where} only opens an object. Put each on one line.") from None
        near = error.doc[max(error.pos - _SHOWN, 0) : error.pos + _SHOWN].strip()
        line = f" on line {error.lineno}" if b"\n" in source.strip() else ""
        raise BuildError(f"{where} is not JSON: {error.msg}{line}, near {near!r}.") from None
    except ValueError as error:
        raise BuildError(f"{where} is not JSON: {error}.") from None


def _row(value: Any, where: str) -> Row:
    if not isinstance(value, dict):
        raise BuildError(f'{where} is not an object like {{"text": ...}}.')
    check_nesting(value, where)
    return value
