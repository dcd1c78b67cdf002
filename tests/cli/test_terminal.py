"""A user's text reaches the terminal as text."""

import io
import sys

import mlx.core as mx

from mlx_optim import cli
from mlx_optim.errors import printable
from mlx_optim.run import Ranks

RED, AS_TEXT = "\x1b[31m", r"\x1b[31m"


def test_only_what_a_terminal_acts_on_is_written_out():
    assert printable("\x1b\r\x07\x9b\u202e\udcff") == r"\x1b\r\x07\x9b\u202e\udcff"
    assert printable(plain := "é\t日本\u3000👩\u200d💻\nC:\\x") == plain


def test_a_runs_lines_are_text(capsys):
    Ranks().say(f"Loading {RED}")
    assert capsys.readouterr().out == f"Loading {AS_TEXT}\n"


def test_a_letter_that_the_terminal_lacks_is_written_out(train, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii"))
    train("run", "--show-data", 1)
    assert rb"u\u27e6:0+0" in written.getvalue()


def test_an_error_is_text(tmp_path, capsys):
    (config := tmp_path / f"{RED}.yaml").write_text('lora_parameters: {"\\e[31m": 1}')
    assert cli.main(["lora", "-c", str(config)]) == 2
    error = capsys.readouterr().err
    assert RED not in error and error.count(AS_TEXT) >= 2


def test_the_names_in_a_file_are_text(tmp_path, capsys):
    mx.save_safetensors(file := tmp_path / f"{RED}.safetensors", {RED: mx.array([mx.nan])})
    assert cli.main(["inspect", str(file)]) == 1
    assert capsys.readouterr().out.count(AS_TEXT) == 2
