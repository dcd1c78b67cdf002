"""One update on its way through the optimizers: what is asked, and what is proposed."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import mlx.core as mx

from mlx_optim.errors import GradientError
from mlx_optim.kernels.rule import Slots
from mlx_optim.precision.residual import RESIDUAL
from mlx_optim.state.store import Commit
from mlx_optim.tree.model import ModelIndex, Tag
from mlx_optim.tree.paths import Path, pick
from mlx_optim.tree.shards import Shardings


class Share(Protocol):
    """This process's part in an update that several processes divide between them."""

    is_scattered: bool
    """Only the gradients of the parameters that this process owns are averaged over ranks."""

    def owns(self, path: Path) -> bool: ...

    def of_all_ranks(self, array: mx.array) -> mx.array: ...

    def total(self, values: mx.array) -> mx.array: ...


@dataclass
class Request:
    """The parameters that have a gradient, in the model's order."""

    paths: list[Path]
    gradients: list[mx.array]
    parameters: list[mx.array]
    tags: list[Tag | None]
    """Each parameter's mask and optimizer id, if it has any."""
    index: Callable[[], ModelIndex]
    """Indexes the whole model, once. Most steps never need to."""
    key: object
    """The plan cache's key. It is equal for requests that differ only in their arrays' values."""
    is_single: bool = False
    """The request comes from `update_single`, so `model` holds this one parameter."""
    is_init: bool = False
    """The request comes from `init`: state is created, and no step is taken."""
    when: mx.array | None = None
    """A boolean on the device. If it is false, nothing may change."""
    when_each: list[mx.array] | None = None
    """`when` for each tensor. All are false if `when` is."""
    when_any: list[mx.array] | None = None
    """`when_each` for the whole model, not just this part. A step counts if any is true."""
    weight: mx.array | None = None
    """How much these gradients count in a mean over micro-batches or ranks."""
    flush: Sequence[object] = ()
    """Each `Accumulate` that must apply its partial batch. The gradients are then placeholders."""
    share: Share | None = None
    shardings: Shardings = field(default_factory=dict)
    """The sharding of each tensor that is divided between ranks."""

    @property
    def model(self) -> ModelIndex:
        return self.index()

    def owned(self) -> Sequence[int]:
        """The positions that this process updates."""
        every = range(len(self.paths))
        return every if self.share is None else [i for i in every if self.share.owns(self.paths[i])]

    def applied_gradients(self) -> list[mx.array]:
        """The gradients, with zeros for each tensor that `when_each` skips."""
        return [mx.where(x, g, 0) for x, g in zip(self.when_each or (), self.gradients)]

    def unmasked_gradients(self) -> list[mx.array]:
        """The gradients, with zeros for frozen elements."""
        pairs = zip(self.gradients, self.tags)
        return [mx.where(tag["mask"], 0, g) if tag and "mask" in tag else g for g, tag in pairs]

    def whole_parameter(self, position: int) -> mx.array:
        """What a selector sees. A shard is gathered lazily, so its whole shape costs nothing."""
        sharding, parameter = self.shardings.get(self.paths[position]), self.parameters[position]
        return sharding.gather(parameter) if sharding else parameter

    def require_whole(self, reason: str) -> None:
        if self.is_single:
            raise GradientError(f"{reason}. Use `update`, not `update_single`.")

    def subset(self, positions: Sequence[int]) -> "Request":
        return replace(
            self,
            paths=pick(self.paths, positions),
            gradients=pick(self.gradients, positions),
            parameters=pick(self.parameters, positions),
            when_each=self.when_each and pick(self.when_each, positions),
            tags=pick(self.tags, positions),
            key=(self.key, tuple(positions)),
        )


@dataclass
class Proposal:
    """New values, and the commits that will store them. Until those run nothing has changed."""

    parameters: list[mx.array]
    applied: mx.array | None = None
    """False on the device if the step is skipped; None if it cannot be."""
    commits: list[Commit] = field(default_factory=list)
    also_evaluate: list[mx.array] = field(default_factory=list)
    """New state that no parameter is computed from."""
    launch: Commit | None = None
    """Starts the exchanges with other processes. Call it after dropping the old arrays."""
    ends_on_cpu: bool = False
    """Part of `also_evaluate` is slow work on the CPU stream."""
    residuals: dict[Path, tuple[Slots, list[mx.array], int]] = field(default_factory=dict)
    """For each half-precision weight: its entry, and the list and index of its new residual."""

    def residual(self, path: Path, *, old: bool = False) -> mx.array | None:
        if path not in self.residuals:
            return None
        entry, column, at = self.residuals[path]
        return entry[RESIDUAL] if old else column[at]

    def replace_residual(self, path: Path, residual: mx.array) -> None:
        _, column, at = self.residuals[path]
        column[at] = residual

    def absorb(self, part: "Proposal", positions: Iterable[int]) -> None:
        """Merge in the proposal for a subset of the parameters."""
        for position, parameter in zip(positions, part.parameters):
            self.parameters[position] = parameter
        self.commits += part.commits
        self.also_evaluate += part.also_evaluate
        self.ends_on_cpu |= part.ends_on_cpu
        self.residuals |= part.residuals
