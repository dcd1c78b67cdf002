"""Runs one update on a chosen path, and compares the paths."""

import os
from contextlib import contextmanager
from unittest.mock import patch

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten

import simulator
from benchmarks.launches import launches
from mlx_optim.kernels import backend, cpu, gpu, paths
from mlx_optim.kernels.gpu import CUDA, METAL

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
