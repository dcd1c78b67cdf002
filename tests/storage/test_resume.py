"""A run that is saved, loaded and continued equals one that never stopped, bit for bit."""

import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

import mlx_optim as optim
from mlx_optim import checkpoint, schedules, training, transforms
from support import (
    as_numpy,
    assert_identical,
    build,
    every_rule,
    gradient_stream,
    stepper,
    tensors,
    train,
)

BLOCKED = {"wide": (33, 35), "small": (5,)}  # large enough for int8
FUSED = {"vector": (5,), "matrix": (4, 3)}  # the property table builds these kernels anyway


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


def assert_resumes(make, model, steps, path, stop=5):
    unbroken = make()
    train(unbroken, model, steps[:stop])
    unbroken.save(path)
    resumed_model = dict(model)
    train(unbroken, model, steps[stop:])

    resumed = make()
    resumed.load(path)
    assert_identical(train(resumed, resumed_model, steps[stop:]), model)
    assert_identical(resumed.state, unbroken.state)


@every_rule
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
def test_a_new_optimizer_continues_exactly(name, dtype, path):
    model, steps = tensors(0, dtype=dtype), gradient_stream(12, dtype=dtype)
    assert_resumes(lambda: build(name), model, steps, path)


@every_rule
@pytest.mark.parametrize("precision", ["bfloat16", "int8", "int4"])
@pytest.mark.once
def test_low_precision_and_quantized_state_continues_exactly(name, precision, path):
    model, steps = tensors(0, BLOCKED, mx.bfloat16), gradient_stream(8, BLOCKED)
    assert_resumes(lambda: build(name, precision=precision), model, steps, path)


@every_rule
def test_counts_of_parameters_that_missed_steps_are_kept(name, path):
    steps = gradient_stream(8, FUSED)
    del steps[0]["matrix"], steps[1]["matrix"], steps[4]["vector"]
    assert_resumes(lambda: build(name), tensors(0, FUSED), steps, path)


def assert_rewinds_a_compiled_step(name, dtype, path):
    steps = gradient_stream(12, FUSED, dtype)
    model, optimizer = tensors(0, FUSED, dtype), build(name)
    optimizer.init(model)
    step = stepper(optimizer, model, compile_it=True)
    for gradients in steps[:5]:
        step(gradients)
    optimizer.save(path)
    saved_weights = dict(model)
    for gradients in steps[5:]:
        step(gradients)
    unbroken = as_numpy([model, optimizer.state])

    optimizer.load(path)
    model.update(saved_weights)
    for gradients in steps[5:]:
        step(gradients)
    assert_identical(as_numpy([model, optimizer.state]), unbroken)


@every_rule
def test_a_load_reaches_a_step_that_is_already_compiled(name, compiled, path):
    assert_rewinds_a_compiled_step(name, mx.float32, path)


@every_rule
def test_a_load_reaches_a_compiled_step_in_bfloat16(name, compiled, path, pytestconfig):
    if name != "AdamW" and not pytestconfig.getoption("--compile-all"):
        pytest.skip("its kernels take too long to build; --compile-all runs it")
    assert_rewinds_a_compiled_step(name, mx.bfloat16, path)


def test_a_step_compiled_for_a_new_optimizer_follows_a_load(compiled, path):
    steps, model, saved = gradient_stream(8, FUSED), tensors(0, FUSED), build("AdamW")
    saved.init(model)
    train(saved, model, steps[:4], compile_it=True)
    saved.save(path)
    other_model, other = tensors(7, FUSED), build("AdamW")
    step = stepper(other, other_model, compile_it=True)
    step(steps[0])
    step(steps[1])
    other.load(path)
    other_model.update(model)
    for gradients in steps[4:]:
        step(gradients)
    assert_identical(other_model, train(saved, model, steps[4:], compile_it=True))


IN_A_NEW_PROCESS = """
import sys
import mlx.core as mx
import mlx_optim as optim
from mlx_optim import checkpoint

mx.disable_compile()
path, steps = sys.argv[1:]
model, optimizer = {"w": mx.zeros((4, 3), mx.bfloat16)}, optim.AdamW(0.01, bias_correction=True)
checkpoint.load(path, model, optimizer)
for _ in range(int(steps)):
    optimizer.update(model, {"w": mx.random.normal((4, 3))})
checkpoint.save(path, model, optimizer)
"""


def test_a_new_process_continues_exactly(path, tmp_path):
    model, optimizer = {"w": mx.ones((4, 3), mx.bfloat16)}, optim.AdamW(0.01, bias_correction=True)
    for step in range(9):
        if step == 4:
            checkpoint.save(path, model, optimizer)
        optimizer.update(model, {"w": mx.random.normal((4, 3))})
    checkpoint.save(tmp_path / "unbroken", model, optimizer)
    command = [sys.executable, "-c", IN_A_NEW_PROCESS, path, "5"]
    subprocess.run(command, check=True, timeout=120, cwd=Path(__file__).parents[2])
    assert path.read_bytes() == (tmp_path / "unbroken").read_bytes()


def with_everything():
    return optim.AdamW(
        schedules.warmup_cosine(0.1, 3, 12),
        transforms=[transforms.gradient_noise(0.1), transforms.clip_by_global_norm(1.0)],
        groups={"vector": {"lr_scale": 2.0}},
        skip_nonfinite=True,
    )


def multi():
    return optim.MultiOptimizer([build("Muon"), with_everything()], ["matrix"])


COMPOSITES = {
    "options": with_everything,
    "accumulate": lambda: training.Accumulate(with_everything(), 3),
    "ema": lambda: training.Ema(with_everything(), 0.9),
    "lookahead": lambda: training.Lookahead(with_everything(), 3),
    "multi": multi,
    "nested": lambda: training.Accumulate(training.Ema(training.Lookahead(multi(), 2)), 2),
}


@pytest.mark.parametrize("make", COMPOSITES.values(), ids=COMPOSITES)
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
@pytest.mark.parametrize("stop", [0, 5])
def test_wrappers_schedules_noise_and_the_guard_continue_exactly(make, dtype, stop, path):
    steps = gradient_stream(12, FUSED)
    steps[2]["vector"] = mx.full(5, mx.nan)
    assert_resumes(make, tensors(0, FUSED, dtype), steps, path, stop)


def test_numbers_assigned_during_the_run_come_back(path):
    saved, loaded = optim.AdamW(0.1), optim.AdamW(0.1)
    saved.configure(lr=0.025, weight_decay=0.3, betas=(0.5, 0.6))
    saved.save(path)
    loaded.load(path)
    assert repr(loaded) == repr(saved)


@pytest.mark.parametrize("source", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("target", ["float32", "bfloat16", "int8"])
def test_a_file_keeps_its_precision_and_loads_into_any_precision(source, target, path):
    shapes = {"w": (128, 128)}
    steps, model = gradient_stream(8, shapes), tensors(0, shapes)
    saved, loaded = (optim.AdamW(0.01, precision=precision) for precision in (source, target))
    start = train(saved, model, steps[:5])["w"]
    saved.save(path)
    assert (
        path.stat().st_size / start.size < {"float32": 8, "bfloat16": 4, "int8": 2}[source] + 0.25
    )

    loaded.load(path)
    moved = [np.array(train(o, {"w": start}, steps[5:])["w"] - start) for o in (loaded, saved)]
    assert np.linalg.norm(moved[0] - moved[1]) < 0.03 * np.linalg.norm(moved[1])
    assert loaded.state["w"]["m_codes" if target == "int8" else "m"].dtype == getattr(mx, target)


ODD_MODELS = {
    "digits": lambda x: {"0": x(), "1": {"2": x()}},
    "twins": lambda x: {"a.b": x(), "a": {"b": x()}},
    "reserved": lambda x: {"step": x(), "learning_rate": x(), "_optim": {"key": x()}},
    "spelling": lambda x: {"": {"": x()}, ".": x(), 'é"\n\ud800': x(), "__metadata__": x()},
    "gaps": lambda x: {"layers": [{}, {"w": x()}, {}, [x(), x()]]},
    "list": lambda x: [x(), [x()]],
}


@pytest.mark.parametrize("shape_of", ODD_MODELS.values(), ids=ODD_MODELS)
def test_paths_are_exact_whatever_the_keys_look_like(shape_of, path):
    def random_tree():
        return shape_of(lambda: mx.random.normal((3,)))

    model, optimizer, steps = random_tree(), optim.Adam(0.1), [random_tree() for _ in range(4)]
    train(optimizer, model, steps[:2])
    checkpoint.save(path, model, optimizer)
    other_model, other = random_tree(), optim.Adam(0.1)
    checkpoint.load(path, other_model, other)
    ends = [train(o, m, steps[2:]) for o, m in ((optimizer, model), (other, other_model))]
    assert ascii(ends[0]) == ascii(ends[1])
    assert_identical(other.updatable_states(), optimizer.updatable_states())
    assert len(mx.load(str(path))) == 3 * len(optim.tree.model.index_model(model).paths) + 3


def test_a_parameter_without_slots_keeps_its_entry(path):
    optimizer = optim.Sgd(0.1)
    optimizer.update({"w": mx.ones(2)}, {"w": mx.ones(2)})
    optimizer.save(path)
    loaded = optim.Sgd(0.1)
    loaded.load(path)
    loaded.update({"w": mx.ones(2)}, {"w": mx.ones(2)})
    assert loaded.state["w"] == {}  # a newcomer would have a count of its own


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: optim.RmsProp(0.1), "Sgd's, not RmsProp's"),
        (lambda: optim.Sgd(0.1, momentum=0.9, nesterov=True), "nesterov=False"),
        (lambda: training.Ema(optim.Sgd(0.1, momentum=0.9)), "Sgd's, not Ema's"),
    ],
)
def test_another_optimizers_file_is_refused_and_changes_nothing(make, message, path):
    saved, optimizer = optim.Sgd(0.5, momentum=0.9), make()
    train(saved, tensors(0), gradient_stream(3))
    saved.save(path)
    train(optimizer, tensors(1), gradient_stream(1))
    before, options = as_numpy(optimizer.state), repr(optimizer)
    with pytest.raises(optim.CheckpointError, match=message):
        optimizer.load(path)
    assert_identical(as_numpy(optimizer.state), before)
    assert repr(optimizer) == options


@pytest.mark.parametrize(
    ("shapes", "message"),
    [({"renamed": (5,)}, "'vector'.*'renamed'"), ({"vector": (6,)}, r"'vector'.*\(5,\).*\(6,\)")],
)
def test_another_model_is_refused_at_the_first_update(shapes, message, path):
    saved, optimizer = optim.Adam(0.1), optim.Adam(0.1)
    saved.init(tensors(0, {"vector": (5,)}))
    saved.save(path)
    optimizer.load(path)
    with pytest.raises(optim.CheckpointError, match=message):
        optimizer.update(tensors(0, shapes), tensors(1, shapes))
