"""One of two ranks whose run blows up and goes back. Each works in a folder of its own."""

import contextlib
import io
import os
import sys
from pathlib import Path

from tiny_lm import flags_for, ours


def main(home, scratch):
    (own := scratch / f"rank{os.environ['MLX_RANK']}").mkdir()
    os.chdir(own)
    flags = [*flags_for(home), "--iters", 4, "--save-every", 1, "--steps-per-report", 1]
    schedule = "{name: piecewise, values: [0.01, 1e30], boundaries: [2]}"
    with contextlib.redirect_stdout(said := io.StringIO()), contextlib.redirect_stderr(said):
        assert ours(*flags, "--lr-schedule", schedule) == 1
    Path("said.txt").write_text(said.getvalue())
    assert ours("--resume-from", 2, "--learning-rate", 1e-3, "--batch-size", 4) == 0


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
