"""The `mlx_optim` command."""

import argparse
import sys
from collections.abc import Sequence

from mlx_optim.cli import check
from mlx_optim.errors import BuildError


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    parser = argparse.ArgumentParser(prog="mlx_optim", description="Optimizers for MLX.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    summary = (check.__doc__ or "").splitlines()[0]
    commands.add_parser("check", help=summary, description=summary).set_defaults(run=check.run)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run())
    except BuildError as error:
        print(f"mlx_optim: {error}", file=sys.stderr)
        return 2
