"""Runs one update on a chosen path, and compares the paths."""

import math
import os
from contextlib import contextmanager
from typing import get_args
from unittest.mock import patch

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten

import mlx_optim as optim
import simulator
from benchmarks.launches import launches
from mlx_optim.kernels import backend, cpu, gpu, paths
from mlx_optim.kernels.agreement import disagreement
from mlx_optim.kernels.gpu import CUDA, METAL
from mlx_optim.kernels.step import PARAMETER
from mlx_optim.precision.slots import Precision
from support import assert_identical, gradient_stream, stepper, tensors

AROUND_THE_RULE = ["Muon", "NorMuon", "PSGLD", "SGLD", "SOAP"]
"""No kernel can express these, as they multiply matrices or draw random numbers."""

on_cpu_kernels = pytest.mark.skipif(
    mx.default_device() != mx.cpu or os.uname().sysname != "Linux", reason="CPU kernels need Linux"
)


@contextmanager
def fallback_path():
    with patch.dict(os.environ, {paths.SWITCH: "0"}):
        yield


def kernel_count(*trees):
    return launches(*trees)["GeneratedKernel"]


def address(array):
    raw = array.view(mx.uint16) if array.dtype == mx.bfloat16 else array
    return np.array(raw, copy=False).ctypes.data


def assert_same_values(actual, expected):
    """Equal to the bit, except that all NaNs are alike."""
    actual, expected = dict(tree_flatten(actual)), dict(tree_flatten(expected))
    assert actual.keys() == expected.keys()
    for key, array in expected.items():
        assert (actual[key].shape, actual[key].dtype) == (array.shape, array.dtype), key
        np.testing.assert_array_equal(actual[key].astype(mx.float32), array.astype(mx.float32), key)


HAS_GPU = mx.default_device() == mx.gpu
simulated = pytest.mark.skipif(
    HAS_GPU or os.uname().sysname != "Linux", reason="the simulator is for Linux without a GPU"
)
DIALECTS = [METAL if mx.metal.is_available() else CUDA] if HAS_GPU else [METAL, CUDA]


def use_gpu(device, monkeypatch):
    """Sends updates to this back end: the real device if there is one, or else the simulator."""
    dialect = device._dialect
    if not HAS_GPU:
        if os.uname().sysname != "Linux":
            pytest.skip("the simulator is for Linux")
        monkeypatch.setattr(mx.fast, dialect.constructor, getattr(simulator, dialect.constructor))
    monkeypatch.setattr(gpu if HAS_GPU else cpu, "backend", lambda: device)
    monkeypatch.setattr(backend, "_reported", set())
    return device


FORMS = [
    (dtype, precision)
    for dtype in (mx.float32, mx.bfloat16, mx.float16)
    for precision in get_args(Precision)
]
GUARDED = {"skip_nonfinite": True, "transforms": [optim.transforms.clip_by_global_norm(30.0)]}
every_dialect = pytest.mark.parametrize("dialect", DIALECTS, ids=lambda dialect: dialect.name)


def masked_model(shape, dtype, count=1):
    model = nn.Module()
    model.w = list(tensors(0, dict.fromkeys(range(count), shape), dtype).values())
    mask = mx.arange(math.prod(shape)).reshape(shape) % 3 == 1
    optim.parameters.freeze_weights(model, "w.*", {f"w.{n}": mask for n in range(count)})
    return model


def assert_matches_fallback(optimizer, shape, dtype, count=1, compile_it=False):
    """Three steps, the second of them skipped, each from one state on both paths."""
    model, shapes = masked_model(shape, dtype, count), {f"w.{n}": shape for n in range(count)}
    steps = gradient_stream(3, shapes, dtype)
    steps[1]["w.0"] = steps[1]["w.0"] * mx.nan
    optimizer.init(model)
    step = stepper(optimizer, model, compile_it)

    def stored(optimizer, model):
        return [
            {name: x for name, x in slots.items() if name != "clock"} | {PARAMETER: weight}
            for slots, weight in zip(optimizer.state["w"], model.w, strict=True)
        ]

    for index, gradients in enumerate(steps):
        old, twin = stored(optimizer, model), optimizer.clone()
        twin_model = masked_model(shape, dtype, count)
        twin_model.w = list(model.w)
        with fallback_path():
            twin.update(twin_model, gradients)
        if compile_it:
            mx.enable_compile()
        step(gradients)
        mx.disable_compile()
        for each in zip(stored(optimizer, model), stored(twin, twin_model), old):
            assert disagreement(*each, shape) is None
        if index == 1:
            assert_identical(stored(optimizer, model), old)
    assert optimizer.metrics["skipped_steps"].item() == 1
