"""Which remedies a run gets, and MLX's limits while it runs."""

import math

import mlx.core as mx
import pytest

from mlx_optim import BuildError
from mlx_optim.memory import Limit, fit

REMEDIES = [
    ("checkpoint", True),
    ("useless", True),
    ("unsupported", True),
    ("bits", 16),
    ("bits", 8),
]


def peak_with(checkpoint=False, useless=False, unsupported=False, bits=32):
    if unsupported:
        raise BuildError("not with this optimizer")
    return 10 * bits + (20 if checkpoint else 40)


@pytest.mark.parametrize(
    "limit, expected",
    [
        (Limit(360, 1000, True), {}),
        (Limit(359, 1000, True), {"checkpoint": True}),
        (Limit(200, 1000, True), {"checkpoint": True, "bits": 16}),
        (Limit(179, 1000, True), {"checkpoint": True, "bits": 8}),
        # It cannot fit what the device recommends, so its numbers change only to fit the device.
        (Limit(50, 1000, False), {"checkpoint": True}),
        (Limit(50, 200, False), {"checkpoint": True, "bits": 16}),
        (Limit(50, 1000, True), {"checkpoint": True, "bits": 8}),
    ],
)
def test_remedies_are_added_in_order_and_only_if_they_help(limit, expected):
    assert fit(peak_with, REMEDIES, limit, preferred="checkpoint") == expected


def test_mlx_gets_the_limit_while_the_run_lasts():
    usual = mx.get_memory_limit()
    with Limit(3_000_000, math.inf, True).enforced():
        assert mx.get_memory_limit() == 3_000_000
    assert mx.get_memory_limit() == usual
