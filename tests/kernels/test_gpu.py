"""The Metal and CUDA kernels against the fallback: on a GPU if there is one, or simulated."""

import ctypes
import math
from dataclasses import replace
from importlib.resources import files

import mlx.core as mx
import numpy as np
import pytest

import mlx_optim as optim
import simulator
from benchmarks.launches import launches
from benchmarks.metal_launches import metal_launches, operations_per_element, recording_metal
from benchmarks.workloads import SHAPES
from kernel_support import (
    AROUND_THE_RULE,
    DIALECTS,
    FORMS,
    GUARDED,
    assert_matches_fallback,
    every_dialect,
    fallback_path,
    masked_model,
    simulated,
    use_gpu,
)
from mlx_optim.kernels.gpu import CUDA, Gpu, device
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

pytestmark = pytest.mark.usefixtures("kernels", "uncompiled")

ELEMENTWISE = [name for name in RULES if getattr(optim, name).ELEMENTWISE]
CONVERTING = FORMS[1:]


@pytest.mark.slow
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_every_elementwise_rule_at_every_precision_matches_the_fallback(name, on):
    backend = on(DIALECTS[0])
    for dtype, precision in CONVERTING:
        assert_matches_fallback(build(name, precision=precision, **GUARDED), (33, 35), dtype, 2)
    assert backend.tensors == 3 * 2 * len(CONVERTING)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n != "AdamW")) for n in ELEMENTWISE]
)
def test_every_elementwise_rule_runs_inside_a_compiled_step(name, on):
    backend, optimizer = on(DIALECTS[0]), build(name, precision="int8", **GUARDED)
    assert_matches_fallback(optimizer, (33, 35), mx.bfloat16, count=3, compile_it=True)
    assert backend.tensors == 3  # Python ran only for the trace


@every_dialect
@pytest.mark.parametrize(("dtype", "precision"), [FORMS[0], (mx.bfloat16, "int4")], ids=str)
def test_small_tensors_share_launches(dtype, precision, dialect, on):
    backend = on(dialect)
    assert_matches_fallback(build("AdamW", precision=precision, **GUARDED), (33, 35), dtype, 11)
    assert backend.tensors == 3 * 11


def test_each_tensor_of_a_launch_has_its_own_clipping(on):
    backend, scales = on(DIALECTS[0]), [0.1, 1.0, 10.0, mx.nan]
    for guard in (False, "per_tensor"):
        clip, model = optim.transforms.clip_by_norm(2.0), [mx.zeros(16, mx.bfloat16)] * 4
        optimizer = optim.Sgd(1.0, transforms=[clip], skip_nonfinite=guard)
        optimizer.update(model, [mx.full(16, scale) for scale in scales])
        expected = [-0.1, -0.5, -0.5, 0 if guard else np.nan]
        np.testing.assert_allclose([weight[-1].item() for weight in model], expected, rtol=2**-8)
    assert backend.tensors == 8


@every_dialect
@pytest.mark.parametrize(("dtype", "precision"), CONVERTING, ids=str)
@pytest.mark.slow
def test_both_dialects_at_awkward_sizes(dialect, dtype, precision, on, monkeypatch):
    monkeypatch.setattr(device, "LARGE", 2000)  # so that the last has a launch of its own,
    monkeypatch.setattr(device, "_MOST_FOR_32_BITS", 2000)  # and indices of 64 bits
    backend, shapes = on(dialect), [(), (7,), (8,), (2, 1297)]
    for shape in shapes:
        assert_matches_fallback(build("AdamW", precision=precision, **GUARDED), shape, dtype)
    assert backend.tensors == 3 * len(shapes)


@pytest.mark.parametrize("name", AROUND_THE_RULE)
def test_other_rules_decode_and_store_in_kernels(name, on):
    backend, optimizer = on(DIALECTS[0]), build(name, precision="int8", skip_nonfinite=True)
    assert_matches_fallback(optimizer, (33, 35), mx.bfloat16)
    is_quantized = any(key.endswith("_codes") for key in optimizer.state["w"][0])
    assert backend.tensors == 3 * (1 + is_quantized)


@pytest.mark.parametrize("precision", ["bfloat16", "int4"])
def test_the_wrappers_arrays_have_kernels_too(precision, on):
    backend, shapes = on(DIALECTS[0]), {"w": (33, 35)}

    def run():
        inner = optim.training.Accumulate(optim.Sgd(0.5), 2, precision=precision)
        optimizer = optim.training.Ema(inner, 0.5, precision=precision)
        model = train(optimizer, tensors(0, shapes, mx.bfloat16), gradient_stream(2, shapes))
        return np.array(optimizer.averaged_parameters(model)["w"].astype(mx.float32))

    with fallback_path():
        expected = run()
    assert np.mean(run() == expected) > 0.99  # a last bit may round the other way
    assert backend.tensors == 2 + 2 + 1


def test_a_weight_that_is_set_to_zero_stays_zero_where_subnormals_are_flushed(on):
    on(DIALECTS[0])
    optimizer, shapes = optim.Sgd(1e-3, precision="float32"), {"w": (500,)}
    model = train(optimizer, tensors(0, shapes, mx.bfloat16), gradient_stream(2, shapes))
    model["w"] = mx.zeros_like(model["w"])
    assert not train(optimizer, model, [{"w": mx.zeros(500)}])["w"].any()


def test_float32_keeps_the_fallback(on):
    backend = on(DIALECTS[0])
    train(build("AdamW"), tensors(0), gradient_stream(1))
    assert backend.tensors == 0


@simulated
@pytest.mark.parametrize(("dtype", "precision"), CONVERTING, ids=str)
def test_a_large_tensor_takes_one_launch_and_shares_its_norms(dtype, precision):
    def count(tensors, **options):
        optimizer = build("AdamW", precision=precision, **options)
        return metal_launches(optimizer, [(300, 300)] * tensors, dtype).total()

    assert count(5) - count(3) == count(5, **GUARDED) - count(3, **GUARDED) == 2


@simulated
@pytest.mark.parametrize(("dtype", "precision"), [FORMS[0], FORMS[4], FORMS[6]], ids=str)
def test_a_guarded_lora_step_takes_fewer_launches_than_mlxs_unguarded_one(
    dtype, precision, compiled
):
    optimizer = build("AdamW", precision=precision, **GUARDED)
    assert metal_launches(optimizer, SHAPES["lora"], dtype).total() < 0.5 * len(SHAPES["lora"])


@simulated
def test_the_norm_of_a_lora_model_takes_few_launches():
    with recording_metal():
        size = global_norm([mx.array(np.ones(shape, np.float32)) for shape in SHAPES["lora"]])
    assert 15 <= launches(size).total() <= 25


@pytest.mark.parametrize(("precision", "limit"), [("int8", 107), ("int4", 91)])
def test_quantized_state_takes_few_operations_for_each_element(precision, limit):
    assert 60 < operations_per_element(optim.AdamW(0.1, precision=precision)) <= limit


@every_dialect
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16, mx.float16], ids=str)
def test_the_norm_is_float64s_at_any_scale(dialect, dtype, on):
    backend, shapes = on(dialect), {"a": (70_001,), "c": ()} | dict.fromkeys(range(30), (3, 5))
    for scale in [1.0, 100.0] if dtype == mx.float16 else [1e-30, 1e-15, 1.0, 1e12, 1e34]:
        arrays = [scale * x for x in tensors(0, shapes).values()]
        arrays = [array.astype(dtype) for array in arrays]
        expected = math.hypot(*(np.linalg.norm(x.ravel()) for x in as_numpy(arrays).values()))
        assert backend.norm(arrays).item() == pytest.approx(expected, rel=2e-6, abs=0)


def test_a_gradient_through_a_kernel_is_the_fallbacks(on, monkeypatch):
    backend = on(DIALECTS[0])
    monkeypatch.setattr(device, "is_transforming", lambda: True)  # as in a compiled step

    def loss(gradient):
        model, clip = [mx.ones(9, mx.bfloat16)], optim.transforms.clip_by_global_norm(1.0)
        optim.Sgd(0.5, transforms=[clip]).update(model, [gradient])
        return mx.sum(model[0].astype(mx.float32))

    g = np.arange(1.0, 10.0)
    expected = -0.5 * (1 - g * g.sum() / (g @ g)) / np.linalg.norm(g)
    np.testing.assert_allclose(mx.grad(loss)(mx.array(g)), expected, rtol=1e-4)
    assert backend.tensors == 1


# The trial at first use

BREAKAGES = {
    "does not compile": ({"fabs": "no_such_function({0})", "sqrt": "nor_this({0})"}, "not compile"),
    "is 0.1% off": ({"divide": "{0} / {1} * 1.001f"}, "disagrees"),
    "has other noise": ({"index": "uint(index + 1)"}, "disagrees"),
    "has no block maximum": ({"exchange": "{0}"}, "disagrees"),
    "is wrong beside a tiny eps": ({"add": "{0} + ({1} == 1e-8f ? 0 : {1})"}, "disagrees"),
    "ignores the guard": ({"select": "{0} || true ? {1} : {2}"}, "disagrees"),
    "is wrong in one element": ({"negate": "index + 1 == size ? {0} : -{0}"}, "disagrees"),
}


@pytest.mark.parametrize("breakage", BREAKAGES)
def test_a_broken_kernel_is_caught_and_training_goes_on(breakage, monkeypatch):
    spellings, message = BREAKAGES[breakage]
    use_gpu(Gpu(replace(DIALECTS[0], spellings=DIALECTS[0].spellings | spellings)), monkeypatch)

    def run():
        shapes, optimizer = {"a": (64, 32), "b": (2000,)}, build("AdamW", precision="int8")
        model = tensors(0, shapes, mx.bfloat16)
        for gradients in gradient_stream(3, shapes):
            optimizer.update(model, gradients, when=mx.array(True))
        return [model, optimizer.state]

    with pytest.warns(UserWarning, match=f"AdamW.*{message}.*mlx_optim check") as caught:
        actual = run()
    assert len(caught) == 1
    with fallback_path():
        assert_identical(actual, run())


def test_a_broken_norm_is_caught(monkeypatch):
    spellings = DIALECTS[0].spellings | {"simd_sum": "{0}"}
    use_gpu(Gpu(replace(DIALECTS[0], spellings=spellings)), monkeypatch)
    with pytest.warns(UserWarning, match="norm.*disagrees"):
        assert global_norm([mx.ones(100)]).item() == pytest.approx(10)


def test_a_trial_leaves_the_random_state_alone(monkeypatch):
    use_gpu(Gpu(DIALECTS[0]), monkeypatch)
    mx.random.seed(5)
    expected = mx.random.uniform().item()
    mx.random.seed(5)
    optim.Sgd(0.1, **GUARDED).update([mx.ones(9, mx.bfloat16)], [mx.ones(9)])
    assert mx.random.uniform().item() == expected


# NVIDIA's own compiler


def nvrtc_errors(source):
    root = files("nvidia") / "cu13"
    for name in sorted(map(str, (root / "lib").iterdir())):  # the built-ins come first
        if "libnvrtc" in name and ".alt." not in name:
            nvrtc = ctypes.CDLL(name, ctypes.RTLD_GLOBAL)
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    assert (
        nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"k", 0, None, None) == 0
    )
    options = ["--gpu-architecture=compute_80", "--device-as-default-execution-space", "-w"]
    options = [option.encode() for option in (*options, f"-I{root / 'include'}")]
    failed = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * 4)(*options))
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    nvrtc.nvrtcGetProgramLog(program, log := ctypes.create_string_buffer(size.value))
    return log.value.decode() if failed else None


@pytest.mark.slow
@simulated
def test_every_kernel_compiles_for_cuda(monkeypatch):
    functions = {}

    def record(name, input_names, output_names, source, header):
        def call(inputs, output_shapes, output_dtypes, **_):
            dtypes = [x.dtype for x in inputs], output_dtypes
            text, _ = simulator.cuda_function(name, input_names, output_names, source, *dtypes)
            functions[text] = name
            return [mx.zeros(*form) for form in zip(output_shapes, output_dtypes)]

        return call

    use_gpu(Gpu(CUDA), monkeypatch)
    monkeypatch.setattr(mx.fast, "cuda_kernel", record)
    monkeypatch.setattr(device, "try_kernel", lambda *_: None)
    monkeypatch.setattr(device, "try_norm", lambda *_, **__: None)
    for name in ELEMENTWISE:
        for dtype, precision in CONVERTING:
            model = masked_model((33, 35), dtype)
            build(name, precision=precision, **GUARDED).update(model, {"w": model.w})
    for name, options in REDUCING.items():
        model = masked_model((33, 35), mx.bfloat16)
        build(name, precision="int4", **options, **GUARDED).update(model, {"w": model.w})
    monkeypatch.setattr(device, "_MOST_FOR_32_BITS", 0)
    optim.AdamW(0.1, precision="int4", **GUARDED).update(*[[mx.ones((300, 300), mx.bfloat16)]] * 2)
    optim.AdamW(0.1).update(*[[mx.ones(64)] * 3] * 2)
    assert len(functions) > 0.7 * len(ELEMENTWISE) * len(CONVERTING)  # some rules trace alike

    types = "using int8_t = signed char; using uint8_t = unsigned char; using int16_t = short;"
    types += "using int32_t = int; using uint32_t = unsigned; using uint64_t = unsigned long;"
    start = f"#include <cuda_bf16.h>\n#include <cuda_fp16.h>\n{types}{CUDA.header}"
    # Unrolling takes minutes, and can find no other error. The last kernels keep it.
    rolled = [text.replace("#pragma unroll", "#pragma unroll 1") for text in list(functions)[:-2]]
    assert nvrtc_errors(start + "".join(rolled + list(functions)[-2:])) is None
    assert "__shfl_xor" in nvrtc_errors(start.replace("_sync(0xffffffff, ", "_sync("))
