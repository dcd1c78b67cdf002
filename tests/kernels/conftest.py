import pytest

from kernel_support import use_gpu
from mlx_optim.kernels.gpu import CUDA, METAL, Gpu


class Counting(Gpu):
    """Counts the tensors that go through a kernel, apart from trials."""

    tensors = 0

    def build(self, blueprint):
        launch = super().build(blueprint)

        def counted(scalars, columns):
            self.tensors += len(columns[0])
            return launch(scalars, columns)

        return counted


@pytest.fixture(scope="session")
def devices():
    """Shared between tests, so that each kernel has one trial."""
    return {dialect: Counting(dialect) for dialect in (METAL, CUDA)}


@pytest.fixture
def on(devices, monkeypatch):
    def use(dialect):
        use_gpu(devices[dialect], monkeypatch).tensors = 0
        return devices[dialect]

    return use
