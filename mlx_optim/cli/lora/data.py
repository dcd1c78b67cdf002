"""Reads the rows of each split, from a folder or from the hub."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from mlx_optim.cli.lora.formats import Meaning, meaning_of
from mlx_optim.cli.lora.settings import Settings
from mlx_optim.cli.lora.values import ROW_KEYS
from mlx_optim.errors import BuildError
from mlx_optim.run import Ranks
from mlx_optim.storage.limits import check_nesting, too_deep

_HUB_SPLITS = {"train": "train[:80%]", "valid": "train[-10%:]", "test": None}
"""What `hf_dataset` reads for each split by default, as in mlx-lm."""
_SHOWN = 20
_LARGEST_ROW = 2_000_000
"""In bytes. That is about 500,000 tokens, and a tokenizer takes 200 bytes of memory for each."""


class Row(NamedTuple):
    where: str
    """Such as "line 3 of data/train.jsonl"."""
    keys: tuple[str, ...]
    read_keys: tuple[str, ...]
    meaning: Meaning


class Split:
    """The checked rows of the training, validation or test set."""

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.digest = hashlib.sha256()

    def add(self, where: str, row: Any, settings: Settings) -> None:
        check_nesting(row, where, BuildError)
        try:
            size = len(json.dumps(row, ensure_ascii=False, default=str).encode())
            if size > _LARGEST_ROW:
                raise BuildError(f"It has {size:,} bytes, and the limit is {_LARGEST_ROW:,}.")
            read_keys, meaning = meaning_of(row, settings)
        except UnicodeEncodeError as error:
            broken = error.object[error.start]
            raise BuildError(f"Cannot use {where}. It has half a character, {broken!a}.") from None
        except BuildError as error:
            raise BuildError(f"Cannot use {where}. {error}") from None
        self.rows.append(Row(where, tuple(row), read_keys, meaning))
        self.digest.update(json.dumps(row, sort_keys=True, default=str).encode())


def read(settings: Settings) -> dict[str, Split]:
    """Return the splits that the run needs. A missing validation set is left out."""
    is_needed = (settings.train, settings.train and settings.val_batches, settings.test)
    splits = {name: Split() for name, needed in zip(_HUB_SPLITS, is_needed) if needed}
    folder = Path(settings.data)
    is_local = folder.exists() and not settings.hf_dataset
    if is_local and not folder.is_dir():
        raise BuildError(f"data must be the folder that holds train.jsonl, but {folder} is a file.")
    if not is_local:
        cause = "hf_dataset is set" if settings.hf_dataset else f"There is no folder {folder}"
        if find_spec("datasets") is None:
            raise BuildError(f"{cause}, and a dataset on the hub needs `pip install datasets`.")
        Ranks().say(f"{cause}, so loading the data from the hub.")
    for name, split in splits.items():
        file = folder / f"{name}.jsonl"
        if not is_local:
            _read_from_hub(split, name, settings)
        elif file.exists():
            for where, row in rows_in(file):
                split.add(where, row, settings)
        where, count = str(file) if is_local else f"The {name} set", len(split.rows)
        lack = f"{where} is missing or empty"
        if alike := sorted({x.name for x in folder.glob(f"{name[:3]}*")} - {file.name}):
            lack += f" ({alike[0]} is not read)"
        if count == 0 and name != "valid":
            raise BuildError(f"{lack}.")
        if count == 0 and settings.early_stopping_patience:
            raise BuildError(f"{lack}, and early stopping needs it.")
        if count == 0:
            Ranks().say(f"{lack}, so there is no validation, and no best/.")
        if 0 < count < (size := settings.batch_size) and settings.batches == "mlx_lm":
            raise BuildError(f"{where} has {count} rows, too few for a batch of {size} in mlx-lm.")
    return {name: split for name, split in splits.items() if split.rows}


def rows_in(path: Path) -> Iterable[tuple[str, Any]]:
    """Return each row with its place, from an object on each line or from one array of objects."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BuildError(f"Line {line} of {path} is not UTF-8. Save the file as UTF-8.") from None
    if text.lstrip().startswith("["):
        items = _parsed(text, f"{path}, which starts as one array and not with an object,")
        return ((f"item {number} of {path}", item) for number, item in enumerate(items, start=1))
    lines = ((f"line {number} of {path}", x) for number, x in enumerate(text.split("\n"), start=1))
    return ((where, _parsed(line, where)) for where, line in lines if line.strip())


def _parsed(source: str, where: str) -> Any:
    try:
        return json.loads(source)
    except RecursionError:
        raise too_deep(where, BuildError) from None
    except json.JSONDecodeError as error:
        near = source[max(error.pos - _SHOWN, 0) : error.pos + _SHOWN].strip()
        line = f" on line {error.lineno}" if "\n" in source else ""
        raise BuildError(
            f"Cannot read {where} as JSON: {error.msg}{line}, near {near!r}. The file must be "
            "UTF-8, with one whole object on each line."
        ) from None
    except ValueError as error:  # a number with thousands of digits
        raise BuildError(f"Cannot read {where} as JSON: {error}.") from None


def _read_from_hub(split: Split, name: str, settings: Settings) -> None:
    load = import_module("datasets").load_dataset
    sources = settings.hf_dataset or [{"path": settings.data}]
    for index, source in enumerate(sources):
        path, part = source["path"], source.get(f"{name}_split", _HUB_SPLITS[name])
        try:
            if settings.hf_dataset:
                rows = load(path, split=part, **source.get("config", {})) if part else ()
            else:
                found = load(path)
                rows = found.get(name, found.get("validation", ()) if name == "valid" else ())
        except (OSError, ValueError) as error:
            raise BuildError(f"Cannot load the dataset {path}: {error}") from None
        keys = {key: check(key, source[key]) for key, check in ROW_KEYS.items() if key in source}
        own = replace(settings, **keys)
        # Saved fingerprints of several datasets include this key, which mlx-lm adds.
        tag = {"_dataset": index} if len(sources) > 1 else {}
        for number, row in enumerate(rows, start=1):
            split.add(f"row {number} of the {name} set of {path}", row | tag, own)
