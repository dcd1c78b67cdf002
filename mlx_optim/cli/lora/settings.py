"""A run's settings: the flags, over a YAML file, over those of a resumed run, over the defaults."""

import argparse
import copy
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import yaml
from mlx_lm.lora import build_parser, yaml_loader

from mlx_optim.cli import lora
from mlx_optim.cli.lora import keys, optimizers
from mlx_optim.cli.lora.keys import KEYS
from mlx_optim.errors import BuildError, suggest
from mlx_optim.options import checks

Settings = SimpleNamespace
"""One attribute for each key, which is the form that mlx-lm's functions take."""

_NESTED = ("optimizer_config", "lr_schedule", "lr_scheduler_kwargs", "lora_parameters")
_PATHS = ("model", "data", "adapter_path", "resume_adapter_file")
_OF_ONE_CALL = (
    "config",
    "train",
    "test",
    "plan",
    "resume",
    "overwrite",
    "adapter_path",
    "trust_remote_code",
)
_FREE_ON_RESUME = (
    *_OF_ONE_CALL,
    *("model", "data", "hf_dataset", "resume_adapter_file"),  # their contents are compared instead
    *("iters", "save_every", "steps_per_report", "steps_per_eval", "val_batches", "test_batches"),
    *("max_skipped_steps", "grad_checkpoint", "clear_cache_threshold", "memory_limit"),
    *("report_to", "project_name"),
)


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


def complete(given: Mapping[str, Any], earlier: Mapping[str, Any] | None = None) -> Settings:
    """`earlier` holds the settings of the run that is being resumed."""
    kept = {name: x for name, x in (earlier or {}).items() if name in KEYS.keys() - _OF_ONE_CALL}
    values = {name: key.default for name, key in KEYS.items()} | kept | {**given}
    values["optimizer"] = optimizers.proper_name(values["optimizer"])
    if "learning_rate" not in {**kept, **given} and values["optimizer"] == "Prodigy":
        values["learning_rate"] = 1.0  # it is a factor there, on a rate that Prodigy finds
    values["optimizer_config"] = optimizers.own_options(
        values["optimizer"], values["optimizer_config"]
    )
    values["train"] |= values["resume"] or values["plan"]
    if not (values["train"] or values["test"]):
        raise BuildError("Nothing to do. Add --train, --resume or --test.")
    if values["resume"] and values["overwrite"]:
        raise BuildError("Choose either --resume or --overwrite.")
    for name, before in kept.items():
        if name not in _FREE_ON_RESUME and values[name] != before:
            raise BuildError(
                f"The run was started with {name} {before!r}, and cannot resume with "
                f"{values[name]!r}. To start a new run from its weights, use --resume-adapter-file."
            )
    # mlx-lm tells an absent feature name from one that is None.
    absent = [name for name, x in values.items() if x is None and name.endswith("_feature")]
    return Settings(**{name: copy.deepcopy(x) for name, x in values.items() if name not in absent})


def changed(settings: Settings, **values: Any) -> Settings:
    return Settings(**(vars(settings) | values))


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
