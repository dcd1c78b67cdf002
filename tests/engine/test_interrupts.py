"""Ctrl-C at every line of a step leaves the old state or the new, and the run can go on."""

import sys
from bisect import bisect_left
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten

import mlx_optim as optim
from mlx_optim.training import Accumulate, Ema, Lookahead, compile_step

PACKAGE = str(Path(optim.__file__).parent)


class Halving(optim.compat.Optimizer):
    def init_single(self, parameter, state):
        state["n"] = mx.array(1.0)

    def apply_single(self, gradient, parameter, state):
        state["n"] = state["n"] / 2
        return parameter - state["n"] * gradient


def adam(**options):
    return optim.Adam(0.1, bias_correction=True, **options)


def held():
    parts = [adam(skip_nonfinite=True), Accumulate(optim.Sgd(0.1), 2)]
    return Ema(Lookahead(optim.MultiOptimizer(parts, ["a"]), 2), 0.5)


def lines_of(function, interrupt_at=None):
    """The package's lines as they run. Before the one with that number, Ctrl-C arrives."""
    lines = []

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event == "line":
            if len(lines) == interrupt_at:
                raise KeyboardInterrupt
            lines.append((frame.f_code.co_filename, frame.f_lineno))
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    except KeyboardInterrupt:
        return None
    finally:
        sys.settrace(previous)
    return lines


class Run:
    """Its second step leaves `b` out, so that counts and entries change as well as values."""

    def __init__(self, make, steps, is_compiled):
        self.optimizer, self.steps = make(), 0
        self.model = {"a": mx.ones(2), "b": mx.ones(2), "c": mx.ones(2)}
        self.compiled = is_compiled and compile_step(
            self.model, self.optimizer, lambda m: sum(m.values()).sum()
        )
        self.go_to(steps)

    def step(self):
        if self.compiled:
            return self.compiled()
        names = "ac" if self.steps == 1 and not hasattr(self.optimizer, "flush") else "abc"
        return self.optimizer.update(self.model, {name: mx.ones(2) for name in names})

    def go_to(self, steps):
        while self.steps < steps:
            self.step()
            self.steps += 1
        return self.look()

    def look(self):
        """Zeros that `init` has made are no change."""
        arrays = tree_flatten([self.model, self.optimizer.state])
        mx.eval(arrays)
        return {name: values for name, x in arrays if any(values := x.flatten().tolist())}


def check_every_line(make, steps, is_compiled=False):
    old, new, last = (Run(make, n, is_compiled).look() for n in (steps, steps + 1, steps + 2))
    lines = lines_of(Run(make, steps, is_compiled).step)

    def has_changed_by(number):
        lines_of((run := Run(make, steps, is_compiled)).step, number)
        return run.look() != old

    # A line that runs many times is interrupted on its first and on its last.
    chosen = {*{line: n for n, line in enumerate(lines)}.values(), *map(lines.index, set(lines))}
    if make is held:  # until something changes, a plain step's own lines are covered already
        plain = set(lines_of(Run(adam, steps, is_compiled).step))
        first_change = bisect_left(range(len(lines)), True, key=has_changed_by)
        chosen = {n for n in chosen if n >= first_change or lines[n] not in plain}
    outcomes = set()
    for number in sorted(chosen):
        run = Run(make, steps, is_compiled)
        if lines_of(run.step, number) is None:
            seen = run.look()
            assert seen in (old, new), lines[number]
            outcomes.add(is_new := seen == new)
            run.steps += is_new
            assert run.go_to(steps + 2) == last, lines[number]
    assert len(chosen) > 50 and False in outcomes
    return outcomes


@pytest.mark.slow
@pytest.mark.parametrize("steps", [0, 1], ids=["first", "later"])
def test_a_plain_step(steps, kernels):
    assert check_every_line(adam, steps) == {False, True}


@pytest.mark.slow
@pytest.mark.parametrize("steps", [0, 1], ids=["first", "later"])
@pytest.mark.parametrize("make", [held, Halving])
def test_wrappers_and_subclasses(make, steps, uncompiled):
    assert check_every_line(make, steps) == {False, True}


@pytest.mark.slow
@pytest.mark.parametrize("steps", [0, 2], ids=["first", "later"])
def test_a_compiled_step(steps, compiled, fallback_only):
    methods = dict(vars(nn.Module))
    check_every_line(adam, steps, is_compiled=True)
    assert dict(vars(nn.Module)) == methods  # a trace wraps some, to find other models
