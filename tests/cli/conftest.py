"""Fixtures that the tests of `mlx_optim lora` share."""

import signal

import pytest

from mlx_optim.cli.lora import report
from tiny_lm import flags_for, ours, write_data, write_model


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny_lm")
    write_model(folder / "model")
    write_data(folder / "data")
    return folder


@pytest.fixture
def train(home, tmp_path, monkeypatch):
    """`train(name, *flags)` runs the command into `tmp_path / name`, and returns that folder."""
    monkeypatch.setattr(report, "find_spec", lambda name: None)  # a plot takes longer than a run

    def run(name, *flags, status=0):
        assert ours(*flags_for(home), "--adapter-path", tmp_path / name, *flags) == status
        return tmp_path / name

    return run


@pytest.fixture
def interrupt(monkeypatch):
    """`interrupt(n, *signals)` sends them to this process at the end of the nth step from now."""
    advance = report.Report.advance

    def arrange(steps, *numbers):
        countdown = iter(range(steps - 1, -10_000, -1))

        def advance_and_signal(self, latest):
            advance(self, latest)
            for number in (numbers or [signal.SIGINT]) if next(countdown) == 0 else ():
                signal.raise_signal(number)

        monkeypatch.setattr(report.Report, "advance", advance_and_signal)

    return arrange
