"""Reads the command line and its YAML file."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from mlx_lm.lora import build_parser, yaml_loader

from mlx_optim.cli import lora
from mlx_optim.cli.lora import keys
from mlx_optim.cli.lora.keys import KEYS
from mlx_optim.errors import BuildError, suggest
from mlx_optim.options import checks

_NESTED = ("optimizer_config", "lr_schedule", "lr_scheduler_kwargs", "lora_parameters")
_PATHS = ("model", "data", "adapter_path", "resume_adapter_file")


def given_by(words: Sequence[str]) -> dict[str, Any]:
    """The checked values that the command line and its YAML file give."""
    parsed, unknown = _parser().parse_known_args(words)
    if unknown:
        typed, known = unknown[0].partition("=")[0], map(_flag_of, KEYS)
        raise BuildError(f"There is no flag {typed!r}. {suggest(typed, known)}")
    flags = {name: value for name, value in vars(parsed).items() if value is not None}
    flags |= {
        name: _parsed(os.fsencode(flags[name]), _flag_of(name)) for name in _NESTED if name in flags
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
    parser.set_defaults(trust_remote_code=None)  # or the flag's absence would beat the file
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
    document = _parsed(Path(path).read_bytes(), path)
    try:
        return keys.cleaned(keys.mapping("A config", {} if document is None else document))
    except BuildError as error:
        raise BuildError(f"{path}: {error}") from None


def _parsed(source: bytes, where: str) -> Any:
    try:
        return yaml.load(source, _Loader)
    except (yaml.YAMLError, ValueError) as error:
        unseen = "\N{NO-BREAK SPACE}".encode() in source
        hint = "\nIt holds a no-break space, which YAML does not take for a space." * unseen
        raise BuildError(f"{where} is not valid YAML: {error}{hint}") from None


class _Loader(yaml_loader):  # type: ignore[misc]
    """mlx-lm's safe loader, but it refuses a repeated key, whose first value would be lost."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                raise ValueError(f"line {key.start_mark.line + 1} repeats the key {key.value!r}.")
        return super().construct_mapping(node, deep)
