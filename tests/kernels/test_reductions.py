"""Rules that reduce run in several passes, on the CPU and on both kinds of GPU."""

import math
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

import mlx_optim as optim
from benchmarks.metal_launches import metal_launches, recording_metal
from kernel_support import (
    DIALECTS,
    FORMS,
    GUARDED,
    assert_matches_fallback,
    every_dialect,
    fallback_path,
    on_cpu_kernels,
    simulated,
    use_gpu,
)
from mlx_optim.kernels import cpu
from mlx_optim.kernels.gpu import Gpu, device
from mlx_optim.kernels.gpu.source import words_of
from mlx_optim.kernels.passes import Pass
from mlx_optim.kernels.program import Axes, Extent, Operand, Program
from mlx_optim.rules import Slot
from support import REDUCING, assert_close, assert_identical, build, gradient_stream, tensors, train

pytestmark = pytest.mark.usefixtures("kernels", "uncompiled")

every_reducing_rule = pytest.mark.parametrize("name", REDUCING)
ODD_SHAPES = [(), (1,), (1, 9), (1100, 1), (33, 33), (3, 1, 401), (9, 2, 3, 23), (2, 3, 1, 17, 11)]


def reducing(name, **options):
    return build(name, **REDUCING.get(name, {}), **options)


def routes(optimizer):
    return {x.executor.route for plan in optimizer._store.plans.values() for x in plan.batches}


@pytest.fixture(
    params=[pytest.param("CPU", marks=on_cpu_kernels), *DIALECTS],
    ids=lambda x: getattr(x, "name", x),
)
def route(request, on):
    """Sends updates to each kind of device in turn, and gives the route that they should take."""
    return f"generated {'CPU' if request.param == 'CPU' else on(request.param).name} kernels"


def stepped(function, g):
    """`function(mx, g)` as the change of a weight of 0, and the route that it took."""

    class Custom(optim.Optimizer):
        @classmethod
        def rule(cls, g, p, s, o):
            return function(mx, g), {}

        lr: float = 1.0

    optimizer, model = Custom(), [mx.zeros(g.shape)]
    optimizer.update(model, [g])
    return np.array(model[0]), routes(optimizer)


def over(name, axes):
    return lambda xp, g: g - getattr(xp, name)(g, axes, keepdims=True)


FUNCTIONS = {
    "rows": over("mean", (1, 2)),
    "the last axis": over("max", -1),
    "columns": over("min", 0),
    "a middle axis": over("mean", 1),
    "axes that are apart": over("mean", (0, 2)),
    "the whole, twice": lambda xp, g: (g - xp.mean(g)) / xp.std(g),
    "numbers as booleans": lambda xp, g: (
        g * xp.any(xp.minimum(g + 3, 0), 0) + xp.all(xp.minimum(g - 3, 0), -1, keepdims=True)
    ),
    "booleans": lambda xp, g: (
        g * xp.any(g > 3, 0) + xp.all(g < 2, -1, keepdims=True) + xp.mean(g > 0)
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_users_reductions_are_numpys(name, route):
    # On the CPU, rows and columns span the threads' pieces, or lie several to a block.
    for shape in [(70, 47, 33), (5, 7001, 3), (3, 2, 40_000)] if "CPU" in route else [(37, 5, 41)]:
        g = tensors(0, {"g": shape})["g"]
        actual, taken = stepped(FUNCTIONS[name], g)
        assert taken == {route}
        np.testing.assert_allclose(actual, FUNCTIONS[name](np, np.array(g, np.float64)), atol=2e-6)


@pytest.mark.parametrize("name", ["the last axis", "columns"])
def test_a_maximum_or_minimum_keeps_a_nan(name, route):
    g = np.array(tensors(0, {"g": (37, 5, 41)})["g"])
    g[3, 2, 1] = g[-1, -1, -1] = np.nan
    actual, _ = stepped(FUNCTIONS[name], mx.array(g))
    np.testing.assert_array_equal(actual, FUNCTIONS[name](np, g))


class RowNormalized(optim.Optimizer):
    """Its slot has a shape of its own, and is large enough to be quantized."""

    lr: float = 0.1

    @classmethod
    def slots(cls, shape, o):
        return {"norms": Slot.non_negative((shape[0], 1))}

    @classmethod
    def rule(cls, g, p, s, o):
        norms = 0.5 * s["norms"] + mx.linalg.norm(g, axis=1, keepdims=True)
        return -o.lr * g / norms, {"norms": norms}


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
def test_a_users_rule_with_a_row_norm_has_kernels(precision, route):
    optimizer = RowNormalized(precision=precision, **GUARDED)
    assert_matches_fallback(optimizer, (1030, 9), mx.bfloat16, count=2)
    assert routes(optimizer) == {route}


@on_cpu_kernels
@every_reducing_rule
@pytest.mark.parametrize(
    ("dtype", "precision"),
    [
        pytest.param(*x, marks=[pytest.mark.slow] * (x != FORMS[6]))
        for x in FORMS[::2] + FORMS[5::6]
    ],
    ids=str,
)
def test_the_cpus_passes_match_the_fallback(name, dtype, precision):
    for shape in ODD_SHAPES if (dtype, precision) == FORMS[4] else [(33, 35)]:
        optimizer = reducing(name, precision=precision, **GUARDED)
        assert_matches_fallback(optimizer, shape, dtype, count=5)
        assert routes(optimizer) == {"generated CPU kernels"}


@every_reducing_rule
@every_dialect
@pytest.mark.parametrize(
    ("dtype", "precision"), [FORMS[7], pytest.param(*FORMS[0], marks=pytest.mark.slow)], ids=str
)
def test_a_gpus_passes_match_the_fallback(name, dialect, dtype, precision, on):
    backend, optimizer = on(dialect), reducing(name, precision=precision, **GUARDED)
    assert_matches_fallback(optimizer, (33, 35), dtype, count=9)
    assert backend.tensors == 3 * 9


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Adafactor", "Novograd", "SparseAdam"])
def test_a_gpus_passes_on_odd_shapes(name, on, monkeypatch):
    monkeypatch.setattr(device, "LARGE", 1200)  # so that some have launches of their own
    backend = on(DIALECTS[0])
    for shape in ODD_SHAPES[2:]:
        assert_matches_fallback(reducing(name, **GUARDED), shape, mx.float32)
    assert backend.tensors == 3 * len(ODD_SHAPES[2:])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Adafactor", "Novograd"])
def test_passes_run_inside_a_compiled_step(name, route):
    optimizer = reducing(name, precision="int4", **GUARDED)
    assert_matches_fallback(optimizer, (33, 35), mx.bfloat16, count=9, compile_it=True)


@every_reducing_rule
def test_a_tensor_without_elements_is_left_alone(name):
    shapes = {"empty": (0, 4), "full": (3, 4)}
    model = train(reducing(name), tensors(0, shapes), gradient_stream(2, shapes))
    assert model["empty"].shape == (0, 4) and mx.isfinite(model["full"]).all()


@pytest.mark.parametrize("axes", [None, 0, 1])
def test_a_long_sum_is_accurate(axes, route):
    """A float32 total of equal terms is off by a percent after a million."""
    length = 1 << (21 if "CPU" in route else 15)
    g = mx.full((2, length) if axes else (length, 2), 0.1)
    actual, _ = stepped(lambda xp, g: xp.mean(g, axes, keepdims=True) + 0 * g, g)
    # The simulator leaves the sum of the threads' totals to MLX's CPU code, which is less careful.
    np.testing.assert_allclose(actual, np.float32(0.1), rtol=2e-7 if "CPU" in route else 2e-5)


@on_cpu_kernels
@pytest.mark.parametrize("name", ["Adafactor", "AdamP"])
def test_the_number_of_threads_changes_no_bit(name):
    shapes, results = {"a": (1500, 333), "b": (5, 700, 90)}, []
    for threads in (1, 5, 2):
        cpu.backend().use_threads(threads)
        results.append(train(reducing(name), tensors(0, shapes), gradient_stream(2, shapes)))
    assert_identical(results[0], results[1])
    with fallback_path():
        expected = train(reducing(name), tensors(0, shapes), gradient_stream(2, shapes))
    assert_close(results[2], expected)


@on_cpu_kernels
@every_reducing_rule
def test_no_array_of_the_tensors_size_is_made(name, monkeypatch):
    shapes, optimizer = {"w": (1024, 768)}, reducing(name, precision="bfloat16")
    model, gradients = tensors(0, shapes, mx.bfloat16), tensors(1, shapes, mx.bfloat16)
    train(optimizer, model, [gradients] * 2)
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    train(optimizer, model, [gradients])
    assert mx.get_peak_memory() - before < 0.02 * 4 * 1024 * 768


@simulated
@every_reducing_rule
@pytest.mark.parametrize(("dtype", "precision"), [FORMS[0], FORMS[5]], ids=str)
def test_small_tensors_take_fewer_launches_on_metal_than_one_copy_each_for_a_stack(
    name, dtype, precision
):
    """Stacking copies the gradient, the weight and at least one slot of each tensor."""
    shapes = [(576, 8), (8, 576), (576,)] * 40
    optimizer = reducing(name, precision=precision)
    assert metal_launches(optimizer, shapes, dtype).total() < 3 * len(shapes)


@pytest.mark.parametrize("divisor", [1, 3, 768, 50_257, 2**30 + 1, 2**31])
def test_a_gpu_divides_every_index_exactly(divisor):
    broadcast = Operand("x", mx.float32, Extent.ELEMENT, axes=Axes(1, divisor, 1))
    words = words_of(Pass(Program((), (broadcast,), (), (), ()), divisor))
    assert max(words.values()) < 2**32
    last = (2**31 - 1) // divisor * divisor
    for index in (0, divisor - 1, max(last - 1, 0), last, 2**31 - 1):
        assert index * words["span0_factor"] >> words["span0_shift"] == index // divisor


BREAKAGES = {
    "mixes up the tensors": {"rows": "1"},
    "has other constants": {"parameter": "0.5f"},
    "squares wrongly": {"multiply": "{0} * {1} * ({0} == {1} ? 1.01f : 1.0f)"},
}


@pytest.mark.parametrize("breakage", BREAKAGES)
def test_a_broken_pass_is_caught_and_training_goes_on(breakage, monkeypatch):
    spellings, shapes = DIALECTS[0].spellings | BREAKAGES[breakage], {"w": (40, 30)}
    use_gpu(Gpu(replace(DIALECTS[0], spellings=spellings)), monkeypatch)
    name = "LAMB" if "tensors" in breakage else "Adafactor"
    with pytest.warns(UserWarning, match=f"{name} takes the slower fallback"):
        actual = train(build(name), tensors(0, shapes), gradient_stream(2, shapes))
    with fallback_path():
        assert_identical(actual, train(build(name), tensors(0, shapes), gradient_stream(2, shapes)))


@simulated
@every_reducing_rule
@pytest.mark.parametrize("shape", [(4096,), (4096, 4096), (50_257, 768), (256, 3, 3, 512)], ids=str)
def test_the_trial_of_a_large_tensor_is_small(name, shape, monkeypatch):
    tried, model = [], [mx.zeros(shape, mx.bfloat16)]
    with recording_metal():
        monkeypatch.setattr(device, "try_kernel", lambda sample, *_: tried.append(sample.shape))
        reducing(name, precision="int8").update(model, model)
        monkeypatch.undo()
    assert len(tried) == 1 and math.prod(tried[0]) < 12_000
