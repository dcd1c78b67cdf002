"""The common update stays short, and its shortcut notices whatever has changed."""

import sys
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import pytest

import mlx_optim as optim

PACKAGE = Path(optim.__file__).parent


def files_called(function, *arguments):
    names = set()
    sys.setprofile(lambda frame, event, _: event == "call" and names.add(frame.f_code.co_filename))
    try:
        function(*arguments)
    finally:
        sys.setprofile(None)
    own = [Path(name).relative_to(PACKAGE) for name in names if name.startswith(str(PACKAGE))]
    return sorted(str(file) for file in own if file.parts[0] != "kernels")


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
def test_an_update_runs_through_few_files(dtype, compiled, monkeypatch):
    monkeypatch.delenv("MLX_OPTIM_KERNELS", raising=False)
    model, optimizer = nn.Linear(7, 3), optim.AdamW(0.1, bias_correction=True)
    model.set_dtype(dtype)
    first, second, third = (files_called(optimizer.update, model, dict(model)) for _ in range(3))
    assert len(first) <= 20 + (dtype == mx.bfloat16) and 0 < len(second) <= 11 and second == third


@pytest.mark.parametrize(
    ("gradient", "message"),
    [(mx.ones(3, mx.complex64), "complex"), (mx.ones((1, 3)), "has shape"), (1.0, "is a float")],
)
def test_a_gradient_that_turns_bad_is_refused(gradient, message):
    model, optimizer = {"w": mx.zeros(3)}, optim.Sgd(1.0)
    optimizer.update(model, {"w": mx.ones(3)})
    with pytest.raises(optim.GradientError, match=message):
        optimizer.update(model, {"w": gradient})
    assert model["w"].tolist() == [-1] * 3


def test_a_parent_that_freezes_a_nested_name_is_noticed():
    model, optimizer = nn.Module(), optim.Sgd(1.0)
    model.inner, model.untrained = {"w": mx.zeros(1)}, nn.Linear(2, 2)
    optimizer.update(model, {"inner.w": mx.ones(1)})
    model.freeze(keys="inner.w", recurse=False)
    optimizer.update(model, {"inner.w": mx.ones(1)})
    assert model.inner["w"].item() == -1
