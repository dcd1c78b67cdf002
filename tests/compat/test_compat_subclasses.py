"""Optimizers written for MLX. Each is defined twice, on `mlx.optimizers` and on `compat`."""

from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as real
import pytest
from mlx.utils import tree_map
from test_compat import CASES

import mlx_optim as optim
from mlx_optim import checkpoint, compat, parameters, training
from support import assert_close, assert_identical, gradient_stream, stepper, tensors, train

SHAPES = {"vector": (3,), "matrix": (4, 3)}
GRADIENTS = gradient_stream(6, SHAPES)
POISON = tree_map(lambda g: g * mx.nan, GRADIENTS[0])


def third_party(base):
    class Signum(base.Optimizer):
        """Works in place, and schedules two values."""

        def __init__(self, learning_rate):
            super().__init__()
            self._maybe_schedule("learning_rate", learning_rate)
            self._maybe_schedule("beta", base.linear_schedule(0.5, 0.9, 4))
            self.gain = 1.0

        def init_single(self, parameter, state):
            state["m"] = mx.zeros_like(parameter)

        def apply_single(self, gradient, parameter, state):
            state["m"] *= self.state["beta"]
            state["m"] += gradient
            parameter -= self.gain * self.learning_rate * mx.tanh(state["m"]) / self.step
            return parameter

    class Untidy(Signum):
        """Keeps Python values and lists, and adds to its state during a step."""

        def init_single(self, parameter, state):
            state.update(calls=0, axes=[], words=("a", ["b"]), past=[mx.zeros_like(parameter)] * 2)

        def apply_single(self, gradient, parameter, state):
            state["calls"] += 1 + len(state["axes"])
            state["past"] = [gradient, state["past"][0]]
            anchor = state.setdefault("anchor", parameter)
            return anchor - self.learning_rate * state["calls"] * sum(state["past"])

    class OwnLoop(Signum):
        def apply_gradients(self, gradients, parameters):
            if not self._initialized:
                self.init(gradients)
            self.state["step"] = self.step + 2
            return tree_map(self.apply_single, gradients, parameters, self._state)

    class Clipped(base.Lion):
        def apply_gradients(self, gradients, parameters):
            shifted = tree_map(lambda g: g + 0.5, base.clip_grad_norm(gradients, 1.0)[0])
            return super().apply_gradients(shifted, parameters)

    class Decayed(base.Adam):
        """Its `weight_decay` is its own, and is not Adam's L2 penalty."""

        weight_decay: float

        def __init__(self, learning_rate):
            super().__init__(learning_rate, bias_correction=True)
            self.weight_decay = 0.5

        def init_single(self, parameter, state):
            super().init_single(parameter, state)
            state["previous"] = mx.zeros_like(parameter)

        def apply_single(self, gradient, parameter, state):
            optimistic, state["previous"] = 2 * gradient - state["previous"], gradient
            shrunk = parameter * (1 - self.learning_rate * self.weight_decay)
            return super().apply_single(optimistic, shrunk, state)

    class Preset(base.AdamW):
        def __init__(self, learning_rate):
            base.AdamW.__init__(self, learning_rate, weight_decay=0.7)

    class ByShape(Preset):
        """Vectors get no decay and ten times the learning rate; an option becomes an array."""

        def apply_single(self, gradient, parameter, state):
            if parameter.ndim > 1:
                self.weight_decay = 0.7 / self.step
                return super().apply_single(gradient, parameter, state)
            rate = self.learning_rate
            self.learning_rate = 10 * rate
            new = base.Adam.apply_single(self, gradient, parameter, state)
            self.learning_rate = rate
            return new

    class Delegating(Signum):
        other = base.AdamW(0.003)

        def init_single(self, parameter, state):
            self.other.init_single(parameter, state)

        def apply_single(self, gradient, parameter, state):
            return self.other.apply_single(gradient, parameter, state)

    classes = (Signum, Untidy, OwnLoop, Clipped, Decayed, Preset, ByShape, Delegating)
    return SimpleNamespace(**{cls.__name__: cls for cls in classes})


OURS, THEIRS = third_party(compat), third_party(real)
every_class = pytest.mark.parametrize("name", vars(OURS))


def build(name, library=OURS):
    return getattr(library, name)(real.cosine_decay(0.05, 10))


def applied(optimizer, gradients=GRADIENTS):
    weights = tensors(0, SHAPES)
    for each in gradients:
        weights = optimizer.apply_gradients(each, weights)
    return weights


@every_class
def test_numbers_are_mlx_s(name):
    expected = applied(build(name, THEIRS))
    assert_close(applied(build(name)), expected)
    assert_close(train(build(name), tensors(0, SHAPES), GRADIENTS), expected)
    inside = compat.MultiOptimizer([compat.SGD(0.1), build(name)], [lambda *_: False])
    inside.init(tensors(0, SHAPES))
    assert_close(train(inside, tensors(0, SHAPES), GRADIENTS), expected)
    assert isinstance(build(name), compat.Optimizer)


@pytest.mark.parametrize("name, args, kwargs", CASES)
def test_every_class_serves_as_a_base(name, args, kwargs):
    def halved(base):
        class Halved(getattr(base, name)):
            def apply_single(self, gradient, parameter, state):
                return (parameter + super().apply_single(gradient, parameter, state)) / 2

        return Halved(*args, **kwargs)

    assert_close(applied(halved(compat)), applied(halved(real)), atol=1e-6)


@every_class
def test_a_run_resumes_from_a_file_a_state_and_a_clone(name, tmp_path):
    first, from_file, from_state = build(name), build(name), build(name)
    weights = train(first, tensors(0, SHAPES), GRADIENTS[:3])
    first.save(tmp_path / "state")
    from_file.load(tmp_path / "state")
    from_state.state = first.state
    expected = train(build(name), tensors(0, SHAPES), GRADIENTS)
    for optimizer in (from_file, from_state, first.clone(), first):
        assert_identical(train(optimizer, dict(weights), GRADIENTS[3:]), expected)


def test_another_class_s_file_and_other_formats_are_refused(tmp_path):
    build("Signum").save(tmp_path / "state")
    with pytest.raises(optim.CheckpointError, match="Signum"):
        build("Decayed").load(tmp_path / "state")
    with pytest.raises(optim.CheckpointError, match="could lose"):
        build("Signum").save(tmp_path / "state", format="mlx")


@pytest.mark.parametrize("name", ["Signum", "OwnLoop", "Clipped", "Decayed"])
def test_clipping_and_the_guard(name):
    optimizer = build(name)
    optimizer.skip_nonfinite = True
    optimizer.transforms = [optim.transforms.clip_by_global_norm(0.5)]
    weights = train(optimizer, tensors(0, SHAPES), [POISON, *GRADIENTS[:3], POISON, *GRADIENTS[3:]])
    clipped = [real.clip_grad_norm(each, 0.5)[0] for each in GRADIENTS]
    assert_close(weights, applied(build(name, THEIRS), clipped))
    assert optimizer.metrics["skipped_steps"].item() == 2


def test_changes_reach_a_compiled_step(compiled):
    class Stepped(compat.Optimizer):
        def init_single(self, parameter, state):
            pass

        def apply_single(self, gradient, parameter, state):
            return parameter - self.learning_rate * gradient if self.on else parameter

    def script(compile_it):
        optimizer, weights = Stepped(), {"vector": mx.ones(3)}
        optimizer.learning_rate = 0.1
        step = stepper(optimizer, weights, compile_it)
        changes = [("on", True), ("on", True), ("learning_rate", 0.2), ("on", False)]
        changes += [("on", True), ("learning_rate", lambda step: mx.array(0.5))]
        for (name, value), each in zip(changes, GRADIENTS):
            setattr(optimizer, name, value)
            step({"vector": each["vector"]})
        return weights, optimizer.step

    assert_close(script(True), script(False))


def test_a_failure_changes_nothing():
    class Failing(OURS.Signum):
        def apply_single(self, gradient, parameter, state):
            new = super().apply_single(gradient, parameter, state)
            return new[0] if self.gain < 0 and new.ndim > 1 else new

    optimizer = Failing(0.1)
    weights = train(optimizer, tensors(0, SHAPES), GRADIENTS[:2])
    before = tree_map(lambda array: array + 0, (weights, optimizer.state))
    optimizer.gain = -1.0
    with pytest.raises(optim.GradientError, match=r"shape \(4, 3\) for 'matrix'"):
        optimizer.update(weights, GRADIENTS[2])
    assert_identical((weights, optimizer.state), before)


def test_masks_dtypes_and_late_parameters():
    model, optimizer = nn.Linear(2, 1), OURS.Signum(0.5)
    model.set_dtype(mx.bfloat16)
    parameters.freeze_weights(model, "weight", {"weight": mx.array([True, False])})
    old = model.parameters()
    optimizer.update(model, {"weight": mx.ones((1, 2))})
    optimizer.update(model, {"weight": mx.ones((1, 2)), "bias": mx.ones(1)})
    assert (model.weight == old["weight"]).tolist() == [[True, False]]
    assert model.bias.item() < old["bias"].item()
    assert model.weight.dtype == model.bias.dtype == mx.bfloat16


def test_an_empty_state_starts_again():
    optimizer = build("Decayed")
    first = applied(optimizer)
    optimizer.state = {}
    assert_identical(applied(optimizer), first)
    assert optimizer.memory(first) == 3 * 4 * 15 + 8 + 4


def test_a_subclass_that_overrides_no_hook_stays_fused():
    optimizer = build("Preset")
    optimizer.groups = {"vector": {"lr_scale": 0.0}}
    assert_identical(applied(optimizer)["vector"], tensors(0, SHAPES)["vector"])


def test_what_cannot_work_is_an_error():
    optimizer, untidy = build("Decayed"), build("Untidy")
    for name, value in {"groups": {"*": {"lr_scale": 2.0}}, "precision": "int8"}.items():
        with pytest.raises(optim.BuildError, match="no groups and no precision"):
            setattr(optimizer, name, value)
    with pytest.raises(optim.GradientError, match="update_single"):
        optimizer.update_single("w", mx.ones(1), mx.ones(1))
    untidy.skip_nonfinite = True
    with pytest.raises(optim.BuildError, match=r"cannot skip.*vector\.calls"):
        applied(untidy)
    with pytest.raises(NotImplementedError, match="init_single"):
        applied(compat.Optimizer())
    with pytest.raises(TypeError, match="_compute_rms"):
        type("Custom", (compat.Adafactor,), {"_compute_rms": abs})
    with pytest.raises(TypeError, match="apply_gradients"):
        type("Custom", (compat.MultiOptimizer,), {"apply_gradients": print})


def test_wrappers_and_whole_run_checkpoints(tmp_path):
    def wrapped():
        return training.Accumulate(build("Decayed"), 2)

    first, second, weights, restored = wrapped(), wrapped(), tensors(0, SHAPES), tensors(1, SHAPES)
    checkpoint.save(tmp_path / "run", train(first, weights, GRADIENTS[:3]), first)
    checkpoint.load(tmp_path / "run", restored, second)
    means = [tree_map(lambda a, b: (a + b) / 2, *GRADIENTS[i : i + 2]) for i in (0, 2, 4)]
    assert_close(train(second, restored, GRADIENTS[3:]), applied(build("Decayed", THEIRS), means))
