"""Reads the command line and its YAML file."""

import argparse
import os
from collections.abc import Sequence
from textwrap import shorten
from typing import Any

from mlx_lm.lora import build_parser

from mlx_optim.cli import lora
from mlx_optim.cli.lora import documents, keys, run_config
from mlx_optim.cli.lora.ignored import without_ignored
from mlx_optim.cli.lora.keys import KEYS
from mlx_optim.errors import BuildError, suggest
from mlx_optim.options import checks

_NESTED = ("optimizer_config", "lr_schedule", "lr_scheduler_kwargs", "lora_parameters")
_PATHS = ("model", "data", "adapter_path", "resume_adapter_file")
_LONGEST_MESSAGE = 600


def given_by(words: Sequence[str]) -> dict[str, Any]:
    """The checked values that the command line and its YAML file give."""
    parsed, unknown = _parser().parse_known_args(words)
    if unknown:
        typed, known = unknown[0].partition("=")[0], map(_flag_of, KEYS)
        raise BuildError(f"There is no flag {typed!r}. {suggest(typed, known)}")
    flags = {name: value for name, value in vars(parsed).items() if value is not None}
    flags |= {
        name: documents.parsed(os.fsencode(flags[name]), _flag_of(name))
        for name in _NESTED
        if name in flags
    }
    given = keys.cleaned(flags)
    if "config" in given:
        in_file = _from_file(os.path.expanduser(given["config"]))
        for flag, opposite in (("resume", "overwrite"), ("overwrite", "resume")):
            if given.get(flag):
                in_file.pop(opposite, None)
        given = in_file | given
    return given | {name: os.path.expanduser(given[name]) for name in _PATHS if name in given}


def _flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mlx_optim lora",
        usage="%(prog)s --model NAME --data FOLDER --train [-c CONFIG] [OPTION ...]",
        description=lora.__doc__,
        parents=[build_parser()],
        conflict_handler="resolve",
    )
    parser.set_defaults(trust_remote_code=None)  # so that an absent flag cannot override the file
    # These abbreviate --train in mlx-lm, and --train-embeddings would make them ambiguous.
    parser.add_argument(
        "--tra", "--trai", dest="train", action="store_true", default=None, help=argparse.SUPPRESS
    )
    added = parser.add_argument_group("added or widened by mlx_optim")
    for name, key in KEYS.items():
        if key.help and key.check is checks.flag:
            added.add_argument(_flag_of(name), action=argparse.BooleanOptionalAction, help=key.help)
        elif key.help:
            added.add_argument(
                _flag_of(name), metavar="YAML" if name in _NESTED else "X", help=key.help
            )
    return parser


def _from_file(path: str) -> dict[str, Any]:
    with open(path, "rb") as file:
        document = documents.parsed(file.read(documents.MOST_BYTES + 1), path)
    try:
        config = keys.mapping("A config", {} if document is None else document)
        return keys.cleaned(without_ignored(run_config.for_new_run(config), path))
    except BuildError as error:
        raise BuildError(f"{path}: {shorten(str(error), _LONGEST_MESSAGE)}") from None
