"""Fixtures that the tests of `mlx_optim lora` share."""

import signal
from dataclasses import replace

import pytest

from mlx_optim.cli.lora.fitting import Fitter
from mlx_optim.cli.lora.settings import KEYS, keys_of
from mlx_optim.quirks.tracing import is_compiling_on
from mlx_optim.run import RunConfig, report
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
        usual = flags_for(home)
        if "--lr-schedule" in flags:  # which would overrule the usual learning rate
            usual = [word for word in usual if word not in ("--learning-rate", "1e-2")]
        assert ours(*usual, "--adapter-path", tmp_path / name, *flags) == status
        return tmp_path / name

    return run


@pytest.fixture(scope="session")
def _shared():
    return {}


@pytest.fixture
def usual_run(train, _shared):
    """The folder of a run with the usual flags. Tests share it, so they may only read it."""
    if (key := ("usual", is_compiling_on())) not in _shared:
        _shared[key] = train("usual")
    return _shared[key]


@pytest.fixture
def planned_once(monkeypatch, _shared):
    """A plan is a third of a run's time, so runs that differ in no size share the first one's."""
    unsized = (*keys_of(RunConfig), "adapter_path", "learning_rate", "seed", "resume_adapter_file")
    fit = Fitter.fit

    def fit_once(self, given):
        key = repr(replace(self.settings, **{name: KEYS[name].default for name in unsized}))
        if key not in _shared:
            _shared[key] = fit(self, given)
        return _shared[key]

    monkeypatch.setattr(Fitter, "fit", fit_once)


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
