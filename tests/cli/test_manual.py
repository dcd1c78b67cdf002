"""The manual's commands, as a reader would type them in turn, on a tiny model."""

import math
import re
import shlex
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import pytest

from mlx_optim import cli
from mlx_optim.run import report
from tiny_lm import ROOT, log_of, write_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROGRAMS = Path(sys.executable).parent
pytestmark = pytest.mark.slow


def blocks(page, *languages):
    fence = rf"^```(?:{'|'.join(languages)})\n(.*?)^```"
    return re.findall(fence, (ROOT / page).read_text(), flags=re.DOTALL | re.MULTILINE)


def commands(page, program):
    text = "".join(blocks(page, "sh", "console", "text")).replace("\\\n", "")
    lines = re.findall(rf"^\$? *({re.escape(program)} .*)", text, flags=re.MULTILINE)
    assert lines, page
    return [shlex.split(line, comments=True)[1:] for line in lines]


@pytest.fixture(autouse=True)
def tutorial(tmp_path, monkeypatch, uncompiled):
    """The tutorial's files. The model's name is also a folder here, so nothing is downloaded."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLX_DISABLE_COMPILE", "1")
    monkeypatch.setattr(report, "find_spec", lambda name: None)
    Path(MODEL).parent.mkdir()
    write_model(Path(MODEL), num_hidden_layers=8, hidden_size=4, intermediate_size=4)
    Path("examples").symlink_to(ROOT / "examples")
    Path("bookings.yaml").write_text(*blocks("docs/fine-tuning.md", "yaml"))


def test_the_tutorial_and_the_pages_that_go_on_from_it(capsys):
    pages = ["memory", "fine-tuning", "commands", "troubleshooting"]
    for words in (x for page in pages for x in commands(f"docs/{page}.md", "mlx_optim")):
        assert cli.main(words) == 0, words
    assert mx.load("weights.safetensors").keys() == mx.load("adapters/adapters.safetensors").keys()
    assert Path("adapters/abandoned_1/checkpoint.safetensors").exists()
    (words,) = commands("docs/fine-tuning.md", "mlx_lm.generate")
    subprocess.run([PROGRAMS / "mlx_lm.generate", *words, "--max-tokens", "2"], check=True)


def test_the_readmes_fine_tune():
    (words,) = (x for x in commands("README.md", "mlx_optim") if x[0] == "lora")
    assert cli.main(words) == 0
    assert log_of(Path("adapters"))[-1]["iteration"] == math.ceil(50 / 4)


def test_the_launch_as_rehearsed_on_one_machine(tmp_path):
    (words,) = commands("docs/distributed.md", "mlx.launch")
    line = shlex.join(words).replace("--hostfile hosts.json", "-n 2").replace("'", '"')
    shorter = "--iters 2 --warmup-steps 0 --val-batches 0 --num-layers 1"
    script = f'PATH="{PROGRAMS}:$PATH"; mlx.launch {line} {shorter}'
    subprocess.run(["bash", "-c", script], check=True, stdin=subprocess.DEVNULL, timeout=600)
    assert log_of(Path("adapters"))[-1]["iteration"] == 2
