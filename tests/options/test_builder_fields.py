"""A builder's options can be read, printed, assigned and cloned, as in mlx-rs."""

import copy
import dataclasses
import inspect
import json
import pickle

import mlx.core as mx
import pytest

import mlx_optim as optim
from mlx_optim import compat
from support import NAMES


@pytest.mark.parametrize("name", NAMES)
def test_every_field_reads_as_its_default_and_is_printed(name):
    kind = getattr(optim, name)
    builder = kind.builder(0.25)
    for field in dataclasses.fields(kind):
        expected = 0.25 if field.name == "lr" else getattr(kind, f"DEFAULT_{field.name.upper()}")
        assert getattr(builder, field.name) == expected == getattr(builder, field.name).value
        if not field.kw_only:
            assert f".{field.name}({expected!r})" in repr(builder)


@pytest.mark.parametrize(
    "kind", [*(getattr(optim, name) for name in NAMES), compat.Lion, compat.SGD]
)
def test_a_builder_is_a_dataclass_of_its_optimizers_options(kind):
    builder = kind.builder(0.25).skip_nonfinite(True)
    defaults = {
        field.name: getattr(kind, f"DEFAULT_{field.name.upper()}", dataclasses.MISSING)
        for field in dataclasses.fields(kind)
    }
    assert {field.name: field.default for field in dataclasses.fields(builder)} == defaults
    values, expected = dataclasses.asdict(builder), defaults | {"lr": 0.25, "skip_nonfinite": True}
    assert json.dumps(values, sort_keys=True) == json.dumps(expected, sort_keys=True)
    changed = dataclasses.replace(builder, lr=0.5)
    assert changed != builder == kind.builder(**values)
    if kind is not optim.Adafactor:  # it takes no lr at its defaults
        assert repr(changed.build()) == repr(kind(0.5, skip_nonfinite=True))


def test_what_a_builder_would_not_build_is_refused():
    builder = optim.SgdBuilder(0.5)
    with pytest.raises(optim.BuildError, match="Did you mean 'momentum'"):
        dataclasses.replace(builder, momentun=0.5)
    with pytest.raises(AttributeError, match="Did you mean 'momentum'"):
        builder.momentun = 0.5
    with pytest.raises(optim.BuildError, match="multiple values for argument 'lr'"):
        optim.SgdBuilder(0.5, learning_rate=0.25)


def test_a_field_acts_as_its_value_and_as_its_setter():
    builder = optim.AdamWBuilder(0.5)
    before = builder.eps
    assert builder.eps(0.25).betas((0.5, 0.75)) is builder
    assert (before, builder.eps, builder.epsilon) == (1e-8, 0.25, 0.25)
    assert f"{builder.eps:.3f} {builder.precision} {builder.betas!r}" == "0.250 None (0.5, 0.75)"
    assert [1 - builder.eps, builder.lr / builder.eps, builder.betas[1]] == [0.75, 2, 0.75]
    assert 0 < builder.eps < builder.lr and not builder.amsgrad
    assert list(inspect.signature(builder.eps).parameters) == ["eps"]
    assert builder.eps(eps=0.125).build().eps == 0.125


def test_a_field_is_not_taken_for_a_schedule():
    builder = optim.AdafactorBuilder().weight_decay(0.5)
    optimizer = optim.Sgd(builder.weight_decay, nesterov=builder.relative_step)
    optimizer.momentum = builder.weight_decay
    assert (optimizer.lr, optimizer.momentum, optimizer.nesterov) == (0.5, 0.5, True)
    assert optim.AdafactorBuilder(builder.lr).beta1(builder.beta1).build().beta1 is None
    assert optim.schedules.cosine_decay(builder.weight_decay, 4)(mx.array(0)) == 0.5
    assert builder.weight_decay == 0.5


def test_an_assigned_field_is_built():
    builder = compat.Lion.builder(0.5)
    builder.weight_decay = 0.25
    assert (builder.betas, builder.build().weight_decay) == ((0.9, 0.99), 0.25)
    with pytest.raises(AttributeError, match="Did you mean 'betas'"):
        _ = builder.betaz


@pytest.mark.parametrize(
    "clone",
    [lambda b: b.clone(), copy.copy, copy.deepcopy, lambda b: pickle.loads(pickle.dumps(b))],
)
def test_a_clone_goes_its_own_way(clone):
    first = optim.SgdBuilder(0.5).momentum(0.25)
    second = clone(first).lr(0.125)
    assert type(second) is optim.SgdBuilder
    assert [(x.lr, x.momentum) for x in (first.build(), second.build())] == [
        (0.5, 0.25),
        (0.125, 0.25),
    ]
