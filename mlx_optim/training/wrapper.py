"""The base of the optimizers that wrap one other."""

import copy
from typing import Any

import mlx.core as mx

from mlx_optim import checks
from mlx_optim.core.composite import Composite, Forwarding, Inner, check_optimizer
from mlx_optim.core.request import Commit, Proposal, Request
from mlx_optim.core.store import UNCAPTURED
from mlx_optim.errors import GradientError
from mlx_optim.fusion import choose
from mlx_optim.kernels.rule import Slots

__all__: list[str] = []


class Wrapper(Forwarding[Inner], Composite):
    """Adds to what one optimizer does, and keeps one float32 array for each parameter."""

    _slot: str

    def __init__(self, optimizer: Inner) -> None:
        self.optimizer = check_optimizer(optimizer)
        super().__init__()

    def __repr__(self) -> str:
        settings = "".join(f", {name}={value!r}" for name, value in self._settings().items())
        return f"{type(self).__name__}({self.optimizer!r}{settings})"

    def _first_value(self, parameter: mx.array) -> mx.array:
        return mx.zeros(parameter.shape)

    def _initialize(self, request: Request) -> list[Commit]:
        keep = self._keep(request, self._kept(request), {})
        return [*self.optimizer._initialize(request), keep]

    def _kept(self, request: Request) -> list[mx.array]:
        """The array for each of the request's parameters."""
        store = self._store
        if request.model is None:
            raise GradientError(
                f"{self.KIND} counts whole steps. Use `update`, not `update_single`."
            )
        if store.begin_step(request.parameters, request.gradients):
            raise RuntimeError(UNCAPTURED)
        if not store.is_intact(request.paths):  # `state` was edited from outside
            store.prepare(store.read(store.tree), self._first_scalars({}))()
        homes = store.homes(request.paths, request.model)
        kept = []
        for path, home, parameter in zip(request.paths, homes, request.parameters):
            array = store.entries[home].get(self._slot) if home else self._first_value(parameter)
            if array is None or array.shape != parameter.shape:
                raise store.misfit(path, f"it has no {self._slot} of shape {parameter.shape}")
            kept.append(array)
        return kept

    def _keep(self, request: Request, arrays: list[mx.array], scalars: Slots) -> Commit:
        store, name = self._store, self._slot

        def commit() -> None:
            store.write(scalars)
            for path, array in zip(request.paths, arrays):
                if path in store.entries:
                    store.entries[path][name] = array
                else:
                    store.put(path, {name: copy.copy(array)}, store.find(path, request.model))
                    store.invalidate()

        return commit

    def _add_to(
        self, proposal: Proposal, request: Request, arrays: list[mx.array], **scalars: mx.array
    ) -> Proposal:
        proposal.commits.append(self._keep(request, arrays, scalars))
        proposal.trailing += [*arrays, *scalars.values()]
        return proposal


class Periodic(Wrapper[Inner]):
    """Does something once in every `steps` calls."""

    def __init__(self, optimizer: Inner, steps: int) -> None:
        self.steps = checks.Integer(1)("steps", steps)
        super().__init__(optimizer)

    def _settings(self) -> dict[str, Any]:
        return {"steps": self.steps}

    def _first_scalars(self, at_hand: Slots) -> Slots:
        return {"position": mx.array(0, mx.int32)}

    def _tick(self, counts: mx.array | None) -> tuple[mx.array, mx.array]:
        """Whether this call is the last of its period, and the next position, on the device."""
        position = self._store.scalars()["position"]
        due = position == self.steps - 1
        following = choose(counts, (position + 1) % self.steps, position)
        return due if counts is None else due & counts, following
