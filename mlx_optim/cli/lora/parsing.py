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
from mlx_optim.cli.lora.keys import KEYS, flag_of
from mlx_optim.errors import BuildError, suggest
from mlx_optim.options import checks

_NESTED = ("optimizer_config", "lr_schedule", "lr_scheduler_kwargs", "lora_parameters")
_PATHS = ("model", "data", "adapter_path", "resume_adapter_file")
_LONGEST_MESSAGE = 600
_STARTS = ("resume", "resume_from", "overwrite")
_ABBREVIATIONS = {
    **dict.fromkeys(("--tra", "--trai"), "--train"),
    **dict.fromkeys(("--b", "--ba", "--bat", "--batc", "--batch"), "--batch-size"),
    "--a": "--adapter-path",
    "--resume-": "--resume-adapter-file",
    "--no-s": "--no-skip-nonfinite",
}
"""Abbreviations that mlx-lm or an earlier release took, and that newer flags make ambiguous."""


def given_by(words: Sequence[str]) -> dict[str, Any]:
    """The checked values that the command line and its YAML file give."""
    given = flags_in(words)
    if "config" in given:
        in_file = _from_file(os.path.expanduser(given["config"]))
        if "resume_from" in given or given.get("resume") or given.get("overwrite"):
            in_file = {name: x for name, x in in_file.items() if name not in _STARTS}
        given = in_file | given
    return given | {name: os.path.expanduser(given[name]) for name in _PATHS if name in given}


def flags_in(words: Sequence[str]) -> dict[str, Any]:
    parts = (word.partition("=") for word in words)
    whole = [_ABBREVIATIONS.get(flag, flag) + sign + value for flag, sign, value in parts]
    parsed, unknown = _parser().parse_known_args(whole)
    if unknown:
        typed, known = unknown[0].partition("=")[0], map(flag_of, KEYS)
        raise BuildError(f"There is no flag {typed!r}. {suggest(typed, known)}")
    flags = {name: value for name, value in vars(parsed).items() if value is not None}
    flags |= {
        name: documents.parsed(os.fsencode(flags[name]), flag_of(name))
        for name in _NESTED
        if name in flags
    }
    return keys.cleaned(flags)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mlx_optim lora",
        usage="%(prog)s --model NAME --data FOLDER --train [-c CONFIG] [OPTION ...]",
        description=lora.__doc__,
        parents=[build_parser()],
        conflict_handler="resolve",
    )
    parser.set_defaults(trust_remote_code=None)  # so that an absent flag cannot override the file
    added = parser.add_argument_group("added or widened by mlx_optim")
    for name, key in KEYS.items():
        if key.help and key.check is checks.flag:
            added.add_argument(flag_of(name), action=argparse.BooleanOptionalAction, help=key.help)
        elif key.help:
            added.add_argument(
                flag_of(name), metavar="YAML" if name in _NESTED else "X", help=key.help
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
