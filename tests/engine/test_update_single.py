"""`update_single` is the core: `update` calls a subclass's, and transforms reach it."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_unflatten

import mlx_optim as optim
from mlx_optim.rules import NonNegative
from mlx_optim.training import Accumulate, Ema, Lookahead, compile_step
from mlx_optim.transforms import clip_by_global_norm, clip_by_norm, clip_by_value, gradient_noise
from reference import SETTINGS
from support import (
    as_numpy,
    assert_close,
    assert_identical,
    every_rule,
    gradient_stream,
    tensors,
    train,
)

SHAPES = {"w": (4, 3), "b": (3,)}
STEPS = [{"layers": [each]} for each in gradient_stream(8, SHAPES)]


def new_model(dtype=mx.float32):
    return {"layers": [tensors(0, SHAPES, dtype)]}


class Momentum(optim.Optimizer):
    """As it would be written in Rust: it has no rule, and keeps an array under each key."""

    lr: NonNegative
    momentum: float = 0.9

    def update_single(self, key, gradient, parameter):
        velocity = self.momentum * self.state.get(key, 0.0) + gradient
        self.state[key] = velocity
        return parameter - self.lr * velocity


class InPlace(Momentum):
    def update_single(self, key, gradient, parameter):
        velocity, _ = self.state.setdefault(key, (mx.zeros_like(parameter), mx.array(0)))
        velocity *= self.momentum
        velocity += gradient
        parameter -= self.learning_rate * velocity
        return parameter


class Delegating(optim.Sgd):
    DEFAULT_MOMENTUM = 0.9

    def update_single(self, key, gradient, parameter):
        return super().update_single(key, gradient, parameter)


class ForMlx(optim.compat.SGD):
    def __init__(self, lr, **common):
        super().__init__(lr, 0.9, **common)

    def apply_single(self, gradient, parameter, state):
        return super().apply_single(2 * gradient, parameter, state)

    def update_single(self, key, gradient, parameter):
        return super().update_single(key, gradient / 2, parameter)


class Bare(optim.compat.Optimizer):
    def __init__(self, lr, **common):
        super().__init__(**common)
        self.learning_rate = lr

    def update_single(self, key, gradient, parameter):
        self.state[key] = 0.9 * self.state.get(key, 0.0) + gradient
        return parameter - self.learning_rate * self.state[key]


class ByName(Momentum):
    def update_single(self, key, gradient, parameter):
        velocities = self.state.setdefault("velocities", {})
        velocities[key] = self.momentum * velocities.get(key, 0.0) + gradient
        return parameter - self.lr * velocities[key]


every_style = pytest.mark.parametrize(
    "style", [Momentum, InPlace, ByName, Delegating, ForMlx, Bare]
)


def built_in(lr, **common):
    return optim.Sgd(lr, momentum=0.9, **common)


def test_update_calls_an_override_once_for_each_parameter():
    keys = []

    class Halving(optim.Sgd):
        def update_single(self, key, gradient, parameter):
            keys.append(key)
            return super().update_single(key, gradient / 2, parameter)

    model = {"a": [mx.zeros(2)], "b": mx.zeros(1)}
    Halving(0.5).update(model, {"a": [mx.ones(2)], "b": mx.full(1, 4.0)})
    assert keys == ["a.0", "b"] and (model["a"][0].tolist(), model["b"].item()) == ([-0.25] * 2, -1)


@every_style
@pytest.mark.parametrize("bad_step", [0, 3])
def test_schedules_transforms_and_the_guard_apply_once(style, bad_step):
    def run(make):
        schedule, clip = optim.schedules.cosine_decay(0.1, 10), clip_by_global_norm(1.0)
        optimizer = make(schedule, transforms=[clip, gradient_noise(0.0)], skip_nonfinite=True)
        bad = {"layers": [STEPS[0]["layers"][0] | {"b": mx.full(3, mx.nan)}]}
        model = train(optimizer, new_model(), [*STEPS[:bad_step], bad, *STEPS[bad_step:]])
        return [model, optimizer.step, optimizer.learning_rate, optimizer.metrics]

    assert_close(run(style), run(built_in))


@every_style
def test_wrappers_and_checkpoints(style, tmp_path):
    def wrapped(make):
        parts = [make(0.1), optim.Adam(0.1)]
        return Ema(Lookahead(Accumulate(optim.MultiOptimizer(parts, ["*.w"]), 2), 2), 0.5)

    first, resumed, model, restored = wrapped(style), wrapped(style), new_model(), new_model()
    train(first, model, STEPS[:5])
    optim.checkpoint.save(tmp_path / "run.safetensors", model, first)
    optim.checkpoint.load(tmp_path / "run.safetensors", restored, resumed)
    assert_identical(train(resumed, restored, STEPS[5:]), train(first, model, STEPS[5:]))
    assert_close(model, train(reference := wrapped(built_in), new_model(), STEPS))
    assert_close(resumed.averaged_parameters(model), reference.averaged_parameters(model))


@pytest.mark.parametrize("style", [Momentum, InPlace, Delegating])
def test_the_state_can_be_assigned_and_cleared(style):
    first, second = style(0.1), style(0.1)
    model = train(first, new_model(), STEPS[:3])
    second.state = tree_unflatten(tree_flatten(first.state))
    assert_close(train(second, model, STEPS[3:]), train(built_in(0.1), new_model(), STEPS))
    first.state = {}
    assert_close(train(first, new_model(), STEPS), model)


@every_style
def test_a_failure_changes_nothing(style):
    class Failing(style):
        fails = False

        def update_single(self, key, gradient, parameter):
            new = super().update_single(key, gradient, parameter)
            return None if self.fails and key.endswith("b") else new

    optimizer = Failing(0.1)
    model = train(optimizer, new_model(), STEPS[:2])
    before, optimizer.fails = as_numpy([model, optimizer.state]), True
    with pytest.raises(optim.GradientError, match=r"must return an array .* 'layers.0.b'"):
        optimizer.update(model, STEPS[2])
    assert_identical(as_numpy([model, optimizer.state]), before)


@pytest.mark.parametrize(("style", "guard"), [(Momentum, False), (Delegating, True)])
def test_inside_a_compiled_step(style, guard, compiled):
    def run(make):
        mx.random.seed(0)
        model = nn.Linear(3, 2)
        step = compile_step(
            model, make(0.1, skip_nonfinite=guard), lambda m, x: m(x).square().sum()
        )
        for scale in [1.0, mx.nan if guard else 0.5, 0.3, 0.2]:
            mx.eval(step(mx.full((1, 3), scale)))
        return model.parameters()

    assert_close(run(style), run(built_in))


def test_a_compiled_step_sees_assigned_options(compiled):
    model, optimizer = {"w": mx.zeros(1)}, Momentum(1.0, momentum=1.0)
    step = compile_step(model, optimizer, lambda model: model["w"].sum())
    for options in ({}, {}, {"momentum": 0.0}, {"lr": 0.25}):
        optimizer.configure(**options)
        step()
    assert model["w"].item() == -(1 + 2 + 1 + 0.25) and optimizer.lr == 0.25


def test_what_a_compiled_step_would_lose_is_refused(compiled):
    class Counting(Momentum):
        def update_single(self, key, gradient, parameter):
            self.state[key] = self.state.get(key, 0) + 1
            return parameter

    with pytest.raises(optim.BuildError, match=r"changes 'w' .* Make it an mx.array"):
        compile_step({"w": mx.zeros(1)}, Counting(1.0), lambda model: model["w"].sum())()
    optimizer = Delegating(1.0, momentum=0)
    with pytest.raises(RuntimeError, match="does not capture"):
        mx.compile(lambda p: optimizer.apply_gradients(p, p))({"w": mx.ones(1)})


@every_rule
def test_an_override_that_passes_the_call_on_is_the_rule_itself(name, uncompiled):
    base = getattr(optim, name)
    if base.TOTALS:
        pytest.skip("it has no update_single")

    def run(kind):
        mx.random.seed(0)
        bad = {"layers": [STEPS[0]["layers"][0] | {"b": mx.full(3, mx.nan)}]}
        optimizer = kind(**SETTINGS[name][0], skip_nonfinite=True)
        return train(optimizer, new_model(), [*STEPS[:2], bad, *STEPS[2:4]])

    passing = type(name, (base,), {"update_single": lambda *given: base.update_single(*given)})
    assert_close(run(passing), run(base))


def test_an_override_keeps_the_rules_precision_groups_and_files(tmp_path):
    class Same(optim.AdamW):
        KIND = "AdamW"

        def update_single(self, key, gradient, parameter):
            return super().update_single(key, gradient, parameter)

    options = {"lr": 1e-3, "groups": {"*.b": {"lr_scale": 3.0}}}
    own, plain = Same(**options), optim.AdamW(**options)
    model = train(own, new_model(mx.bfloat16), STEPS[:4])
    own.save(tmp_path / "state.safetensors")
    plain.load(tmp_path / "state.safetensors")
    expected = train(optim.AdamW(**options), new_model(mx.bfloat16), STEPS)
    assert_identical(train(plain, model, STEPS[4:]), expected)


def test_what_cannot_work_is_refused():
    class Hoarding(optim.Sgd):
        def update_single(self, key, gradient, parameter):
            self.state["extra"] = gradient
            return parameter

    with pytest.raises(optim.BuildError, match="put 'extra' in the state"):
        Hoarding(0.1).update(new_model(), STEPS[0])
    with pytest.raises(optim.BuildError, match="no `rule`, so takes no precision"):
        Momentum(0.1, precision="int8")
    with pytest.raises(optim.GradientError, match=r"state\['step'\]` is reserved"):
        Momentum(0.1).update({"step": mx.ones(1)}, {"step": mx.ones(1)})
    (holding := Momentum(0.1)).inner = optim.Adam(0.1)
    with pytest.raises(optim.BuildError, match="holds another optimizer"):
        holding.update(new_model(), STEPS[0])
    with pytest.raises(TypeError, match="Override it on the optimizer inside"):
        type("Custom", (Ema,), {"update_single": None})


def test_update_single_applies_the_transforms():
    clipping = optim.Sgd(0.1, transforms=[clip_by_value(1)])
    assert clipping.update_single("w", mx.array(1000.0), mx.array(0.0)).item() == pytest.approx(
        -0.1
    )
    ascending = optim.get_optimizer("torch.optim.SGD", None, {"lr": 0.1, "maximize": True})
    assert ascending.update_single("w", mx.array(1.0), mx.array(0.0)).item() == pytest.approx(0.1)


@pytest.mark.parametrize("is_multi", [False, True])
def test_transforms_follow_each_parameters_own_count(is_multi):
    def make():
        mx.random.seed(0)
        steps = [gradient_noise(0.5), clip_by_norm(optim.schedules.linear_schedule(2.0, 0.5, 5))]
        if is_multi:
            return optim.MultiOptimizer([optim.Sgd(0.1), optim.Sgd(0.2)], ["w"], transforms=steps)
        return optim.Sgd(0.1, transforms=steps)

    optimizer, model, steps = make(), tensors(0, SHAPES), gradient_stream(4, SHAPES)
    for gradients in steps:
        model = {key: optimizer.update_single(key, gradients[key], p) for key, p in model.items()}
    assert_close(model, train(make(), tensors(0, SHAPES), steps))


@pytest.mark.parametrize("transform", [clip_by_global_norm(1.0), lambda gradients: gradients])
def test_a_transform_of_all_the_gradients_is_refused(transform):
    optimizer = optim.Sgd(0.1, momentum=0.5, transforms=[transform])
    with pytest.raises(optim.GradientError, match=r"takes all the gradients. Use `update`"):
        optimizer.update_single("w", mx.ones(2), mx.ones(2))
    assert "w" not in optimizer.state


@pytest.mark.parametrize("transform", [clip_by_global_norm(5.0), clip_by_norm(5.0)])
@pytest.mark.parametrize("make", [optim.Sgd, Momentum])
@pytest.mark.parametrize("frozen_gradient", [1e6, np.nan])
def test_frozen_elements_are_in_no_norm(transform, make, frozen_gradient):
    model = nn.Module()
    model.w = mx.zeros(3)
    optim.parameters.freeze_weights(model, "w", {"w": mx.array([True, False, False])})
    optimizer = make(1.0, transforms=[transform], skip_nonfinite=True)
    optimizer.update(model, {"w": mx.array([frozen_gradient, 6.0, 8.0])})
    assert_close([model.w, optimizer.metrics["grad_norm"]], [np.array([0, -3, -4]), np.array(10)])


class Decaying(optim.Sgd):
    def update_single(self, key, gradient, parameter):
        return super().update_single(key, gradient, parameter) - self.lr * parameter


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16])
def test_an_overrides_small_steps_add_up_in_half_precision(dtype):
    model, optimizer = {"w": mx.ones(2048, dtype)}, Decaying(2e-4)
    for _ in range(50):
        optimizer.update(model, {"w": mx.zeros(2048, dtype)})
    assert model["w"].dtype == dtype
    assert as_numpy(model)["w"].mean() == pytest.approx((1 - 2e-4) ** 50, abs=1e-3)


class HalvesInAnOverride(optim.Sgd):
    def update_single(self, key, gradient, parameter):
        lr = self.lr
        lr *= 0.5
        return parameter - lr * gradient


class HalvesInTheRule(optim.Sgd):
    @classmethod
    def rule(cls, g, p, s, o):
        lr = o.lr
        lr *= 0.5
        return -lr * g, {}


@pytest.mark.parametrize("kind", [HalvesInAnOverride, HalvesInTheRule])
def test_arithmetic_in_place_on_an_option_reaches_no_other_tensor(kind, either_path):
    model, optimizer = {name: mx.zeros(1) for name in "abc"}, kind(1.0)
    optimizer.update(model, {name: mx.ones(1) for name in "abc"})
    assert [x.item() for x in model.values()] == [-0.5] * 3
