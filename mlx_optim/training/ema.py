"""An exponential moving average of the weights."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx

from mlx_optim.core.averaging import Averaging
from mlx_optim.core.composite import Inner
from mlx_optim.core.options import BETA, Scalar
from mlx_optim.core.request import Proposal, Request
from mlx_optim.models import Sites
from mlx_optim.precision.residual import exact_weight
from mlx_optim.training.wrapper import Wrapper

__all__ = ["Ema"]


class Ema(Wrapper[Inner], Averaging):
    """Trains as `optimizer` does, and keeps `average += (1 − decay)·(weights − average)`.

    The average is float32, starts at the first weights, and stands still on a skipped step.
    `decay` may be a schedule. Evaluate it with `with ema.averaged(model):`.
    """

    _slot = "average"

    def __init__(self, optimizer: Inner, decay: Scalar = 0.999) -> None:
        self.decay = BETA("decay", decay)
        super().__init__(optimizer)

    def _settings(self) -> dict[str, Any]:
        return {"decay": "a schedule" if callable(self.decay) else self.decay}

    def _first_value(self, parameter: mx.array) -> mx.array:
        return parameter.astype(mx.float32)

    def _float32_averages(self, sites: Sites) -> Iterator[tuple[int, mx.array]]:
        self._store.require()
        for position, path in enumerate(sites.paths):
            if home := self._store.find(path, sites):
                yield position, self._store.entries[home][self._slot]

    def _propose(self, request: Request) -> Proposal:
        averages = self._kept(request)
        rate = BETA.on_device(self.decay, self.step)["complement"]
        proposal = self.optimizer._propose(request)
        if proposal.applied is not None:
            rate = rate * proposal.applied
        averages = [
            _approach(average, rate, parameter, proposal.residual(path))
            for average, path, parameter in zip(averages, request.paths, proposal.parameters)
        ]
        return self._add_to(proposal, request, averages)


@mx.compile
def _approach(
    average: mx.array, rate: mx.array, parameter: mx.array, residual: mx.array | None
) -> mx.array:
    return average + rate * (exact_weight(parameter, residual) - average)
