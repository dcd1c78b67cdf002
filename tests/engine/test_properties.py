"""One table of properties that every optimizer must have."""

import copy
import dataclasses
import pickle

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers
import numpy as np
import pytest

import mlx_optim as optim
from mlx_optim.tree.paths import flatten
from reference import SETTINGS, run_reference
from support import (
    RULES,
    SHAPES,
    as_numpy,
    assert_close,
    assert_identical,
    build,
    every_rule,
    gradient_stream,
    tensors,
    train,
)

STEPS = gradient_stream(50)
CASES = [
    pytest.param(n, s, id=f"{n}-{i}") for n in RULES for i, s in enumerate(SETTINGS.get(n, [{}]))
]


@pytest.mark.parametrize(("name", "options"), CASES)
def test_matches_the_float64_reference(name, options, monkeypatch, either_path):
    if getattr(optim, name).RANDOM:
        mx.disable_compile()  # or other tests would be handed a cached trace without noise
        monkeypatch.setattr(mx.random, "normal", lambda shape, key: mx.zeros(shape))
    trained = train(getattr(optim, name)(**options), tensors(0), STEPS)
    assert_close(trained, run_reference(name, options, tensors(0), STEPS))


IN_MLX = [
    ("Sgd", "SGD", {"momentum": 0.9, "weight_decay": 0.1, "dampening": 0.2}, {}),
    ("Sgd", "SGD", {"momentum": 0.9, "nesterov": True}, {}),
    ("RmsProp", "RMSprop", {}, {}),
    ("AdaGrad", "Adagrad", {}, {}),
    ("AdaDelta", "AdaDelta", {"rho": 0.99}, {}),
    ("Adam", "Adam", {}, {}),
    ("AdamW", "AdamW", {"bias_correction": True}, {}),
    ("Adamax", "Adamax", {}, {}),
    ("Lion", "Lion", {"betas": [0.9, 0.999], "weight_decay": 0.1}, {}),
    ("Adafactor", "Adafactor", {"relative_step": False, "beta_1": 0.9, "weight_decay": 0.1}, {}),
    ("Muon", "Muon", {}, {"decoupled_weight_decay": False, "scale_by": "last_axes"}),
]


@pytest.mark.parametrize(("name", "their_name", "shared", "ours_only"), IN_MLX)
def test_matches_mlx_optimizers(name, their_name, shared, ours_only):
    theirs = getattr(mlx.optimizers, their_name)(learning_rate=0.01, **shared)
    ours = getattr(optim, name)(learning_rate=0.01, **shared, **ours_only)
    actual, expected = train(ours, tensors(0), STEPS), train(theirs, tensors(0), STEPS)
    if name == "Adafactor":  # MLX factors the last two axes, which here are not the largest
        del actual["conv"], expected["conv"]
    assert_close(actual, expected)


@pytest.mark.slow
@every_rule
def test_fused_and_user_compiled_agree_with_unfused(name, uncompiled):
    shapes = {"vector": (5,), "matrix": (4, 3)}  # each further shape costs kernel builds
    steps = gradient_stream(12, shapes)
    unfused = train(build(name), tensors(0, shapes), steps)
    mx.enable_compile()
    assert_close(train(build(name), tensors(0, shapes), steps), unfused)
    model, optimizer = tensors(0, shapes), build(name)
    optimizer.init(model)
    assert_close(train(optimizer, model, steps, compile_it=True), unfused)


@every_rule
def test_update_single_for_every_key_is_one_update(name, either_path):
    lr = optim.schedules.cosine_decay(SETTINGS[name][0].get("lr", 0.01), 20)
    whole, single, model = build(name, lr=lr), build(name, lr=lr), tensors(0)
    if single.TOTALS:
        with pytest.raises(optim.GradientError, match="cannot update one alone"):
            single.update_single("vector", model["vector"], model["vector"])
        return
    for gradients in STEPS[:12]:
        model = {key: single.update_single(key, gradients[key], p) for key, p in model.items()}
    assert_identical(model, train(whole, tensors(0), STEPS[:12]))
    assert single.step.item() == 12


@every_rule
def test_stacked_small_tensors_move_as_they_would_alone(name):
    shapes = {f"layer{i}": (4, 3) for i in range(4)}
    steps = gradient_stream(12, shapes)
    # A group of its own keeps a tensor out of the others' batch.
    apart = build(name, groups={key: {"lr_scale": 1.0} for key in shapes})
    expected = train(apart, tensors(0, shapes), steps)
    assert_close(train(build(name), tensors(0, shapes), steps), expected)


@every_rule
@pytest.mark.parametrize("duplicate", ["clone", "deepcopy", "pickle"])
def test_a_copy_is_independent_and_continues_alike(name, duplicate):
    original, model = build(name), tensors(0)
    train(original, model, STEPS[:3])
    copies = {"clone": type(original).clone, "deepcopy": copy.deepcopy}
    twin = copies.get(duplicate, lambda x: pickle.loads(pickle.dumps(x)))(original)
    twin_model, before = dict(model), as_numpy(twin.state)
    train(original, model, STEPS[3:6])
    original.lr = 0.5
    assert_identical(as_numpy(twin.state), before)
    assert_identical(train(twin, twin_model, STEPS[3:6]), model)


@every_rule
def test_a_skipped_batch_is_as_if_it_never_came(name, either_path):
    guarded, model = build(name, skip_nonfinite=True), tensors(0)
    for index, gradients in enumerate(STEPS[:12]):
        if index in (0, 5, 9):
            bad = {0: mx.nan, 5: -mx.inf, 9: 1e20}[index]
            weights = as_numpy(model)
            guarded.update(model, gradients | {"vector": mx.array([1, 1, bad, 1, 1])})
            assert_identical(model, weights)
        guarded.update(model, gradients)
    assert_identical(model, train(build(name), tensors(0), STEPS[:12]))
    assert (guarded.step.item(), guarded.metrics["skipped_steps"].item()) == (12, 3)


@every_rule
@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16], ids=str)
def test_half_precision_keeps_its_dtype_and_follows_float32(name, dtype, either_path):
    start = tensors(0, dtype=dtype)
    half = train(build(name, precision="float32"), dict(start), STEPS[:12])
    full = train(build(name), {k: p.astype(mx.float32) for k, p in start.items()}, STEPS[:12])
    assert {p.dtype for p in half.values()} == {dtype}
    assert_close(half, full, rtol=mx.finfo(dtype).eps, atol=1e-3)


@pytest.mark.slow
@every_rule
@pytest.mark.parametrize(("precision", "error"), [("bfloat16", 0.1), ("int8", 0.1), ("int4", 0.5)])
def test_low_precision_state_takes_nearly_the_same_path(name, precision, error, either_path):
    shapes = {"wide": (33, 35), "small": (5,)}
    start, steps = tensors(0, shapes), gradient_stream(12, shapes)
    low, full = build(name, precision=precision), build(name)
    moved = [np.array(train(o, dict(start), steps)["wide"] - start["wide"]) for o in (low, full)]
    assert np.linalg.norm(moved[0] - moved[1]) < error * np.linalg.norm(moved[1])
    held = [array for path, array in flatten(low.state) if path[-1] != "clock"]
    assert low.memory(start) == sum(array.nbytes for array in held)


@pytest.mark.slow
@every_rule
@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_guard_mask_and_half_precision_together_follow_the_float64_reference(
    name, precision, either_path, monkeypatch
):
    if getattr(optim, name).RANDOM:
        mx.disable_compile()
        monkeypatch.setattr(mx.random, "normal", lambda shape, key: mx.zeros(shape))
    shapes, frozen = {"w": (33, 33)}, np.arange(33 * 33).reshape(33, 33) % 5 == 0
    start = {"w": (tensors(0, shapes)["w"] / 64).astype(mx.bfloat16)}
    steps = gradient_stream(8, shapes, mx.bfloat16)
    model = nn.Module()
    model.w = start["w"]
    optim.parameters.freeze_weights(model, "w", {"w": mx.array(frozen)})
    bad = {"w": mx.where(mx.array(frozen), steps[0]["w"], mx.nan)}
    train(
        build(name, precision=precision, skip_nonfinite=True), model, [*steps[:3], bad, *steps[3:]]
    )

    expected = run_reference(
        name, SETTINGS[name][0], as_numpy(start), map(as_numpy, steps), {"w": frozen}
    )["w"]
    before, after = as_numpy(start)["w"], as_numpy(model)["w"]
    assert np.array_equal(after[frozen], before[frozen])
    rounding = np.linalg.norm(expected) * 2.0**-8 * (1 if precision == "float32" else 8**0.5)
    allowed = 1e-3 if precision == "float32" else 0.1
    assert np.linalg.norm(after - expected) < allowed * np.linalg.norm(expected - before) + rounding


@every_rule
def test_zero_gradients_and_zero_weights_stay_finite(name, either_path):
    zeros = {key: mx.zeros(shape) for key, shape in SHAPES.items()}
    model = train(build(name), dict(zeros), [zeros] * 12 + STEPS[:2])
    assert all(np.isfinite(p).all() for p in as_numpy(model).values())


@every_rule
def test_a_parameter_that_joins_late_starts_as_a_new_run_would(name):
    optimizer, model = build(name), tensors(0)
    if optimizer.TOTALS:
        pytest.skip("its step size depends on the other parameters")
    train(optimizer, model, [{"vector": step["vector"]} for step in STEPS[:7]])
    train(optimizer, model, STEPS[7:19])
    assert_identical(model["matrix"], train(build(name), tensors(0), STEPS[7:19])["matrix"])
    assert_identical(model["vector"], train(build(name), tensors(0), STEPS[:19])["vector"])


@every_rule
def test_the_graph_holds_nothing_that_metal_lacks(name, monkeypatch, uncompiled):
    def on_the_cpu_only(function):
        def checked(*args, stream=None, **kwargs):
            assert stream == mx.cpu, f"{function.__name__} needs stream=mx.cpu"
            return function(*args, stream=stream, **kwargs)

        return checked

    for cpu_only in (
        "qr",
        "svd",
        "eig",
        "eigh",
        "eigvalsh",
        "inv",
        "pinv",
        "cholesky",
        "lu",
        "solve",
    ):
        monkeypatch.setattr(mx.linalg, cpu_only, on_the_cpu_only(getattr(mx.linalg, cpu_only)))
    optimizer, model = build(name, skip_nonfinite=True, precision="int8"), tensors(0)
    traced = []

    def one_step(*gradients):
        optimizer.update(model, dict(zip(model, gradients)))
        return [*model.values(), *optimizer.updatable_states()]

    mx.export_function(traced.append, one_step, *STEPS[0].values())
    dtypes = {x[2] for node in traced if node["type"] == "primitive" for x in node["outputs"]}
    assert mx.float32 in dtypes
    assert mx.float64 not in dtypes


@pytest.mark.parametrize("name", optim.optimizers.__all__)
def test_every_way_to_construct_gives_the_declared_defaults(name):
    cls, builder = getattr(optim, name), getattr(optim, f"{name}Builder")
    fields = dataclasses.fields(cls)
    required = [0.1 for field in fields if field.default is dataclasses.MISSING]
    ways = [cls(*required), cls.new(*required), builder(*required).build()]
    ways += [builder.new(*required).build(), cls.builder(*required).build()]
    assert len({repr(optimizer) for optimizer in ways}) == 1
    assert cls.builder is builder
    for field in fields:
        assert field.name in dir(builder)
        if field.default is not dataclasses.MISSING and field.name != "groups":
            assert getattr(ways[0], field.name) == getattr(cls, f"DEFAULT_{field.name.upper()}")


@pytest.mark.parametrize("name", optim.optimizers.__all__)
@pytest.mark.parametrize("lr", [-0.1, float("nan"), float("inf"), "fast"])
def test_a_bad_learning_rate_is_named_with_its_range(name, lr):
    with pytest.raises(optim.BuildError, match=rf"lr must be a number in .0, inf\), but is '?{lr}"):
        getattr(optim, name)(lr=lr)


@pytest.mark.slow
@pytest.mark.parametrize("name", [n for n in RULES if not getattr(optim, n).ELEMENTWISE])
@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_stacks_keep_half_precision_the_guard_and_masks(name, precision, either_path):
    shapes = {f"layer{i}": (40, 27) for i in range(3)} | {f"gain{i}": () for i in range(3)}
    steps = gradient_stream(4, shapes, mx.bfloat16)
    steps.insert(2, steps[0] | {"gain0": mx.array(mx.nan)})
    mask = mx.arange(40 * 27) % 2 == 0

    def moves(**options):
        model, start = nn.Module(), tensors(0, shapes, mx.bfloat16)
        dict.update(model, start)
        optim.parameters.freeze_weights(model, "layer*", {f"layer{i}": mask for i in range(3)})
        train(build(name, precision=precision, skip_nonfinite=True, **options), model, steps)
        return np.concatenate([np.ravel(as_numpy([model[k] - start[k]])["0"]) for k in shapes])

    stacked, apart = moves(), moves(groups={key: {"lr_scale": 1.0} for key in shapes})
    assert not stacked[: 3 * 40 * 27 : 2].any()
    assert apart.any()
    assert np.mean(stacked == apart) > 0.99  # a last bit may round the other way


@pytest.mark.parametrize("rank", [1, 3, 8])
def test_muon_is_accurate_on_wide_ill_conditioned_matrices(rank):
    factors = tensors(5, {"left": (8, rank), "right": (rank, 576)})
    gradient = {"w": factors["left"] * 0.2 ** mx.arange(rank) @ factors["right"]}
    start = {"w": mx.zeros((8, 576))}
    expected = run_reference("Muon", {"lr": 1.0}, start, [gradient])["w"]
    actual = np.array(train(optim.Muon(1.0), dict(start), [gradient])["w"])
    assert np.linalg.norm(actual - expected) < 1e-3 * np.linalg.norm(expected)
