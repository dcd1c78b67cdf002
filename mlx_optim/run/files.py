"""Numbered files, and copies that take no space."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from mlx_optim.storage.atomic import replacing


def numbered_file(folder: Path, iteration: int, name: str) -> Path:
    return folder / f"{iteration:07d}_{name}"


def numbered(folder: Path, name: str) -> dict[int, Path]:
    """The files that `numbered_file` names, by iteration."""
    files = sorted(folder.glob(f"{'[0-9]' * 7}*_{name}"))
    numbers = (file.name.removesuffix(f"_{name}") for file in files)
    return {int(number): file for number, file in zip(numbers, files) if number.isdecimal()}


def last_until(iteration: int, iterations: Iterable[int]) -> int | None:
    return max((at for at in iterations if at <= iteration), default=None)


def link(source: Path, target: Path) -> None:
    """Hard-link `source` to `target` atomically, or copy it where there are no links."""
    draft = target.with_name(".link.partial")
    try:
        draft.unlink(missing_ok=True)
        os.link(source.resolve(), draft)
    except OSError:  # some file systems have no links
        return copy(source, target)
    draft.replace(target)
    draft.unlink(missing_ok=True)  # the rename does nothing if both names link to one file


def copy(source: Path, target: Path) -> None:
    with source.open("rb") as original, replacing(target) as duplicate:
        shutil.copyfileobj(original, duplicate)
