"""The `mlx_optim` command."""

import argparse
import io
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from mlx_optim.cli import check, export, inspect, lora
from mlx_optim.errors import BuildError, CheckpointError, GradientError, printable

_COMMANDS = {"lora": lora, "inspect": inspect, "export": export, "check": check}
"""Each has a `run` that returns the exit status, and an `add_arguments` if it takes any."""


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a user's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    usual_format, warnings.formatwarning = warnings.formatwarning, _format_warning
    try:
        return _run(words)
    except (BuildError, CheckpointError, GradientError, OSError) as error:
        print(f"mlx_optim: {printable(error)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    finally:
        warnings.formatwarning = usual_format


def _run(words: list[str]) -> int:
    if words[:1] == ["lora"]:  # its flags need mlx-lm, which takes seconds to import
        return lora.run(words[1:])
    parser = argparse.ArgumentParser(prog="mlx_optim", description="Optimizers for MLX.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(run=module.run)
        if hasattr(module, "add_arguments"):
            module.add_arguments(command)
    arguments = vars(parser.parse_args(words))
    return int(arguments.pop("run")(**arguments))


def _format_warning(message: Any, *_: Any, **__: Any) -> str:
    """Format a warning without the file and source line, which mean nothing to a CLI user."""
    return f"Warning: {printable(message)}\n"
