"""Half-precision weights and low-precision state must learn as float32 does."""

import mlx.core as mx
import numpy as np
import pytest

import mlx_optim as optim
from mlx_optim.precision import blocks
from mlx_optim.precision.rounding import Dither, round_stochastically
from mlx_optim.precision.slots import decode
from support import as_numpy, assert_identical, gradient_stream, tensors, train

half = pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16], ids=str)
low_precision = pytest.mark.parametrize("precision", ["bfloat16", "int8"])


def repeat(optimizer, weight, gradient, steps):
    return train(optimizer, {"w": weight}, [{"w": gradient}] * steps)["w"]


def distance(a, b):
    return np.linalg.norm(as_numpy([a])["0"] - as_numpy([b])["0"])


def bytes_per_parameter(optimizer, weight):
    return sum(a.nbytes for a in optimizer.state["w"].values()) / weight.size


@half
def test_small_steps_add_up(dtype, either_mode):
    shapes = {"w": (20_000,)}
    start = (0.02 * tensors(0, shapes)["w"]).astype(dtype)
    steps = gradient_stream(8, shapes, dtype) * 50
    optimizer = optim.AdamW(1e-5, bias_correction=True, precision="float32")
    ours = train(optimizer, {"w": start}, steps)["w"]
    full = train(optim.AdamW(1e-5, bias_correction=True), {"w": start.astype(mx.float32)}, steps)[
        "w"
    ]
    assert distance(ours, start) / distance(full, start) == pytest.approx(1, abs=0.02)
    assert bytes_per_parameter(optimizer, start) == 10


@half
@pytest.mark.parametrize("size", [1e-6, 1e-3, 1.0, 1.99, 300.0])
def test_the_residual_is_as_good_at_every_magnitude(dtype, size):
    start = mx.array([size, -size], dtype)
    change = float(start[0].item()) * 1e-4
    moved = repeat(optim.Sgd(change, precision="float32"), start, mx.array([1.0, -1.0]), 200)
    expected = mx.array([start[0].item() - 200 * change, 200 * change - start[0].item()])
    assert_identical([moved], [expected.astype(dtype)])


@half
def test_weight_decay_adds_up(dtype):
    decayed = repeat(
        optim.AdamW(1e-3, weight_decay=0.1, precision="float32"),
        mx.ones(1, dtype),
        mx.zeros(1),
        500,
    )
    assert decayed.item() == mx.array((1 - 1e-4) ** 500, dtype).item()


@half
@pytest.mark.parametrize("value", [0.0, 1.0, -0.5, 1.96875, 1e-3])
def test_weights_set_from_outside_are_respected(dtype, value):
    shapes, optimizer = {"w": (500,)}, optim.Sgd(1e-3, precision="float32")
    model = train(optimizer, tensors(0, shapes, dtype), gradient_stream(5, shapes))
    model["w"] = mx.full(500, value, dtype)
    optimizer.update(model, {"w": mx.zeros(500)})
    assert_identical(model, {"w": mx.full(500, value, dtype)})


@pytest.mark.slow
def test_bfloat16_adam_reaches_the_exact_values(either_mode):
    optimizer, one = (
        optim.Adam(1e-3, bias_correction=True, precision="float32"),
        mx.ones(1, mx.bfloat16),
    )
    assert repeat(optimizer, one, one, 500).item() == 0.5
    repeat(optimizer, one, one, 1500)
    assert optimizer.state["w"]["v"].item() == pytest.approx(1 - 0.999**2000, rel=1e-4)


@pytest.mark.parametrize(
    ("gradient", "expected"), [(0.0, 1.0), (1e-3, 1 - 1e-3 * 0.1 / 0.001**0.5)]
)
def test_float16_gradients_do_not_underflow(gradient, expected):
    weight = repeat(
        optim.Adam(1e-3, precision="float32"),
        mx.ones(1, mx.float16),
        mx.array([gradient], mx.float16),
        1,
    )
    assert weight.item() == mx.array(expected, mx.float16).item()


def test_adafactor_survives_a_dead_row_beside_a_huge_one(either_mode):
    gradient = mx.array([[0.0] * 3, [1e8] * 3])
    weight = repeat(optim.Adafactor(), mx.ones((2, 3)), gradient, 1)
    np.testing.assert_allclose(weight, [[1] * 3, [0.99] * 3], rtol=1e-6)


@pytest.mark.parametrize("precision", [None, "float32"])
def test_the_model_may_change_dtype_during_a_run(precision):
    optimizer, model = optim.Sgd(0.25, momentum=0.5, precision=precision), {"w": mx.zeros(1)}
    for dtype in (mx.float32, mx.bfloat16, mx.float32):
        model["w"] = model["w"].astype(dtype)
        optimizer.update(model, {"w": mx.ones(1)})
        assert ("residual" in optimizer.state["w"]) == (dtype == mx.bfloat16 and bool(precision))
        assert optimizer.state["w"]["v"].dtype == (mx.float32 if precision else dtype)
    assert model["w"].item() == -0.25 * (1 + 1.5 + 1.75)


@pytest.mark.parametrize(("precision", "limit"), [("bfloat16", 4), ("int8", 2.25), ("int4", 1.15)])
@half
def test_low_precision_state_is_within_its_budget(precision, limit, dtype):
    optimizer, weight = optim.AdamW(1e-3, precision=precision), mx.ones((100, 33), dtype)
    assert repeat(optimizer, weight, weight, 1).dtype == dtype
    assert bytes_per_parameter(optimizer, weight) <= limit


def test_memory_allocates_nothing():
    optimizer, lazy = optim.AdamW(1e-3), {"w": mx.zeros((10_000, 10_000), mx.bfloat16)}
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    assert optimizer.memory(lazy) == 4 * 10**8 + 8 + 4
    assert mx.get_peak_memory() - before < 10_000
    assert "w" not in optimizer.state


@pytest.mark.slow
@low_precision
def test_the_second_moment_decays_after_gradients_shrink(precision, kernels):
    shapes = {"w": (2048,)}
    loud = gradient_stream(50, shapes)
    quiet = [{"w": 0.1 * step["w"]} for step in loud]

    def travel(precision, dtype):
        optimizer = optim.Adam(1e-4, betas=(0.9, 0.998), bias_correction=True, precision=precision)
        model = train(optimizer, {"w": mx.zeros(2048, dtype)}, loud * 4)
        midway = model["w"]
        return distance(train(optimizer, model, quiet * 40)["w"], midway)

    assert travel(precision, mx.bfloat16) / travel("float32", mx.float32) == pytest.approx(
        1, abs=0.1
    )


@low_precision
@half
def test_stochastically_rounded_weights_move_rightly_on_average(precision, dtype):
    moved = repeat(
        optim.Sgd(1e-4, precision=precision), mx.ones((100, 100), dtype), mx.ones((100, 100)), 100
    )
    assert 1 - as_numpy([moved])["0"].mean() == pytest.approx(0.01, rel=0.03)


@low_precision
def test_rounding_is_reproducible_and_the_same_when_fused(precision, uncompiled):
    shapes = {"w": (40, 32)}
    steps = gradient_stream(3, shapes)

    def run(seed):
        optimizer = optim.Sgd(0.5, momentum=0.5, precision=precision)
        mx.random.seed(seed)
        return train(optimizer, tensors(0, shapes, mx.bfloat16), steps)

    unfused = run(1)
    assert_identical(run(2), unfused)
    mx.enable_compile()
    assert np.mean(np.array(run(3)["w"] == unfused["w"])) > 0.99


@half
@pytest.mark.parametrize("value", [1.0, 1.001, -0.9999, 3e-6, 1e-8])
def test_rounding_to_half_precision_is_unbiased(dtype, value):
    exact = mx.full((300, 300), value)
    rounded = as_numpy([round_stochastically(exact, dtype, Dither(mx.array(7)))])["0"]
    assert len(np.unique(rounded)) <= 2
    assert abs(rounded.mean() - np.float32(value)) <= 4 * rounded.std() / 300


@pytest.mark.parametrize("dtype", [mx.int8, mx.uint8], ids=str)
@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_eight_bit_values_are_unbiased_at_any_scale(dtype, scale):
    row = np.geomspace(1e-3, 1, 32) * (np.resize([1, -1], 32) if dtype == mx.int8 else 1)
    values = mx.array(np.tile(row * scale, (4000, 1)).astype(np.float32))
    decoded = blocks.dequantize(*blocks.quantize(values, dtype, Dither(mx.array(1))))
    np.testing.assert_allclose(as_numpy([decoded])["0"].mean(0) / scale, row, rtol=0.015)


def test_a_positive_second_moment_never_becomes_zero():
    values = mx.array([1.0, 1e-20, 0.0] * 11)
    decoded = blocks.dequantize(*blocks.quantize(values, mx.uint8, Dither(mx.array(1))))
    assert (decoded > 0).tolist() == (values > 0).tolist()


def test_precision_can_change_during_a_run():
    shapes = {"w": (64, 32)}
    steps, start = gradient_stream(9, shapes), tensors(0, shapes)
    optimizer, model = optim.Adam(0.01), dict(start)
    for index, precision in enumerate(("int8", "bfloat16", "float32")):
        optimizer.precision = precision
        train(optimizer, model, steps[3 * index : 3 * index + 3])
    expected = train(optim.Adam(0.01), dict(start), steps)["w"]
    assert distance(model["w"], expected) < 0.02 * distance(expected, start["w"])
    assert {name: a.dtype for name, a in optimizer.state["w"].items()} == dict.fromkeys(
        "mv", mx.float32
    )


# Quantized values that neither drift nor spike

quantized = pytest.mark.parametrize("precision", ["int8", "int4"])


@quantized
@pytest.mark.parametrize("width", [32, 24], ids=["own blocks", "shared blocks"])
def test_a_row_without_gradients_is_not_rounded_again(precision, width, kernels):
    shapes = {"w": (64, width)}
    steps, is_used = gradient_stream(20, shapes), (mx.arange(64) % 2 == 0)[:, None]

    optimizer = optim.SparseAdam(1.0, betas=(0.9, 0.99), precision=precision)
    model, idle = train(optimizer, tensors(0, shapes), steps), []
    for step in steps * 15:
        idle.append(np.array(decode(optimizer.state["w"], "v", shapes["w"]))[1::2])
        train(optimizer, model, [{"w": step["w"] * is_used}])
    # A neighbour that outgrows it may move it down a band, or with int4 up with the lowest level.
    changes = np.count_nonzero(np.diff(idle, axis=0), axis=0)
    assert changes.max() <= (0 if width == 32 else 2 if precision == "int8" else 6)
    assert np.median(idle[-1] / idle[0]) == pytest.approx(1, abs=0.01)


@quantized
def test_a_maximum_that_never_decays_does_not_wander(precision, kernels):
    shapes = {"w": (2048,)}
    optimizer = optim.Adam(0.1, betas=(0.9, 0.9), amsgrad=True, precision=precision)
    model = train(optimizer, tensors(0, shapes), gradient_stream(5, shapes))
    train(optimizer, model, [{"w": mx.zeros(2048)}] * 5)
    before = decode(optimizer.state["w"], "v_max")
    train(optimizer, model, [{"w": mx.zeros(2048)}] * 300)
    assert_identical([decode(optimizer.state["w"], "v_max")], [before])


@quantized
@pytest.mark.parametrize("ratio", [1e2, 1e4, 1e7])
def test_an_outlier_column_makes_no_spikes(precision, ratio, kernels):
    def largest_step(precision):
        optimizer = optim.AdamW(1.0, weight_decay=0, bias_correction=True, precision=precision)
        scales, largest = mx.array([ratio] + [1.0] * 31), mx.array(0.0)
        for key in mx.random.split(mx.random.key(0), 400):
            model = {"w": mx.zeros((128, 32))}
            optimizer.update(model, {"w": scales * mx.random.normal((128, 32), key=key)})
            mx.eval(largest := mx.maximum(largest, mx.abs(model["w"]).max()))
        return largest.item()

    assert largest_step(precision) < 2 * largest_step("float32")


@half
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8", "int4"])
@pytest.mark.parametrize("bits", [0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001])
def test_any_nan_reaches_the_weight(dtype, precision, bits, either_path):
    gradient = mx.full(1024, mx.array(bits, mx.uint32)).view(mx.float32)
    optimizer = optim.Sgd(0.1, momentum=0.5, precision=precision)
    assert mx.isnan(repeat(optimizer, mx.ones(1024, dtype), gradient, 1)).all()
    assert mx.isnan(decode(optimizer.state["w"], "v")).all()


@pytest.mark.parametrize("dtype", [mx.int8, mx.uint8], ids=str)
def test_four_bit_values_are_unbiased_and_pack_without_loss(dtype):
    row = np.geomspace(1e-2, 1, 32) * (np.resize([1, -1], 32) if dtype == mx.int8 else 1)
    values = mx.array(np.tile(row, (40_000, 1)).astype(np.float32))
    codes, scales = blocks.quantize(values, dtype, Dither(mx.array(1)), bits=4)
    decoded = np.array(blocks.dequantize(blocks.unpack(blocks.pack(codes)), scales, bits=4))
    assert np.all(np.abs(decoded.mean(0) - row) <= 4 * decoded.std(0) / 200 + 1e-6)


def test_int4_slots_remember_their_shape(tmp_path):
    optimizer, shapes = optim.Adam(0.1, precision="int4"), {"w": (33, 35)}
    train(optimizer, tensors(0, shapes), [{"w": mx.ones((33, 35))}])
    optimizer.save(tmp_path / "plain.safetensors", "mlx")
    assert mx.load(str(tmp_path / "plain.safetensors"))["w.m"].shape == (33, 35)
    with pytest.raises(optim.GradientError, match=r"shape \(33, 35\), not \(35, 33\)"):
        optimizer.update({"w": mx.ones((35, 33))}, {"w": mx.ones((35, 33))})
