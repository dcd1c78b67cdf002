"""Runs one update on a chosen path, and compares the paths."""

import os
from contextlib import contextmanager
from unittest.mock import patch

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten

from benchmarks.launches import launches
from mlx_optim.kernels import paths

on_cpu_kernels = pytest.mark.skipif(
    mx.default_device() != mx.cpu or os.uname().sysname != "Linux", reason="CPU kernels need Linux"
)


@contextmanager
def graph_path():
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
