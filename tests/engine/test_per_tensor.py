"""The guard and clipping for each tensor alone."""

import mlx.core as mx
import numpy as np
import pytest

import mlx_optim as optim
from mlx_optim.training import Accumulate, Ema
from mlx_optim.transforms import clip_by_global_norm, clip_by_norm, clip_by_value
from support import RULES, assert_close, assert_identical, build, gradient_stream, tensors, train

SHAPES = {"a": (4, 3), "b": (4, 3)}
APART = {"skip_nonfinite": "per_tensor"}


def spoilt(steps, bad, shapes=SHAPES, dtype=mx.float32):
    """Gradients with a NaN in each (step, name) of `bad`, and the same with those left out."""
    stream = list(enumerate(gradient_stream(steps, shapes, dtype)))
    return (
        [{k: g * mx.nan if (n, k) in bad else g for k, g in each.items()} for n, each in stream],
        [{k: g for k, g in each.items() if (n, k) not in bad} for n, each in stream],
    )


@pytest.mark.parametrize("name", [name for name in RULES if name != "Prodigy"])
def test_a_tensor_sits_out_as_if_it_had_no_gradient(name):
    with_nan, without = spoilt(4, {(0, "a"), (2, "b")})
    optimizer = build(name, **APART)
    model = train(optimizer, tensors(0, SHAPES), with_nan)
    assert_close(model, train(build(name), tensors(0, SHAPES), without))
    assert [optimizer.metrics[key].item() for key in ("skipped_tensors", "skipped_steps")] == [2, 0]


WRAPPINGS = {
    "plain": lambda make: make(**APART),
    "multi": lambda make: optim.MultiOptimizer([make(), make()], ["a"], **APART),
    "multi of guarded parts": lambda make: optim.MultiOptimizer([make(**APART), make()], ["a"]),
    "wrapped": lambda make: Ema(Accumulate(make(**APART), 1)),
    "sharded": lambda make: optim.distributed.Sharded(make(**APART)),
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
@pytest.mark.parametrize("compile_it", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_wrapped_compiled_and_resumed(wrapping, compile_it, either_path, tmp_path):
    def make(**options):
        return optim.AdamW(0.1, bias_correction=True, **options)

    if compile_it:
        mx.enable_compile()
    with_nan, without = spoilt(5, {(1, "a"), (2, "a"), (2, "b"), (4, "b")})
    first, second = WRAPPINGS[wrapping](make), WRAPPINGS[wrapping](make)
    model = train(first, tensors(0, SHAPES), with_nan[:3], compile_it)
    first.save(tmp_path / "state")
    second.load(tmp_path / "state")
    train(second, model, with_nan[3:], compile_it)
    assert_close(model, train(make(), tensors(0, SHAPES), filter(None, without)))
    counts = [second.metrics[key].item() for key in ("skipped_tensors", "skipped_steps")]
    assert (counts, second.step.item()) == ([4, 1], 4)


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_half_precision_weights_and_slots_keep_their_bits(precision, either_path):
    shapes = {"a": (40, 32), "b": (40, 32)}
    optimizer = optim.AdamW(0.1, precision=precision, transforms=[clip_by_norm(1.0)], **APART)
    stream = spoilt(2, {(1, "a")}, shapes, mx.bfloat16)[0]
    model = train(optimizer, tensors(0, shapes, mx.bfloat16), stream[:1])
    kept, other = [model["a"], dict(optimizer.state["a"])], model["b"]
    train(optimizer, model, stream[1:])
    assert_identical([model["a"], optimizer.state["a"]], kept)
    assert mx.mean(model["b"] != other) > 0.9


@pytest.mark.parametrize("guard", [False, True, "per_tensor"])
def test_each_tensor_is_clipped_by_its_own_norm(guard, either_path):
    optimizer = optim.Sgd(1.0, transforms=[clip_by_norm(1.0)], skip_nonfinite=guard)
    gradients = [mx.array([3.0, 4.0]), mx.array([0.3, 0.4]), mx.array([0.0, 12.0])]
    model = train(optimizer, [mx.zeros(2) for _ in gradients], [gradients])
    assert_close(model, [np.array(x) for x in ([-0.6, -0.8], [-0.3, -0.4], [0, -1])])
    if guard:
        assert optimizer.metrics["grad_norm"].item() == pytest.approx(np.hypot(13, 0.5))


@pytest.mark.parametrize(
    ("transforms", "expected"),
    [
        ([clip_by_global_norm(2.5)], [0, -1.5, -2]),
        ([clip_by_value(3.5)], [0, -3, -3.5]),
        ([clip_by_norm(3.0), clip_by_global_norm(2**0.5)], [0, -1, -1]),
        ([lambda g: [g[0], g[1] * mx.nan, g[2]]], [0, 0, -4]),
    ],
)
def test_other_transforms_neither_hide_nor_spread_a_bad_gradient(transforms, expected):
    gradients = [mx.array(x) for x in (mx.inf, 3.0, 4.0)]
    optimizer = optim.Sgd(1.0, transforms=transforms, **APART)
    model = train(optimizer, [mx.zeros(()) for _ in gradients], [gradients])
    assert [weight.item() for weight in model] == pytest.approx(expected, abs=1e-5)


def test_when_false_counts_nothing():
    optimizer, model = optim.Sgd(1.0, **APART), [mx.zeros(1), mx.zeros(1)]
    optimizer.update(model, [mx.ones(1), mx.full(1, mx.nan)], when=mx.array(False))
    assert not any(x.any() for x in (*model, optimizer.step, *optimizer.metrics.values()))


def test_an_accumulator_under_the_guard_leaves_out_one_micro_batch():
    parts = [Accumulate(optim.Sgd(1.0), 2), optim.Sgd(1.0)]
    stream = [[mx.array(mx.nan), mx.array(1.0)], [mx.array(4.0), mx.array(1.0)]]
    model = train(optim.MultiOptimizer(parts, ["0"], **APART), [mx.zeros(())] * 2, stream)
    assert [weight.item() for weight in model] == [-2, -2]


class Unfused(optim.compat.SGD):
    def apply_single(self, gradient, parameter, state):
        return parameter - gradient


@pytest.mark.parametrize("kind", [optim.Prodigy, optim.LBFGS, Unfused])
def test_an_optimizer_that_cannot_have_it_says_so(kind):
    with pytest.raises(optim.BuildError, match="cannot leave one tensor out"):
        kind(1.0, **APART)
    if kind is not optim.LBFGS:
        with pytest.raises(optim.BuildError, match="cannot leave one tensor out"):
            optim.MultiOptimizer([kind(1.0)], **APART).update([mx.ones(1)], [mx.ones(1)])


def test_a_driver_that_counts_invalid_steps_gives_the_guard_back():
    optimizer, model = optim.Sgd(1.0, skip_nonfinite=" Per-Tensor"), [mx.ones(1)]
    config = {"optimizer": optimizer, "num_allowed_consec_invalid_gradient_steps": 1}
    optim.training.Updater(config=config, network=model)
    assert optimizer.skip_nonfinite is True
    optim.training.Updater(config={"optimizer": optimizer}, network=model)
    assert optimizer.skip_nonfinite == "per_tensor"


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_skipped_tensor_stays_out_of_an_inner_global_norm(is_nested):
    def make(**guard):
        clip = {"transforms": [clip_by_global_norm(0.1)]}
        parts = [optim.Sgd(0.1), optim.Sgd(0.1)]
        inner = optim.MultiOptimizer(parts, ["b"], **clip) if is_nested else optim.Sgd(0.1, **clip)
        return optim.MultiOptimizer([optim.Sgd(0.1), inner], ["a"], **guard)

    shapes = SHAPES | {"c": (4, 3)}
    with_nan, without = spoilt(2, {(1, "b")}, shapes)
    actual = train(make(**APART), tensors(0, shapes), with_nan)
    assert_close(actual, train(make(), tensors(0, shapes), without))


def test_a_part_with_the_global_guard_skips_the_whole_step():
    parts = [optim.Sgd(0.1), optim.Sgd(0.1, skip_nonfinite=True)]
    optimizer = optim.MultiOptimizer(parts, ["a"], **APART)
    assert_identical(
        train(optimizer, tensors(0, SHAPES), spoilt(1, {(0, "b")})[0]), tensors(0, SHAPES)
    )
    assert optimizer.metrics["skipped_steps"].item() == 1
