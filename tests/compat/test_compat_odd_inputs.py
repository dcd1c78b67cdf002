"""What `mlx.optimizers` accepts without a fault, `compat` accepts with the same result."""

import pickle

import mlx.core as mx
import mlx.optimizers as real
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map, tree_unflatten

import mlx_optim as optim
from mlx_optim import compat
from support import assert_close, gradient_stream, tensors

SHAPES = {"vector": (5,), "matrix": (4, 3)}
GRADIENTS = gradient_stream(3, SHAPES)
NAMES = ["SGD", "RMSprop", "Adagrad", "AdaDelta", "Adam", "AdamW", "Adamax", "Lion", "Muon"]


def run(optimizer, parameters=None):
    parameters = parameters or tensors(0, SHAPES)
    for each in GRADIENTS:
        parameters = optimizer.apply_gradients(each, parameters)
    return parameters


def assert_alike(program):
    assert_close(program(compat), program(real))


def multi(m):
    return m.MultiOptimizer([m.SGD(-0.1), m.Adam(-0.1)], [lambda _, g: g.ndim > 1])


def subclassed(m):
    class Own(m.Adam):
        def apply_single(self, gradient, parameter, state):
            return super().apply_single(2 * gradient, parameter, state)

    return Own(-0.1)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *((name, {"learning_rate": -0.1}) for name in NAMES),
        ("SGD", {"momentum": -0.5}),
        ("SGD", {"momentum": 1.5, "dampening": 1.5}),
        ("SGD", {"momentum": 0.9, "dampening": -0.5, "weight_decay": -0.1}),
        ("SGD", {"momentum": True, "weight_decay": False, "nesterov": None}),
        ("SGD", {"learning_rate": lambda step: mx.array([-0.1])}),
        ("AdamW", {"weight_decay": -0.1, "bias_correction": 2}),
        ("Lion", {"weight_decay": -0.1}),
        ("Muon", {"momentum": 1.0}),
        ("Muon", {"momentum": -0.5, "weight_decay": -0.1, "ns_steps": -1}),
        ("Adafactor", {"learning_rate": -0.1, "relative_step": False, "weight_decay": -0.1}),
        ("Adafactor", {"learning_rate": None, "beta_1": -0.1, "clip_threshold": np.inf}),
        ("Adafactor", {"learning_rate": None, "clip_threshold": -1, "eps": (1e-30, -1)}),
    ],
)
def test_options_that_the_main_classes_refuse(name, arguments, either_path):
    assert_alike(lambda m: run(getattr(m, name)(**{"learning_rate": 0.1} | arguments)))


@pytest.mark.parametrize(
    ("build", "name", "value"),
    [
        (lambda m: m.Adam(0.1), "learning_rate", mx.array(-0.2)),
        (multi, "learning_rate", -0.2),
        (subclassed, "learning_rate", -0.2),
        (lambda m: m.SGD(0.1, 0.9, nesterov=True), "momentum", 0),
    ],
)
def test_such_options_assigned(build, name, value, either_path):
    def program(m):
        halfway = run(optimizer := build(m))
        setattr(optimizer, name, value)
        return run(optimizer, halfway)

    assert_alike(program)


def test_a_negative_learning_rate_reaches_a_step_that_only_reads_the_state(compiled, either_path):
    optimizer, ones = compat.SGD(-1.0), {"w": mx.ones(5)}
    step = mx.compile(
        lambda g: optimizer.apply_gradients(g, {"w": mx.ones(5)}), inputs=optimizer.state
    )
    assert_close(step(ones), {"w": np.full(5, 2)})
    optimizer.learning_rate = -2.0
    for _ in range(3):
        assert_close(step(ones), {"w": np.full(5, 3)})


def test_a_negative_learning_rate_is_saved_and_keeps_its_ratios(tmp_path):
    saved = compat.MultiOptimizer([compat.SGD(-0.5), compat.SGD(-0.25)], ["vector"])
    saved.learning_rate = -1.0
    saved.save(tmp_path / "state")
    loaded = compat.MultiOptimizer([compat.SGD(1), compat.SGD(1)], ["vector"])
    loaded.load(tmp_path / "state")
    assert [part.lr for part in loaded.optimizers] == [-1.0, -0.5]


def test_a_main_class_inside_still_refuses_a_negative_learning_rate():
    mixed = compat.MultiOptimizer([compat.SGD(0.5), optim.Sgd(0.25)], ["vector"])
    with pytest.raises(optim.BuildError, match="learning_rate"):
        mixed.learning_rate = -1.0
    assert [part.lr for part in mixed.optimizers] == [0.5, 0.25]


@pytest.mark.parametrize("name", ["RMSprop", "Adagrad", "AdaDelta"])
@pytest.mark.parametrize("eps", [0.0, -1.0])
def test_a_bad_eps_is_refused_in_mlxs_words(name, eps):
    for module in (real, compat):
        with pytest.raises(ValueError, match="should be >0"):
            getattr(module, name)(0.1, eps=eps)


@pytest.mark.parametrize(
    "build",
    [lambda m: m.RMSprop(0.1, 1.5), lambda m: m.AdaDelta(0.1, 1.5), lambda m: m.SGD(np.nan)],
)
def test_what_gives_nan_in_mlx_is_refused(build):
    assert mx.isnan(run(build(real))["vector"]).all()
    with pytest.raises(optim.BuildError):
        build(compat)


@pytest.mark.parametrize(
    ("gradients", "parameters"),
    [
        (mx.ones(2), mx.array([1.0, 2.0])),
        ({"a": mx.array(1.0), "b": [mx.ones(2)]}, {"a": 3.0, "b": [np.ones(2, np.float32)]}),
    ],
)
def test_parameters_that_are_no_tree_of_arrays(gradients, parameters, either_path):
    assert_alike(lambda m: m.SGD(0.1).apply_gradients(gradients, parameters))


def test_a_scripts_own_entries_stay_in_the_state(either_path):
    def program(m):
        halfway, second = run(first := m.Adam(0.1)), m.Adam(0.1)
        first.state["epoch"], first.state["best"] = 3, mx.array(0.5)
        second.state["stale"] = 1
        second.state = tree_unflatten(tree_flatten(first.state))
        return [run(second, halfway), dict(tree_flatten(second.state))]

    assert_alike(program)


@pytest.mark.parametrize(
    "gradients",
    [
        {"a": [mx.array([10, 20])], "b": mx.array([30], mx.uint32)},
        [mx.array([3, 4]), mx.array([1.0], mx.float16)],
        mx.array([True, True]),
    ],
)
@pytest.mark.parametrize("max_norm", [1.0, 100])
def test_integer_gradients_are_clipped(gradients, max_norm, either_path):
    ours, theirs = (m.clip_grad_norm(gradients, max_norm) for m in (compat, real))
    assert_close(ours, theirs)
    assert tree_map(lambda x: x.dtype, ours) == tree_map(lambda x: x.dtype, theirs)


def test_float64_gradients_are_clipped_in_float64():
    with mx.stream(mx.cpu):
        clipped, norm = compat.clip_grad_norm([mx.array(np.array([0.3, 0.4]), mx.float64)], 1.0)
        assert_close([clipped, norm], [[np.array([0.3, 0.4])], 0.5], rtol=1e-14, atol=0)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda m: m.cosine_decay(1, 7.5),
        lambda m: m.cosine_decay(1, decay_steps=np.inf),
        lambda m: m.linear_schedule(0, 1, 0.1 * 25),
        lambda m: m.step_decay(1, 0.5, 2.5),
        lambda m: m.exponential_decay(1, -0.5),
        lambda m: m.join_schedules([m.linear_schedule(0, 1, 2.5), m.cosine_decay(1, 5)], [2.5]),
    ],
)
def test_schedules_with_odd_numbers(schedule, either_path):
    assert_alike(lambda m: [schedule(m)(mx.arange(9)), run(m.SGD(schedule(m)))])


@pytest.mark.parametrize(
    "schedule",
    [
        lambda: compat.cosine_decay("fast", 7.5),
        lambda: compat.cosine_decay(1, 0.5),
        lambda: compat.cosine_decay(1, np.nan),
        lambda: compat.cosine_decay(1, decay_step=5),
        lambda: compat.join_schedules([0.1, 0.2], [2]),
        lambda: compat.join_schedules([abs, abs, abs], [4, 2]),
    ],
)
def test_unsound_schedules_are_still_refused(schedule):
    with pytest.raises(optim.BuildError):
        schedule()


def test_the_schedules_and_their_functions_pickle():
    make, made = pickle.loads(pickle.dumps((compat.cosine_decay, compat.cosine_decay(1, 5))))
    assert make(1, 5) == made == optim.schedules.cosine_decay(1, 5)


# What the manual states instead


def test_adadelta_without_eps_would_never_move():
    theirs = real.AdaDelta(0.1)
    theirs.eps = 0.0
    assert_close(run(theirs), tensors(0, SHAPES), rtol=0, atol=0)
    with pytest.raises(optim.AdaDeltaBuildError, match="eps"):
        optim.AdaDelta(0.1, eps=0)


def test_a_float64_weight_takes_a_float32_step(either_path):
    with mx.stream(mx.cpu):
        model = {"w": mx.array(1.0, mx.float64)}
        optim.Sgd(0.1).update(model, dict(model))
        assert model["w"].item() == 1 - float(np.float32(0.1))
