import pickle

import mlx.core as mx
import numpy as np
import pytest

import mlx_optim as optim
from mlx_optim import transforms
from support import as_numpy, assert_close, assert_identical, stepper, tensors

GRADIENTS, WEIGHTS = tensors(1), tensors(2)
G, W = as_numpy(GRADIENTS), as_numpy(WEIGHTS)
NORM = np.sqrt(sum(np.sum(g**2) for g in G.values()))


def unit_norms(x):
    return np.sqrt(np.sum(x**2, axis=tuple(range(1, x.ndim)) or None, keepdims=x.ndim > 0))


def clipped_globally(tree, limit):
    norm = np.sqrt(sum(np.sum(g**2) for g in tree.values()))
    return {k: g * min(1, limit / (norm + 1e-6)) for k, g in tree.items()}


def double(tree):
    return {key: 2 * g for key, g in tree.items()}


CASES = [
    (transforms.clip_by_global_norm(1.5), clipped_globally(G, 1.5)),
    (transforms.clip_by_global_norm(100), G),
    (transforms.clip_by_value(0.5), {k: g.clip(-0.5, 0.5) for k, g in G.items()}),
    (
        transforms.clip_by_norm(2),
        {k: g * min(1, 2 / np.linalg.norm(g.ravel())) for k, g in G.items()},
    ),
    (
        transforms.adaptive_clip(0.9, eps=1.0),
        {
            k: g * np.minimum(1, 0.9 * np.maximum(unit_norms(W[k]), 1) / unit_norms(g))
            for k, g in G.items()
        },
    ),
    (
        transforms.centralize(),
        {
            k: g - g.mean(tuple(range(1, g.ndim)), keepdims=True) * (g.ndim > 1)
            for k, g in G.items()
        },
    ),
    (transforms.chain(double, transforms.clip_by_global_norm(9)), clipped_globally(double(G), 9)),
    (transforms.chain(transforms.clip_by_global_norm(1), double), double(clipped_globally(G, 1))),
]


@pytest.mark.parametrize(("transform", "expected"), CASES, ids=[repr(t)[:20] for t, _ in CASES])
def test_alone_and_in_an_optimizer(transform, expected):
    assert_close(pickle.loads(pickle.dumps(transform))(GRADIENTS, WEIGHTS), expected)
    optimizer = optim.Sgd(1.0, transforms=[transform], skip_nonfinite=True)
    assert_close(optimizer.apply_gradients(GRADIENTS, WEIGHTS), {k: W[k] - expected[k] for k in W})
    assert optimizer.metrics["grad_norm"].item() == pytest.approx(NORM)


@pytest.mark.parametrize(
    ("gradients", "norm"),
    [
        ([mx.ones(1, mx.bfloat16)] * 1000, 1000**0.5),
        ([mx.full(4, 1e20)], 2e20),
        ([mx.full(4, 1e-25)], 2e-25),
        ([mx.full(4, 6e4, mx.float16)], 1.2e5),
        ([mx.full(90_000, -1e30), mx.ones(3), mx.zeros(0), None], 3e32),
        ([], 0),
    ],
)
def test_the_global_norm_is_right_at_the_extremes(gradients, norm, either_mode):
    clipped, measured = optim.clip_grad_norm(gradients, 1.0)
    assert measured.item() == pytest.approx(norm, rel=1e-3, abs=0)
    arrays = [g for g in clipped if g is not None]
    assert [g.dtype for g in arrays] == [g.dtype for g in gradients if g is not None]
    assert np.sqrt(sum(np.sum(g**2) for g in as_numpy(arrays).values())) == pytest.approx(
        min(norm, 1), rel=4e-3
    )


@pytest.mark.parametrize(
    ("transform", "gradient", "skipped"),
    [
        (transforms.clip_by_value(1.0), mx.inf, True),
        (transforms.clip_by_global_norm(1.0), mx.nan, True),
        (transforms.clip_by_global_norm(1.0), 1e25, False),
        (lambda tree: {"w": mx.log(tree["w"])}, -1.0, True),
    ],
)
def test_the_guard_looks_before_and_after_transforms(transform, gradient, skipped):
    optimizer, model = (
        optim.Sgd(1.0, transforms=[transform], skip_nonfinite=True),
        {"w": mx.zeros(1)},
    )
    optimizer.update(model, {"w": mx.array([gradient])})
    assert model["w"].item() == pytest.approx(0 if skipped else -1)
    assert optimizer.metrics["skipped_steps"].item() == skipped


def test_a_limit_may_be_a_schedule():
    optimizer = optim.Sgd(
        1.0, transforms=transforms.clip_by_value(optim.schedules.linear_schedule(1, 3, 2))
    )
    steps = [
        optimizer.apply_gradients([mx.array(9.0)], [mx.array(0.0)])[0].item() for _ in range(3)
    ]
    assert steps == [-1, -2, -3]


def test_noise_is_truncated_fresh_and_reproducible(either_mode):
    def draws(optimizer):
        model = {key: mx.zeros(5000) for key in "ab"}
        step = stepper(optimizer, model, compile_it=True)
        for _ in range(4):
            model.update({key: mx.zeros(5000) for key in model})
            step(dict(model))
            yield from map(np.array, model.values())

    optimizer = optim.Sgd(1.0, transforms=[transforms.gradient_noise(0.5)])
    twin = optimizer.clone()
    noise = np.stack(list(draws(optimizer)))
    assert abs(noise).max() <= 1.0
    assert noise.std() == pytest.approx(0.5 * 0.8796, rel=0.02)  # a normal cut at ±2 deviations
    assert abs(np.corrcoef(noise) - np.eye(8)).max() < 0.06
    assert_identical(list(draws(twin)), list(noise))


@pytest.mark.parametrize("broken", [lambda tree: None, lambda tree: {"w": mx.ones(2)}])
def test_a_function_that_returns_the_wrong_tree_is_refused(broken):
    with pytest.raises(optim.GradientError, match=r"must have shape \(1,\) at 'w'"):
        optim.Sgd(1.0, transforms=[broken]).update({"w": mx.ones(1)}, {"w": mx.ones(1)})


def test_a_negative_limit_is_refused():
    with pytest.raises(optim.BuildError, match="max_norm must be"):
        transforms.clip_by_global_norm(-1)
    with pytest.raises(optim.BuildError, match="schedule for max_norm at step 0"):
        transforms.clip_by_global_norm(optim.schedules.constant(-1))
