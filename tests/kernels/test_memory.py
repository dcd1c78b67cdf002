"""The peak of a whole training step, which does not depend on the machine's speed."""

import mlx.core as mx
import pytest

import mlx_optim as optim
from benchmarks import memory
from benchmarks.full_queue import full_queue
from kernel_support import assert_same_values, on_cpu_kernels
from mlx_optim.kernels import pacing
from support import gradient_stream, tensors, train

# A GPU keeps whole command buffers in flight, which for a model this small is most of a step.
pytestmark = [on_cpu_kernels, pytest.mark.usefixtures("kernels")]

LIMITS = {"float32": (13, 14.8), "bfloat16": (6.9, 8.7), "int8": (5, 6.8), "int4": (4, 5.8)}


def peak(precision, **options):
    return memory.measure(precision, steps=2, **options)[1]


@pytest.mark.parametrize("precision", LIMITS)
@pytest.mark.parametrize("clips", [False, True], ids=["", "clipping"])
@pytest.mark.parametrize("path", ["kernels", "no reuse"])
@pytest.mark.slow
def test_a_whole_step_stays_within_its_bytes(precision, clips, path):
    assert peak(precision, clips=clips, path=path) <= LIMITS[precision][clips]


@pytest.mark.parametrize("clips", [False, True], ids=["", "clipping"])
def test_a_compiled_step_frees_each_gradient_too(clips, compiled):
    """The weights stand in for a model, whose backward pass would build dozens of kernels."""
    model = [mx.ones((256, 512), mx.bfloat16) + 0 for _ in range(100)]
    transforms = [optim.transforms.clip_by_global_norm(1.0)] * clips
    optimizer = optim.AdamW(1e-5, precision="int8", transforms=transforms)
    optimizer.init(model)
    state = [model, optimizer.state]
    step = mx.compile(lambda: optimizer.update(model, [-w for w in model]), state, state)
    with memory.on_path("no reuse"):
        for _ in range(2):
            mx.eval(state)
            mx.synchronize()
            resting = mx.get_active_memory()
            mx.reset_peak_memory()
            step()
            mx.eval(state)
    assert (mx.get_peak_memory() - resting) / (100 * 256 * 512) < 0.5 + 2 * clips


@pytest.mark.slow
def test_the_fallback_is_bounded_too():
    assert peak("int8", path="fallback") <= 6.5


@full_queue()
def excess_on_the_fallback(shapes):
    model = [mx.ones(shape, mx.bfloat16) + 0 for shape in shapes]
    optimizer = optim.AdamW(1e-5, precision="int8")
    with memory.on_path("fallback"):
        train(optimizer, model, [[-w for w in model]])
        mx.synchronize()
        resting = mx.get_active_memory()
        mx.reset_peak_memory()
        optimizer.update(model, [-w for w in model])
        mx.eval(model, optimizer.state)
    return mx.get_peak_memory() - resting


def test_the_fallbacks_excess_does_not_grow_with_the_number_of_tensors():
    few, many = (excess_on_the_fallback([(256, 256), (128, 600)] * n) for n in (6, 36))
    assert many < 1.25 * few


def test_a_huge_embedding_needs_no_whole_float32_copy():
    """Its gradient and new arrays take 6.2 bytes, and their pieces 4.2 until they are joined."""
    assert excess_on_the_fallback([(16_384, 256)]) < 11 * 16_384 * 256


@pytest.mark.parametrize("precision", ["bfloat16", "int8", "int4"])
def test_pieces_give_the_bits_of_a_whole_update(precision, monkeypatch):
    shapes = {"a": (7, 11, 67), "b": (7, 11, 67)}

    def run():
        optimizer = optim.AdamW(0.1, precision=precision, skip_nonfinite=True)
        with memory.on_path("fallback"):
            model = train(optimizer, tensors(0, shapes, mx.bfloat16), gradient_stream(2, shapes))
        return [model, optimizer.state]

    whole, cuts = run(), []
    monkeypatch.setattr(pacing, "_SMALLEST_PIECE", 1024)
    monkeypatch.setattr(pacing, "_cut", lambda *x, cut=pacing._cut: cuts.append(x) or cut(*x))
    assert_same_values(run(), whole)
    assert cuts


@pytest.mark.parametrize(
    "divisor", [lambda g: g.shape[0], lambda g: mx.max(g)], ids=["shape", "max"]
)
def test_a_rule_that_would_notice_is_not_cut(divisor, monkeypatch):
    class Scaled(optim.Sgd):
        @classmethod
        def rule(cls, g, p, s, o):
            return -g / divisor(g), {}

    monkeypatch.setattr(pacing, "_SMALLEST_PIECE", 1024)
    model, gradient = [mx.zeros((64, 100))], mx.arange(6400.0).reshape(64, 100)
    with memory.on_path("fallback"):
        Scaled(1.0, precision="int8").update(model, [gradient])
    assert_same_values(model, [-gradient / divisor(gradient)])
