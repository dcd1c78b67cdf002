"""What mlx-lm, mlx-vlm, mflux and MLX's examples do to an optimizer, done to ours."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as real
import pytest
from mlx.utils import tree_flatten, tree_map, tree_unflatten

import mlx_optim as optim
from mlx_optim import compat
from support import assert_close, assert_identical, stepper


class Unfused(compat.AdamW):
    def apply_single(self, gradient, parameter, state):
        return super().apply_single(gradient, parameter, state)


every_adamw = pytest.mark.parametrize(
    "cls", [compat.AdamW, optim.AdamW, Unfused], ids=["compat", "main", "subclass"]
)


def network():
    """Two tensors of one shape, around a layer that has none, so that one kernel serves."""
    mx.random.seed(0)
    return nn.Sequential(nn.Linear(3, 3, bias=False), nn.ReLU(), nn.Linear(3, 3, bias=False))


def gradients(index):
    keys = iter(mx.random.split(mx.random.key(index)))
    return tree_map(lambda p: mx.random.normal(p.shape, key=next(keys)), network().parameters())


def expected(steps, optimizer=None):
    model, optimizer = network(), optimizer or real.AdamW(0.01)
    for index in range(steps):
        optimizer.update(model, gradients(index))
    return model.parameters()


@every_adamw
def test_keywords_counters_and_the_learning_rate(cls):
    def script(cls):
        model = network()
        optimizer = cls(learning_rate=0.01, betas=[0.8, 0.9], bias_correction=True)
        optimizer.init(model.trainable_parameters())
        first = dict(tree_flatten(optimizer.state))
        optimizer.update(model=model, gradients=gradients(0))
        optimizer.learning_rate = optimizer.learning_rate.item() / 2
        model.update(optimizer.apply_gradients(gradients=gradients(1), parameters=model))
        optimizer.learning_rate *= 0.5
        optimizer.update(model, gradients(2))
        return first, model.parameters(), optimizer.step.item(), optimizer.learning_rate.item()

    assert_close(script(cls), script(real.AdamW))


@every_adamw
@pytest.mark.parametrize("schedulers", [compat.schedulers, real.schedulers], ids=["ours", "mlx"])
def test_a_schedule_found_by_name(cls, schedulers):
    ours = cls(learning_rate=vars(schedulers)["cosine_decay"](0.1, 4))
    theirs = real.AdamW(real.cosine_decay(0.1, 4))
    assert_close(expected(3, ours), expected(3, theirs))
    assert ours.learning_rate.item() == pytest.approx(theirs.learning_rate.item())


@every_adamw
def test_a_saved_state_enters_a_compiled_step(cls, compiled, tmp_path):
    model, optimizer, file = network(), cls(0.01), tmp_path / "state.safetensors"
    step = stepper(optimizer, model, compile_it=True)
    step(gradients(0)), step(gradients(1))
    weights = model.parameters()
    mx.save_safetensors(file, dict(tree_flatten(optimizer.state)))
    step(gradients(7))
    for descending in (False, True):  # whichever order the file gives the keys in
        model.update(weights)
        optimizer.state = tree_unflatten(sorted(mx.load(file).items(), reverse=descending))
        step(gradients(2)), step(gradients(3))
        assert_close(model.parameters(), expected(4))
        assert optimizer.step.item() == 4


@every_adamw
def test_state_is_freed_and_restored(cls, either_mode):
    model, optimizer = network(), cls(0.01)
    step = stepper(optimizer, model, compile_it=True)
    step(gradients(0)), step(gradients(1))
    saved, optimizer.state = optimizer.state, []
    assert not tree_flatten(optimizer.state)
    with pytest.raises(optim.CheckpointError, match="released"):
        optimizer.update(model, gradients(2))
    optimizer.state = saved
    step(gradients(2)), step(gradients(3))
    assert_close(model.parameters(), expected(4))
    assert optimizer.step.item() == 4


class Descent(compat.Optimizer):
    def init_single(self, parameter, state):
        pass

    def apply_single(self, gradient, parameter, state):
        return parameter - 0.1 * gradient


@pytest.mark.parametrize("build", [lambda: compat.SGD(0.1), lambda: optim.Sgd(0.1), Descent])
def test_plain_sgd_compiles_without_its_state(build, compiled):
    model, optimizer = network(), build()
    step = mx.compile(lambda g: optimizer.update(model, g), inputs=model.state, outputs=model.state)
    for index in range(3):
        step(gradients(index))
    assert_close(model.parameters(), expected(3, real.SGD(0.1)))
    mx.eval(optimizer.state)


@every_adamw
def test_moments_that_a_compiled_step_would_lose_are_an_error(cls, compiled):
    model, optimizer = network(), cls(0.01)
    step = mx.compile(lambda g: optimizer.update(model, g), inputs=model.state, outputs=model.state)
    with pytest.raises(RuntimeError, match="does not capture"):
        step(gradients(0))
    assert_identical(expected(1, optimizer), expected(1, cls(0.01)))
