"""The examples, and an order of batches that is mlx-lm's and can be resumed."""

import copy
import hashlib
import heapq
import io
import json
import warnings
from collections import deque
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mlx_lm.tuner import datasets

from mlx_optim.cli.lora.settings import Settings
from mlx_optim.errors import BuildError

_SPLITS = ("train", "valid", "test")
_COLUMNS = ("text_key", "chat_key", "prompt_key", "completion_key")
_MEASURED = 1000

Rows = dict[str, list[dict[str, Any]]]


def read_local(settings: Settings) -> Rows | None:
    """The rows of each split that the run needs, or None if the data is on the hub."""
    folder = Path(settings.data)
    if settings.hf_dataset or not folder.exists():
        if find_spec("datasets") is None:
            cause = "hf_dataset is set" if settings.hf_dataset else f"There is no folder {folder}"
            raise BuildError(f"{cause}, and a dataset on the hub needs `pip install datasets`.")
        return None
    if not folder.is_dir():
        raise BuildError(f"data must be the folder that holds train.jsonl, but {folder} is a file.")
    rows = {split: _read_rows(folder / f"{split}.jsonl") for split in _needed(settings)}
    for split, examples in rows.items():
        _check_count(f"{folder / split}.jsonl", split, len(examples), settings)
    return rows


def _needed(settings: Settings) -> list[str]:
    wanted = (settings.train, settings.train and settings.val_batches, settings.test)
    return [split for split, is_wanted in zip(_SPLITS, wanted) if is_wanted]


def _read_rows(path: Path) -> list[dict[str, Any]]:
    rows = []
    with path.open("rb") if path.exists() else io.BytesIO() as file:
        for number, line in enumerate(file, start=1):
            try:
                rows += [json.loads(line)] if line.strip() else []
            except ValueError as error:
                cause = getattr(error, "msg", error)
                raise BuildError(f"Line {number} of {path} is not JSON: {cause}.") from None
            if rows and not isinstance(rows[-1], dict):
                raise BuildError(f'Line {number} of {path} is not an object like {{"text": ...}}.')
    return rows


def _check_count(where: str, split: str, count: int, settings: Settings) -> None:
    if count == 0 and split != "valid":
        raise BuildError(f"{where} is missing or empty.")
    if 0 < count < settings.batch_size:
        raise BuildError(
            f"{where} has {count} examples, too few for a batch of {settings.batch_size}."
        )


def load_examples(settings: Settings, rows: Rows | None, tokenizer: Any) -> dict[str, "Examples"]:
    """The splits that the run needs, but for a validation set that does not exist."""
    try:
        if rows is None:
            splits = dict(zip(_SPLITS, datasets.load_dataset(copy.deepcopy(settings), tokenizer)))
        else:
            splits = {
                split: datasets.create_dataset(each, tokenizer, settings) if each else []
                for split, each in rows.items()
            }
    except ValueError as error:
        raise BuildError(f"Cannot use the data. {error}") from None
    for split in _needed(settings):
        _check_count(f"The {split} set", split, len(splits[split]), settings)
    return {
        split: Examples(splits[split], split, settings.max_seq_length)
        for split in _needed(settings)
        if len(splits[split])
    }


class Examples(datasets.CacheDataset):  # type: ignore[misc]
    """Tokenized as they are first used. A bad one is named, and long ones are reported once."""

    def __init__(self, dataset: Any, split: str, longest: int) -> None:
        super().__init__(dataset)
        self.is_skimming = False
        self.latest = deque[int](maxlen=0)
        """The indices that were last asked for."""
        self._split, self._longest, self._has_warned = split, longest, False
        columns = [getattr(dataset, name) for name in _COLUMNS if hasattr(dataset, name)]
        digest, sizes = hashlib.sha256(), []
        for index in range(len(dataset)):
            row = dataset[index]
            if missing := [column for column in columns if row.get(column) is None]:
                raise BuildError(f"Example {index + 1} of the {split} set has no {missing[0]!r}.")
            digest.update(json.dumps(row, sort_keys=True, default=str).encode())
            sizes.append(len(repr([row[column] for column in columns] or row).encode()))
        self.fingerprint = digest.hexdigest()
        self._largest = heapq.nlargest(_MEASURED, range(len(sizes)), key=sizes.__getitem__)

    def most_tokens(self) -> int:
        """Those of the longest example, as it is cut. Only the largest in bytes are tokenized."""
        most = 1
        for index in self._largest:
            with suppress(Exception):  # a bad example is named if the run comes to it
                most = max(most, len(super().__getitem__(index)[0]))
            if most >= self._longest:
                break
        return min(most, self._longest)

    def __getitem__(self, index: int) -> tuple[list[int], int]:
        self.latest.append(index)
        if self.is_skimming:
            return [0], 0
        try:
            tokens, prompt_length = super().__getitem__(index)
        except Exception as error:  # a chat template may raise anything
            raise BuildError(
                f"Example {index + 1} of the {self._split} set cannot be tokenized: {error}"
            ) from error
        if len(tokens) > self._longest and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"Example {index + 1} of the {self._split} set has {len(tokens)} tokens. It is cut "
                f"to max_seq_length, {self._longest}, and so is any other that is longer.",
                stacklevel=1,
            )
        return tokens[: self._longest], prompt_length
