"""Reads the command line and its YAML file."""

import argparse
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from textwrap import shorten
from typing import Any, NoReturn

from mlx_optim.cli import lora
from mlx_optim.cli.lora import documents, old_runs, values
from mlx_optim.cli.lora.settings import GROUPS, KEYS, STARTS, Values, flag_of, keys_of
from mlx_optim.cli.lora.spellings import SYNONYMS, with_own_keys
from mlx_optim.errors import BuildError, suggest
from mlx_optim.options.checks import flag
from mlx_optim.run import Ranks

_LONGEST_MESSAGE = 600
_LENGTHS = ("iters", "epochs")
_OFF_IF_NONE = ("report_to", "early_stopping_patience")
"""For these, the word `none` is a value, which replaces that of a resumed run."""


def given_by(words: Sequence[str]) -> dict[str, Any]:
    """The checked values that the command line and its YAML file give. A flag beats the file."""
    typed = flags_in(words)
    in_yaml = [name for name in typed if KEYS[name].check in values.OF_YAML]
    for name in in_yaml:
        typed[name] = documents.parsed(os.fsencode(typed[name]), flag_of(name))
    # An empty flag is a value too: it unsets the key of a resumed run.
    unset = dict.fromkeys(name for name in in_yaml if KEYS[name].default is None)
    given: dict[str, Any] = unset | _checked(typed)
    if "config" in given:
        in_file = _from_file(given["config"])
        for rivals in (STARTS, _LENGTHS):
            if any(given.get(name, False) is not False for name in rivals):
                in_file = {name: x for name, x in in_file.items() if name not in rivals}
        for name in (x for x in in_yaml if x in given and in_file.get(x, given[x]) != given[x]):
            Ranks().say(f"{flag_of(name)} replaces all of the config's {name}.")
        given = {name: x for name, x in in_file.items() if name not in typed} | given
    if "resume_from" in given:
        given["resume"] = True
    return given


def flags_in(words: Sequence[str]) -> dict[str, Any]:
    """The flags' values, as they were typed."""
    meant = {flag_of(x): flag_of(key.partition(".")[0]) for key in SYNONYMS for x in SYNONYMS[key]}
    # Look for synonyms first, since argparse would take --lr for an abbreviation.
    if not (unknown := [word for word in words if word.partition("=")[0] in meant]):
        parsed, unknown = _parser().parse_known_args(words)
    if unknown:
        typed = unknown[0].partition("=")[0]
        advice = suggest(meant.get(typed, typed), map(flag_of, KEYS))
        raise BuildError(f"There is no flag {typed!r}. {advice}")
    return {name: value for name, value in vars(parsed).items() if value is not None}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BuildError(message)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="mlx_optim lora",
        usage="%(prog)s --model NAME --data FOLDER --train [-c CONFIG] [OPTION ...]",
        description=lora.__doc__,
    )
    for name in keys_of(*GROUPS):
        check, meaning, default = KEYS[name]
        spellings = ["-c", "--config"] if name == "config" else [flag_of(name)]
        text = re.sub(r"\]\(.*?\)|[\[`]", "", meaning)  # without the manual's markup
        text += f" (default: {default})" if default else ""
        if check is flag:
            parser.add_argument(*spellings, action=argparse.BooleanOptionalAction, help=text)
        else:
            metavar = "YAML" if check in values.OF_YAML else "X"
            parser.add_argument(*spellings, metavar=metavar, help=text)
    return parser


def _from_file(path: str) -> dict[str, Any]:
    with open(path, "rb") as file:
        document = documents.parsed(file.read(documents.MOST_BYTES + 1), path)
    if isinstance(document, dict) and isinstance(document.get(old_runs.LAYOUT_KEY), int):
        # A run wrote this. Repeat that run, but not its last command.
        saved = saved_in(document, path)
        dropped = [*STARTS, "trust_remote_code", *(["iters"] if saved.get("epochs") else [])]
        return {name: x for name, x in saved.items() if x is not None and name not in dropped}
    with _naming(path):
        if document is None:
            raise BuildError("The file has no settings.")
        config = _checked(values.mapping("A config", document))
        if "config" in config and not path.endswith(".json"):  # mlx-lm's runs record theirs
            raise BuildError("A config cannot include another, so remove the key config.")
        return config


def saved_in(config: Values, path: object) -> dict[str, Any]:
    """The settings in a run's own config, which is checked since it may have been edited."""
    with _naming(path):
        saved = old_runs.settings_in(config)
        unset = {name: None for name in saved if name in KEYS and KEYS[name].default is None}
        return unset | _checked(saved, is_saved=True)


@contextmanager
def _naming(path: object) -> Iterator[None]:
    try:
        yield
    except BuildError as error:
        raise BuildError(f"{path}: {shorten(str(error), _LONGEST_MESSAGE)}") from None


def _checked(given: Values, is_saved: bool = False) -> dict[str, Any]:
    checked = {name: KEYS[name].check(name, x) for name, x in with_own_keys(given).items()}
    if not is_saved and all(name in checked for name in _LENGTHS):
        raise BuildError("Choose either iters or epochs.")
    return {name: x for name, x in checked.items() if x is not None or name in _OFF_IF_NONE}
