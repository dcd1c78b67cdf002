"""Writes a `lora` folder of today's layout for the tests, and the adapters that it ends with.

The folders of earlier layouts stay as their releases wrote them.
"""

import contextlib
import shutil
import tempfile
from pathlib import Path

from mlx_optim import cli
from mlx_optim.run import Folder

RUNS = Path(__file__).parents[1] / "tests/data/fine_tunes"
# It ends within an update, has changed its learning rate, and keeps an earlier best.
START = (
    "--model model --data data --train --num-layers 1 --batch-size 2 --grad-accumulation-steps 2 "
    "--iters 2 --learning-rate 2e-3 --steps-per-eval 2 --save-every 2 --keep-checkpoints 2"
)
CHANGE = "--resume --iters 3 --learning-rate 1e-3"


def lora(folder: str, flags: str) -> None:
    if status := cli.main(["lora", "--adapter-path", folder, *flags.split()]):
        raise SystemExit(status)


def main() -> None:
    name = f"layout{Folder.LAYOUT}"
    with contextlib.chdir(RUNS), tempfile.TemporaryDirectory() as longer:
        shutil.rmtree(name, ignore_errors=True)
        lora(name, START)
        lora(name, CHANGE)
        Path(name, "losses.png").unlink(missing_ok=True)
        shutil.copytree(name, longer, dirs_exist_ok=True)
        lora(longer, "--resume --iters 6")
        shutil.copy(Path(longer, "adapters.safetensors"), f"{name}-finished.safetensors")


if __name__ == "__main__":
    main()
