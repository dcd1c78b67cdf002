"""`mlx_optim.compat` beside the real `mlx.optimizers`: names, numbers and state."""

import inspect
import pickle

import mlx.core as mx
import mlx.optimizers as real
import pytest
from mlx.utils import tree_flatten, tree_unflatten

import mlx_optim as optim
from mlx_optim import compat
from mlx_optim.compat.schedulers import cosine_decay
from support import assert_close, assert_identical, gradient_stream, tensors, train

CASES = [
    ("SGD", (0.01,), {}),
    ("SGD", (0.01, 0.9, 0.1, 0.2), {}),
    ("SGD", (0.01,), {"momentum": 0.9, "nesterov": True}),
    ("RMSprop", (0.01,), {}),
    ("RMSprop", (0.01, 0.9), {"eps": 1e-2}),
    ("Adagrad", (0.1, 1e-2), {}),
    ("AdaDelta", (1.0,), {}),
    ("Adam", (0.01, [0.8, 0.9], 1e-3, True), {}),
    ("AdamW", (0.01,), {}),
    ("AdamW", (0.01, [0.8, 0.9], 1e-3, 0.3, True), {}),
    ("Adamax", (0.01,), {}),
    ("Lion", (0.01,), {"weight_decay": 0.1}),
    ("Adafactor", (), {}),
    ("Adafactor", (0.01,), {"beta_1": 0.9, "weight_decay": 0.1, "relative_step": False}),
    ("Muon", (0.02,), {}),
    ("Muon", (0.02, 0.8, 0.1, False, 3), {}),
]
every_case = pytest.mark.parametrize("name, args, kwargs", CASES)
SHAPES = {"scalar": (), "vector": (5,), "matrix": (4, 3), "conv": (3, 2, 4, 2)}


def public(module):
    """What a module of MLX defines, without what it only imports."""
    own = inspect.getmembers(module, callable)
    return {n for n, x in own if n[0] != "_" and x.__module__.startswith("mlx.optimizers")}


def run(optimizer, gradients, parameters=None):
    parameters = parameters or tensors(0, SHAPES)
    for each in gradients:
        parameters = optimizer.apply_gradients(each, parameters)
    return parameters


def layout(optimizer):
    return {key: (array.shape, array.dtype) for key, array in tree_flatten(optimizer.state)}


def test_every_public_name_is_there():
    assert public(real) | {"optimizers", "schedulers"} == set(compat.__all__)
    assert public(real.schedulers) == set(compat.schedulers.__all__)
    assert public(real.optimizers) == set(compat.optimizers.__all__)


@pytest.mark.parametrize("name", sorted(public(real)))
def test_signatures_and_defaults_are_mlx_s(name):
    def positional(function):
        return [
            (p.name, tuple(p.default) if isinstance(p.default, list) else p.default)
            for p in inspect.signature(function).parameters.values()
            if p.kind == p.POSITIONAL_OR_KEYWORD
        ]

    assert positional(getattr(compat, name)) == positional(getattr(real, name))


def test_classes_are_related_as_in_mlx():
    names = [name for name in public(real) if inspect.isclass(getattr(real, name))]

    def relations(m):
        return {(a, b) for a in names for b in names if issubclass(getattr(m, a), getattr(m, b))}

    assert relations(compat) == relations(real)
    assert isinstance(compat.Adam(0.1), compat.Optimizer)


@every_case
def test_numbers_attributes_and_state_are_mlx_s(name, args, kwargs):
    ours, theirs = (getattr(module, name)(*args, **kwargs) for module in (compat, real))
    gradients = gradient_stream(20, SHAPES)
    assert_close(run(ours, gradients), run(theirs, gradients), atol=1e-6)
    for attribute, value in vars(theirs).items():
        if not attribute.startswith("_"):
            assert getattr(ours, attribute) == (tuple(value) if type(value) is list else value)
    state = dict(tree_flatten(ours.state))
    if not args:  # Adafactor reports its own learning rate, where MLX has none
        del state["learning_rate"]
    assert_close(state, dict(tree_flatten(theirs.state)), atol=1e-6)
    assert layout(theirs).items() <= layout(ours).items()


@every_case
@pytest.mark.parametrize("source, target", [(real, compat), (compat, real)])
def test_a_run_moves_between_the_libraries(name, args, kwargs, source, target, tmp_path):
    first, second, unbroken = (getattr(m, name)(*args, **kwargs) for m in (source, target, real))
    gradients, file = gradient_stream(6, SHAPES), tmp_path / "state.safetensors"
    halfway = run(first, gradients[:3])
    mx.save_safetensors(file, dict(tree_flatten(first.state)))
    second.state = tree_unflatten(list(mx.load(file).items()))
    assert_close(run(second, gradients[3:], halfway), run(unbroken, gradients), atol=1e-6)


def test_multi_optimizer_is_mlx_s():
    def build(module):
        parts = [module.Muon(0.02), module.AdamW(module.cosine_decay(0.01, 9))]
        return module.MultiOptimizer(parts, [lambda path, array: array.ndim > 1])

    ours, theirs, gradients = build(compat), build(real), gradient_stream(6, SHAPES)
    a, b = run(ours, gradients[:3]), run(theirs, gradients[:3])
    assert layout(ours) == layout(theirs)
    ours.state, theirs.state = (tree_unflatten(tree_flatten(o.state)) for o in (theirs, ours))
    expected = run(build(real), gradients)
    assert_close(run(ours, gradients[3:], b), expected)
    assert_close(run(theirs, gradients[3:], a), expected)


def test_schedules_and_clipping_are_mlx_s():
    def schedules(m):
        warm = m.join_schedules([m.linear_schedule(0, 1, 4), m.cosine_decay(1, 8, 0.1)], [5])
        return [warm, m.exponential_decay(1, 0.9), m.step_decay(1, 0.5, 3)]

    steps = mx.arange(16, dtype=mx.uint64)
    assert_close(*([f(steps) for f in schedules(m.schedulers)] for m in (compat, real)))
    assert_close(*(m.clip_grad_norm(grads=tensors(0), max_norm=0.5) for m in (compat, real)))


@pytest.mark.parametrize(
    "build",
    [
        lambda m: m.SGD(0.1, nesterov=True),
        lambda m: m.SGD(0.1, 0.9, dampening=0.1, nesterov=True),
        lambda m: m.RMSprop(0.1, eps=0),
        lambda m: m.RMSprop(0.1, alpha=-1),
        lambda m: m.Adagrad(0.1, eps=0),
        lambda m: m.AdaDelta(0.1, eps=0),
        lambda m: m.Adam(0.1, betas=[0.9, 1.0]),
        lambda m: m.Adam(0.1, weight_decay=0.1),
        lambda m: m.Adam(0.1, [0.9, 0.99], 1e-8, True, 0.1),
        lambda m: m.Adam(0.1, learning_rate=0.1),
        lambda m: m.Adam(),
        lambda m: m.Lion(0.1, betas=[-0.1, 0.9]),
        lambda m: m.MultiOptimizer([m.SGD(0.1)], [lambda *_: True]),
        lambda m: m.clip_grad_norm({}, -1),
        lambda m: m.cosine_decay(1, 0),
        lambda m: m.step_decay(1, 0.5, 0),
    ],
)
def test_what_mlx_rejects_is_rejected(build):
    with pytest.raises((ValueError, TypeError)):
        build(real)
    with pytest.raises(optim.BuildError):
        build(compat)


def test_common_options_and_other_spellings():
    common = {
        "transforms": [optim.transforms.clip_by_global_norm(1.0)],
        "groups": {"vector": {"lr_scale": 3.0}},
        "skip_nonfinite": True,
        "precision": "bfloat16",
    }
    ours = compat.AdamW(lr=cosine_decay(0.1, 5), epsilon=1e-3, **common)
    main = optim.AdamW(cosine_decay(0.1, 5), eps=1e-3, **common)
    ours, gradients = pickle.loads(pickle.dumps(ours)), gradient_stream(3)
    assert_identical(train(ours, tensors(0), gradients), train(main, tensors(0), gradients))
    assert compat.Lion.builder(0.1).weight_decay(0.5).build().betas == (0.9, 0.99)


def test_attributes_can_be_assigned_under_mlx_s_names():
    optimizer = compat.Adafactor(beta_1=0.5)
    optimizer.beta_1, optimizer.run_name = 0.8, "a note"
    assert (optimizer.beta1, optimizer.run_name) == (0.8, "a note")
    with pytest.raises(optim.BuildError, match="weight_decay"):
        optimizer.weight_decy = 0.1
    with pytest.raises(optim.BuildError, match="subclass"):
        optimizer.apply_single = print


@pytest.mark.parametrize("pair", [(compat.SGD, optim.Sgd), (compat.RMSprop, optim.RmsProp)])
@pytest.mark.parametrize("order", [1, -1])
def test_files_move_between_compat_and_the_main_classes(pair, order, tmp_path):
    (first, second), gradients = (cls(0.01) for cls in pair[::order]), gradient_stream(4, SHAPES)
    halfway = run(first, gradients[:2])
    first.save(tmp_path / "state")
    second.load(tmp_path / "state")
    assert_identical(run(second, gradients[2:], halfway), run(first, gradients[2:], halfway))
    assert second.step.item() == 4


def test_the_idle_velocity_takes_no_memory():
    weights = {"w": mx.zeros((1000, 1000))}
    mx.eval(weights)
    before, optimizer = mx.get_active_memory(), compat.SGD(0.1)
    optimizer.init(weights)
    assert optimizer.state["w"]["v"].shape == (1000, 1000)
    assert mx.get_active_memory() - before < 100_000


def test_a_half_precision_run_of_mlx_can_go_on_in_float32():
    theirs, ours = real.AdamW(0.01), compat.AdamW(0.01, precision="float32")
    gradients = gradient_stream(4, SHAPES, mx.bfloat16)
    halfway = run(theirs, gradients[:3], tensors(0, SHAPES, mx.bfloat16))
    ours.state = tree_unflatten(tree_flatten(theirs.state))
    weights = run(ours, gradients[3:], halfway)
    assert_close(weights, run(theirs, gradients[3:], halfway), rtol=2**-7, atol=2**-10)
    assert (weights["matrix"].dtype, ours.state["matrix"]["v"].dtype) == (mx.bfloat16, mx.float32)


@pytest.mark.parametrize("precision", ["bfloat16", "int8", "int4"])
def test_plain_sgd_has_no_state_at_a_low_precision(precision, tmp_path):
    model, path = {"w": mx.ones(4096)}, tmp_path / "state"
    optimizer, with_idle_slot = compat.SGD(0.25, precision=precision), compat.SGD(0.25)
    assert optimizer.memory(model) < 100
    with_idle_slot.update(model, {"w": mx.ones(4096)})
    with_idle_slot.save(path)
    optimizer.load(path)
    optimizer.update(model, {"w": mx.ones(4096)})
    optimizer.save(path)
    assert set(model["w"].tolist()) == {0.5} and path.stat().st_size < 4096
