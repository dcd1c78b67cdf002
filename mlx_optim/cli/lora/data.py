"""Finds the splits that a run needs, in a folder or on the hub."""

import copy
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mlx_lm.tuner import datasets

from mlx_optim.cli.lora.examples import Examples
from mlx_optim.cli.lora.jsonl import Row, read_rows
from mlx_optim.cli.lora.ranks import Ranks
from mlx_optim.cli.lora.settings import Settings
from mlx_optim.errors import BuildError

_SPLITS = ("train", "valid", "test")

Rows = dict[str, list[Row]]


def read_local(settings: Settings) -> Rows | None:
    """The rows of each split that the run needs, or None if the data is on the hub."""
    folder = Path(settings.data)
    if settings.hf_dataset or not folder.exists():
        if find_spec("datasets") is None:
            cause = "hf_dataset is set" if settings.hf_dataset else f"There is no folder {folder}"
            raise BuildError(
                f"{cause}, and a dataset on the hub needs `pip install datasets`. For your own "
                "examples, give their folder with --data."
            )
        if not settings.hf_dataset:
            Ranks().say(f"There is no folder {folder}, so loading that dataset from the hub.")
        return None
    if not folder.is_dir():
        raise BuildError(f"data must be the folder that holds train.jsonl, but {folder} is a file.")
    rows = {split: read_rows(folder / f"{split}.jsonl") for split in _needed(settings)}
    for split, examples in rows.items():
        _check_count(f"{folder / split}.jsonl", split, len(examples), settings)
    return rows


def _needed(settings: Settings) -> list[str]:
    wanted = (settings.train, settings.train and settings.val_batches, settings.test)
    return [split for split, is_wanted in zip(_SPLITS, wanted) if is_wanted]


def _check_count(where: str, split: str, count: int, settings: Settings) -> None:
    if count == 0 and split != "valid":
        raise BuildError(f"{where} is missing or empty.")
    if 0 < count < settings.batch_size and settings.batches == "mlx_lm":
        raise BuildError(
            f"{where} has {count} examples, too few for a batch of {settings.batch_size}. "
            "Lower batch_size, or use --batches by_length."
        )


def load_examples(settings: Settings, rows: Rows | None, tokenizer: Any) -> dict[str, Examples]:
    """Return the splits that the run needs. A missing validation set is left out."""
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
    found = {x: Examples(splits[x], x, settings) for x in _needed(settings) if len(splits[x])}
    return {split: examples for split, examples in found.items() if examples.has_targets}
