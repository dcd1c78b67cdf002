"""Fine-tune a language model, with the flags and YAML keys of mlx_lm.lora and more."""

import sys
from collections.abc import Sequence
from importlib.util import find_spec

from mlx_optim.errors import BuildError, printable
from mlx_optim.kernels.paths import disable_compile_if_broken
from mlx_optim.run import Ranks, together


def run(words: Sequence[str]) -> int:
    try:
        with together(resume="--resume"):  # connect first, so that the others hear of any error
            if missing := [name for name in ("mlx_lm", "numpy", "yaml") if not find_spec(name)]:
                advice = 'Run `pip install ".[lm]"` in the folder that mlx_optim came from.'
                raise BuildError(f"lora needs {missing[0]}, of the lm extra. {advice}")
            from mlx_optim.cli.lora.command import fine_tune

            disable_compile_if_broken()  # a run with --test alone builds no optimizer
            fine_tune(words)
            return 0
    except FloatingPointError as error:  # the run has diverged
        Ranks().say(f"mlx_optim: {error}", sys.stderr)
    except SystemExit as stop:
        if not isinstance(stop.code, str):  # a signal, or --help
            return stop.code or 0
        print(printable(stop.code), file=sys.stderr)  # a rank is lost
    return 1
