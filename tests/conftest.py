"""Each fused kernel takes half a second to build on the CPU, so compilation is opt-in here."""

import mlx.core as mx
import pytest


@pytest.fixture(autouse=True)
def _seeded_and_uncompiled():
    mx.random.seed(0)
    mx.disable_compile()
    yield
    mx.enable_compile()


@pytest.fixture
def compiled(_seeded_and_uncompiled):
    mx.enable_compile()


@pytest.fixture(params=["uncompiled", "compiled"])
def either_mode(request, _seeded_and_uncompiled):
    if request.param == "compiled":
        mx.enable_compile()
