"""`cautious_decay` in every rule. The table of properties holds each to its float64 reference."""

import inspect

import mlx.core as mx
import numpy as np
import pytest

import mlx_optim as optim
from benchmarks.launches import launches
from reference import CAUTIOUS_DECAY, SETTINGS
from support import RULES, as_numpy, assert_close, build, gradient_stream, tensors, train

DECOUPLED = [
    *("AdEMAMix", "Adafactor", "AdamP", "AdamW", "LAMB", "Lion", "Muon", "NAdam", "NorMuon"),
    *("Prodigy", "RAdam", "SOAP", "ScheduleFreeAdamW", "ScheduleFreeSgd"),
]


def careful(name, **options):
    decoupled = {"decoupled_weight_decay": True} if name == "NAdam" else {}
    return build(name, **CAUTIOUS_DECAY | decoupled | options)


@pytest.mark.parametrize("name", DECOUPLED)
def test_it_is_a_keyword_with_a_reference(name):
    parameter = inspect.signature(getattr(optim, name)).parameters["cautious_decay"]
    assert (parameter.kind, parameter.default) == (parameter.KEYWORD_ONLY, False)
    assert any(options.get("cautious_decay") for options in SETTINGS[name])


@pytest.mark.parametrize("name", sorted(set(RULES) - set(DECOUPLED)))
def test_other_rules_say_why_they_refuse_it(name):
    with pytest.raises(optim.BuildError, match="needs decoupled weight decay"):
        build(name, cautious_decay=True)


@pytest.mark.parametrize("name", ["Muon", "NAdam", "NorMuon", "Prodigy"])
def test_it_is_refused_with_an_l2_penalty(name):
    with pytest.raises(optim.BuildError, match="cautious_decay needs decoupled_weight_decay=True"):
        careful(name, decoupled_weight_decay=False)
    with pytest.raises(optim.BuildError, match="L2 penalty"):
        careful(name, groups={"matrix": {"decoupled_weight_decay": False}})


def test_only_a_weight_that_is_already_shrinking_decays():
    optimizer = optim.Lion(0.1, weight_decay=1.0, cautious_decay=True)
    model = [mx.array([2.0, 2.0, 2.0, -2.0, -2.0, -2.0])]
    optimizer.update(model, [mx.array([1.0, -1.0, 0.0, 1.0, -1.0, 0.0])])
    assert_close(model, [np.array([1.7, 2.1, 2.0, -2.1, -1.7, -2.0])])


@pytest.mark.parametrize("name", DECOUPLED)
@pytest.mark.parametrize("precision", ["bfloat16", "int8", "int4"])
@pytest.mark.once
def test_growing_weights_stay_undecayed_in_every_precision(name, precision, request):
    """The gradients push every weight away from zero."""
    if name == "AdamW":  # each kernel takes a while to build
        request.getfixturevalue("kernels")
    start = {"w": mx.sign(tensors(0, {"w": (1089,)})["w"]).astype(mx.bfloat16)}
    steps = [
        {"w": -start["w"] * (1 + g["w"].abs() / 8)} for g in gradient_stream(3, {"w": (1089,)})
    ]
    options = {"precision": precision, "skip_nonfinite": True, "weight_decay": 5.0}
    with_it, undecayed, plain = (
        as_numpy(train(careful(name, **options | other), dict(start), steps))["w"]
        for other in ({}, {"weight_decay": 0.0}, {"cautious_decay": False})
    )
    assert np.abs(with_it - undecayed).mean() < 0.01 * np.abs(plain - undecayed).mean()


@pytest.mark.parametrize("name", ["AdamW", "Lion"])
def test_it_costs_no_launch(name, compiled, fallback_only):
    def count(size):
        model, optimizer = tensors(0, {f"w{i}": (4,) for i in range(size)}), careful(name)
        optimizer.init(model)
        mx.eval(model)
        optimizer.update(model, dict(model))
        return launches(model, optimizer.state).total()

    assert count(4) - count(3) == 1
