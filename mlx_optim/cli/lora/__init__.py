"""Fine-tune a language model, with the flags and YAML keys of mlx_lm.lora and more."""

import sys
from collections.abc import Sequence
from importlib.util import find_spec

from mlx_optim.errors import BuildError
from mlx_optim.kernels.paths import disable_compile_if_broken

_NEEDED = ("mlx_lm", "numpy", "tqdm", "yaml")


def run(words: Sequence[str]) -> int:
    if missing := [name for name in _NEEDED if find_spec(name) is None]:
        raise BuildError(
            f"`mlx_optim lora` needs the lm extra, and {missing[0]} is not installed. "
            'Run `pip install ".[lm]"` in the folder that mlx_optim came from.'
        )
    from mlx_optim.cli.lora.command import fine_tune
    from mlx_optim.cli.lora.ranks import is_lost_rank

    disable_compile_if_broken()  # a run with --test alone builds no optimizer
    try:
        return fine_tune(words)
    except RuntimeError as error:
        if not is_lost_rank(error):
            raise
        print(
            "mlx_optim: Another rank has stopped, or cannot be reached. To go on from the last "
            "save, launch the same command on all ranks with --resume.",
            file=sys.stderr,
        )
        return 1
