"""Which rank keeps the state of which parameter."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import mlx.core as mx

from mlx_optim.distributed.collectives import Collectives
from mlx_optim.storage.snapshot import Snapshot
from mlx_optim.tree.paths import Path, dotted


@dataclass(frozen=True)
class Ownership:
    """Each parameter's owning rank. All ranks compute the same owners, which never change."""

    ranks: dict[str, int]
    loads: list[int]

    def including(self, sizes: Mapping[str, int]) -> "Ownership":
        """Assign new parameters, largest first, each to the rank that owns the fewest elements."""
        new = sorted(sizes.keys() - self.ranks.keys(), key=lambda name: (-sizes[name], name))
        if not new:
            return self
        ranks, loads = dict(self.ranks), list(self.loads)
        for name in new:
            ranks[name] = loads.index(min(loads))
            loads[ranks[name]] += sizes[name]
        return Ownership(ranks, loads)


@dataclass
class RankShare:
    ownership: Ownership
    collectives: Collectives
    is_scattered: bool = False

    def of_all_ranks(self, array: mx.array) -> mx.array:
        return self.collectives.of_all_ranks(array)

    def owns(self, path: Path) -> bool:
        return self.ownership.ranks[dotted(path)] == self.collectives.group.rank()

    def total(self, values: mx.array) -> mx.array:
        return self.collectives.total(values)


def keep_only(snapshot: Snapshot, share: RankShare) -> Snapshot:
    slots = {path: entry for path, entry in snapshot.slots.items() if share.owns(path)}
    return replace(snapshot, slots=slots, parts=[keep_only(p, share) for p in snapshot.parts])
