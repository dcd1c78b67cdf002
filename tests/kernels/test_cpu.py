"""The CPU's kernels against the fallback, to the bit, and what they may and may not overwrite."""

import copy
import math
import platform
import threading

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mlx_optim as optim
from kernel_support import (
    AROUND_THE_RULE,
    address,
    assert_same_values,
    fallback_path,
    kernel_count,
    on_cpu_kernels,
)
from mlx_optim.kernels import cpu
from mlx_optim.kernels.paths import global_norm
from support import (
    REDUCING,
    RULES,
    as_numpy,
    assert_identical,
    build,
    gradient_stream,
    tensors,
    train,
)

pytestmark = [on_cpu_kernels, pytest.mark.usefixtures("kernels")]

SPECIAL = [0.0, -0.0, 1e-45, 1e-38, 6e-8, 65504.0, 1e19, 3e38, math.inf, -math.inf, math.nan]
LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: mx.contiguous(x.T).T,
    "reversed": lambda x: mx.contiguous(x[::-1])[::-1] if x.ndim else x,
    "every other": lambda x: mx.stack([x, x], axis=-1)[..., 1],
    "broadcast": lambda x: mx.broadcast_to(x[:1], x.shape) if x.ndim else x,
    "offset": lambda x: mx.concatenate([x.flatten()[:1], x.flatten()])[1:].reshape(x.shape),
    "unaligned": lambda x: (
        mx.concatenate([mx.zeros(1, mx.uint8), x.flatten().view(mx.uint8)])[1:]
        .view(x.dtype)
        .reshape(x.shape)
    ),
}
SHAPES = st.lists(st.integers(1, 13), max_size=4).map(tuple) | st.sampled_from(
    [(1024,), (33, 35), (32_768,), (3, 21_851), (70_001,)]
)
FORMS = [
    (mx.float32, "float32"),
    (mx.bfloat16, "float32"),
    (mx.float16, "float32"),
    (mx.bfloat16, "bfloat16"),
    (mx.float16, "int8"),
    (mx.bfloat16, "int4"),
]


def awkward(random, shape, dtype, layout, special):
    values = random.normal(size=shape) * 10.0 ** random.integers(-6, 3, shape)
    if special:
        values = np.where(random.random(shape) < 0.02, random.choice(SPECIAL, shape), values)
    return LAYOUTS[layout](mx.array(np.float32(values)).astype(dtype))


@pytest.mark.parametrize(("dtype", "precision"), FORMS, ids=str)
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    shape=SHAPES,
    count=st.sampled_from([1, 2, 11]),
    layouts=st.tuples(*[st.sampled_from(list(LAYOUTS))] * 2),
    alias=st.sampled_from([None, "gradient is the weight", "one gradient", "one weight"]),
    special=st.booleans(),
    evaluates=st.booleans(),
    seed=st.integers(0, 999),
)
def test_the_paths_agree(dtype, precision, shape, count, layouts, alias, special, evaluates, seed):
    def run():
        random, optimizer = np.random.default_rng(seed), build("AdamW", precision=precision)

        def draw(layout, shared):
            arrays = [awkward(random, shape, dtype, layout, special) for _ in range(count)]
            return [arrays[0]] * count if shared else arrays

        model = draw(layouts[0], alias == "one weight")
        for _ in range(2):
            own = list(model) if alias == "gradient is the weight" else None
            optimizer.update(model, own or draw(layouts[1], alias == "one gradient"))
            del own
            mx.eval(model if evaluates else [])
        return [model, optimizer.state]

    with fallback_path():
        expected = run()
    assert_same_values(run(), expected)


@pytest.mark.parametrize("name", [x for x in RULES if x not in REDUCING or x == "AdamW"])
def test_every_rule_has_its_kernels_and_the_fallbacks_bits(name):
    shapes = {"w": (40, 27)}

    def run():
        optimizer = build(name, precision="int8")
        model = train(optimizer, tensors(0, shapes), gradient_stream(2, shapes))
        optimizer.update(model, tensors(1, shapes))
        return [model, optimizer.state]

    with fallback_path():
        expected = run()
    assert kernel_count(expected) == 0
    actual, is_quantized = run(), any(key.endswith("_codes") for key in expected[1]["w"])
    assert kernel_count(actual) == (1 + is_quantized if name in AROUND_THE_RULE else 1)
    assert_same_values(actual, expected)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it is what the other tests run")
@pytest.mark.parametrize(("dtype", "precision"), FORMS[2:], ids=str)
@pytest.mark.parametrize("without", ["-mno-avx", "-mno-avx512f"])
def test_the_code_for_other_processors_agrees_too(dtype, precision, without, monkeypatch):
    class Fresh(optim.AdamW):
        pass

    monkeypatch.setattr(cpu.build, "_FOR_KERNELS", ["-O1", without])
    monkeypatch.setattr(cpu.runtime, "_body", cpu.runtime._body.__wrapped__)

    def run():
        random, optimizer = np.random.default_rng(0), Fresh(1e-3, precision=precision)
        model, *gradients = ([awkward(random, (9001,), dtype, "dense", i < 2)] for i in range(4))
        return [train(optimizer, model, gradients[::-1]), optimizer.state]

    with fallback_path():
        expected = run()
    assert_same_values(run(), expected)


def test_gradients_of_mixed_dtypes_in_one_batch():
    gradients = [mx.full(40, 3, dtype) for dtype in (mx.float32, mx.float16, mx.int8, mx.bool_)]
    model = [mx.ones(40) for _ in gradients]
    optim.Sgd(0.5).update(model, gradients)
    assert kernel_count(model) == 4
    assert [set(weight.tolist()) for weight in model] == [{-0.5}, {-0.5}, {-0.5}, {0.5}]


@pytest.mark.parametrize(("weight", "gradient"), [(mx.float64, mx.float32), (mx.float32, mx.int64)])
def test_wide_dtypes_take_the_fallback(weight, gradient):
    model = [mx.ones(3, weight)]
    optim.Sgd(0.5).update(model, [mx.ones(3, gradient)])
    assert kernel_count(model) == 0
    assert model[0].tolist() == [0.5] * 3


@pytest.mark.parametrize("key", ["m_codes", "v_scale"])
def test_a_slot_that_was_cut_short_by_hand_is_an_error_and_not_a_wild_read(key):
    optimizer, model = optim.Adam(0.1, precision="int8"), [mx.ones(4096), mx.ones(4096)]
    train(optimizer, model, [list(model)] * 2)  # by now the slots are no longer checked
    optimizer.state["1"][key] = optimizer.state["1"][key][:64]
    with pytest.raises(ValueError, match="broadcast"):
        optimizer.update(model, model)


# Memory


def started(size, count, precision="float32", dtype=mx.float32):
    model, optimizer = [], optim.AdamW(0.1, precision=precision)
    model += [mx.random.normal((size,)).astype(dtype) for _ in range(count)]
    gradients = [mx.random.normal((size,)).astype(dtype) for _ in range(count)]
    train(optimizer, model, [gradients])
    return model, optimizer, gradients


sizes = pytest.mark.parametrize(("size", "count"), [(100_003, 2), (1025, 40)], ids=["big", "small"])


@sizes
@pytest.mark.parametrize(("dtype", "precision"), FORMS, ids=str)
def test_a_step_works_in_place(size, count, dtype, precision):
    model, optimizer, gradients = started(size, count, precision, dtype)
    before = [address(array) for array in (*model, *optimizer.state["0"].values())]
    mx.synchronize()
    resting = mx.get_active_memory()
    mx.reset_peak_memory()
    train(optimizer, model, [gradients])
    assert mx.get_peak_memory() - resting < 0.02 * sum(weight.nbytes for weight in model)
    assert [address(array) for array in (*model, *optimizer.state["0"].values())] == before


def test_a_compiled_step_works_in_place(compiled):
    model, optimizer, gradients = started(100_003, 2)
    before = list(map(address, model))
    train(optimizer, model, [gradients] * 2, compile_it=True)
    assert list(map(address, model)) == before


REFERENCES = {
    "the array": lambda x: x,
    "a copy": copy.copy,
    "a NumPy view": lambda x: np.array(x, copy=False),
    "a memoryview": memoryview,
    "DLPack": np.from_dlpack,
    "a pending graph": lambda x: x * 1,
    "a pending slice": lambda x: x[:],
    "an evaluated view": lambda x: mx.eval(view := x.reshape(1, -1)) or view,
}


@sizes
@pytest.mark.parametrize("reference", REFERENCES)
def test_an_array_that_someone_holds_never_changes(reference, size, count):
    model, optimizer, gradients = started(size, count)
    expected = [np.array(model[1]), np.array(optimizer.state["1"]["v"])]
    held = [REFERENCES[reference](model[1]), REFERENCES[reference](optimizer.state["1"]["v"])]
    train(optimizer, model, [gradients] * 2)
    np.testing.assert_array_equal([np.ravel(each) for each in held], expected)
    assert not np.array_equal(model[1], expected[0])


def test_memory_that_numpy_owns_never_changes():
    owned = np.ones(1 << 16, np.float32)
    model = train(optim.Sgd(0.5), [mx.asarray(owned)], [[mx.ones(1 << 16)]])
    assert (set(owned), set(model[0].tolist())) == ({1}, {0.5})


def test_a_clone_and_a_background_save_keep_their_moment(tmp_path):
    model, optimizer, gradients = started(100_003, 2)
    expected, clone = as_numpy(optimizer.state), optimizer.clone()
    saving = optimizer.save(tmp_path / "state", background=True)
    train(optimizer, model, [gradients] * 5)
    saving.result()
    optimizer.load(tmp_path / "state")
    assert_identical([as_numpy(clone.state), as_numpy(optimizer.state)], [expected, expected])


@sizes
def test_results_may_be_evaluated_in_any_order_or_never(size, count):
    def run(evaluate):
        mx.random.seed(0)
        model, optimizer, gradients = started(size, count)
        optimizer.update(model, gradients)
        evaluate(model, optimizer.state)
        optimizer.update(model, gradients)
        return [model, optimizer.state]

    expected = run(mx.eval)
    assert_same_values(run(lambda model, state: mx.eval(state["1"]["m"])), expected)
    assert_same_values(run(lambda model, state: mx.async_eval(model[::-1])), expected)
    assert_same_values(run(lambda model, state: None), expected)


@sizes
def test_a_pending_step_may_become_a_constant_of_a_compiled_function(size, count, compiled):
    model, optimizer, gradients = started(size, count)
    twin, expected = optimizer.clone(), list(model)
    twin.update(expected, gradients)
    mx.eval(expected)
    del twin
    optimizer.update(model, gradients)
    mx.eval(model[1])
    shifted = mx.compile(lambda x: model[-1] + x)
    for _ in range(3):
        assert_same_values([shifted(mx.array(0.0))], expected[-1:])


# Threads


@pytest.fixture
def use_threads():
    yield cpu.backend().use_threads
    cpu.backend().use_threads(2)


def test_results_do_not_depend_on_the_number_of_threads(use_threads):
    def run(threads):
        use_threads(threads)
        shapes, clip = {"w": (500, 601), "b": (7,)}, optim.transforms.clip_by_global_norm(1.0)
        optimizer = optim.AdamW(0.1, precision="int8", transforms=[clip])
        model = train(optimizer, tensors(0, shapes, mx.bfloat16), gradient_stream(3, shapes))
        return [model, optimizer.state]

    alone = run(1)
    for threads in (2, 7):
        assert_same_values(run(threads), alone)


def test_several_threads_may_train_at_once(use_threads):
    use_threads(4)
    shapes, results = {"w": (200_000,)}, []

    def run():
        model = train(optim.Sgd(0.1, momentum=0.5), tensors(0, shapes), gradient_stream(5, shapes))
        results.append(as_numpy(model))

    run()
    threads = [threading.Thread(target=run) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_identical(results, results[:1] * 4)


# The norm


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    arrays=st.lists(
        st.tuples(SHAPES, st.sampled_from(FORMS[:3]), st.sampled_from(list(LAYOUTS))),
        min_size=1,
        max_size=4,
    ),
    scale=st.sampled_from([1e-30, 1.0, 1e30]),
)
def test_the_norm_is_float64s_at_any_scale(arrays, scale):
    random = np.random.default_rng(0)
    arrays = [
        awkward(random, shape, dtype, layout, False) * (1 if dtype == mx.float16 else scale)
        for shape, (dtype, _), layout in arrays
    ] + [awkward(random, arrays[0][0], mx.float32, arrays[0][2], False)] * (scale == 1)
    expected = math.hypot(*(np.linalg.norm(x.ravel()) for x in as_numpy(arrays).values()))
    assert global_norm(arrays).item() == pytest.approx(expected, rel=1e-7, abs=0)


@pytest.mark.parametrize("bad", [math.nan, -math.inf])
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16, mx.float16], ids=str)
def test_the_norm_shows_one_bad_element(bad, dtype):
    array = mx.where(mx.arange(70_001) == 70_000, bad, 1.0).astype(dtype)
    np.testing.assert_equal(global_norm([mx.ones(3), array]).item(), abs(bad))


def test_clipping_and_the_guard_add_one_pass_over_the_gradients():
    model, clip = nn.Linear(300, 300), optim.transforms.clip_by_global_norm(1.0)
    optimizer = optim.AdamW(0.1, transforms=[clip], skip_nonfinite=True)
    gradients = model.parameters()
    train(optimizer, model, [gradients])
    mx.synchronize()
    resting = mx.get_active_memory()
    mx.reset_peak_memory()
    train(optimizer, model, [gradients])
    assert mx.get_peak_memory() - resting < 1000


def test_the_norms_gradient_is_found_after_the_call_has_returned():
    gradient = mx.grad(lambda x: cpu.backend().norm([x]))(mx.array([3.0, 4.0]))
    assert gradient.tolist() == pytest.approx([0.6, 0.8])
