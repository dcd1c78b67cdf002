"""One update on its way through the optimizers: what is asked, and what is proposed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import mlx.core as mx

from mlx_optim.state.commit import Commit
from mlx_optim.tree.model import ModelIndex, Tag
from mlx_optim.tree.outline import pick
from mlx_optim.tree.paths import Path


class Share(Protocol):
    """This process's part in an update that several processes divide between them."""

    def owns(self, path: Path) -> bool: ...

    def total(self, values: mx.array) -> mx.array: ...


@dataclass
class Request:
    """The parameters that have a gradient, in the model's order."""

    paths: list[Path]
    gradients: list[mx.array]
    parameters: list[mx.array]
    tags: list[Tag | None]
    model: ModelIndex | None = None
    """The whole model, or None for `update_single`."""
    when: mx.array | None = None
    """A boolean on the device. If it is false, nothing may change."""
    share: Share | None = None
    structure: object = None
    """If not None, it is equal for requests that differ only in their arrays' values."""

    def subset(self, positions: Sequence[int]) -> "Request":
        return replace(
            self,
            paths=pick(self.paths, positions),
            gradients=pick(self.gradients, positions),
            parameters=pick(self.parameters, positions),
            tags=pick(self.tags, positions),
            structure=self.structure and (self.structure, tuple(positions)),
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
    ends_on_cpu: bool = False
    """Some of that state is long work on the CPU stream."""
    residuals: dict[Path, tuple[mx.array, dict[str, mx.array]]] = field(default_factory=dict)
    """Each half-precision weight's new residual, and the slots that will hold it."""

    def residual(self, path: Path) -> mx.array | None:
        return self.residuals[path][0] if path in self.residuals else None

    def absorb(self, part: "Proposal", positions: Iterable[int]) -> None:
        """Take over the proposal for a subset of the parameters."""
        for position, parameter in zip(positions, part.parameters):
            self.parameters[position] = parameter
        self.commits += part.commits
        self.also_evaluate += part.also_evaluate
        self.ends_on_cpu |= part.ends_on_cpu
        self.residuals |= part.residuals
