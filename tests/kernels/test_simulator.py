"""The simulator must reject what Metal would, or it proves nothing."""

import mlx.core as mx
import pytest

import simulator
from kernel_support import simulated

pytestmark = simulated

ORDINARY = "uint i = thread_position_in_grid.x; "


def run(source, values=None, inputs=1, threads=64):
    values = mx.arange(64.0) if values is None else values
    names = ["x", *(f"x{i}" for i in range(1, inputs))]
    kernel = simulator.metal_kernel("trial", names, ["y"], ORDINARY + source)
    return kernel([values] * inputs, [values.shape], [mx.float32], (threads, 1, 1), (32, 1, 1))[0]


def test_it_runs_the_grid_in_simdgroups():
    result = run("y[i] = simd_sum(x[i]) + float(simd_max(int(i)));")
    assert result.tolist() == [sum(range(32)) + 31] * 32 + [sum(range(32, 64)) + 63] * 32


def test_it_flushes_subnormals_and_leaves_the_host_as_it_was():
    assert run("y[i] = x[i] * 0.25f;", mx.full(64, 2e-38)).tolist() == [0] * 64
    assert 2e-308 * 0.25**1 > 0 and (mx.array(2e-38) * 0.25).item() > 0


def test_it_allows_31_buffers_and_no_more():
    assert run("y[i] = x29[i];", inputs=30).tolist() == list(range(64))
    with pytest.raises(simulator.Rejected, match="31 buffers"):
        run("y[i] = x29[i];", inputs=31)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("double wide = x[i]; y[i] = wide;", "poisoned"),
        ("y[i] = x[i] * 0.1;", "double"),
        ("y[i] = x[i]; // β", "ASCII"),
        ("const float* plain = x; y[i] = plain[i];", "cannot initialize"),
        ("const constant float* other = x; y[i] = other[i];", "address space|cannot initialize"),
        ("y[i] = log(x[i]);", "undeclared identifier 'log'"),
        ("y[i] = as_type<ushort>(x[i]);", "one size"),
        ("y[i] = x[i + 1];", "out of bounds"),
        ("y[i] = x[int(i) - 1];", "out of bounds"),
        ("y[i] = 0; y[i + 1] = 0;", "out of bounds"),
        ("y[i] = 0; ((device float*)x)[i] = 1;", "writes an input"),
        ("if (i < 63) y[i] = 0;", "never written"),
        ("y[i] = 0; if (i < 40) y[i] = simd_sum(x[i]);", "lanes are missing"),
    ],
)
def test_it_rejects(source, message):
    with pytest.raises(simulator.Rejected, match=message):
        run(source)


def test_a_few_elements_are_in_the_constant_address_space():
    source = "const device float* all = x; y[i] = all[i];"
    assert run(source, mx.ones(8), threads=8).tolist() == [1] * 8
    with pytest.raises(simulator.Rejected, match="cannot initialize"):
        run(source, mx.ones(7), threads=7)
