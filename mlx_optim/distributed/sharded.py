"""ZeRO stage 1 on whole tensors."""

import copy
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import mlx.core as mx

from mlx_optim.core.composite import Holder, Inner, check_optimizer
from mlx_optim.distributed.collectives import Collectives
from mlx_optim.engine.request import Proposal, Request
from mlx_optim.errors import BuildError, CheckpointError
from mlx_optim.kernels.rule import Slots
from mlx_optim.state.commit import Commit, commit
from mlx_optim.storage import files
from mlx_optim.storage.snapshot import Snapshot
from mlx_optim.tree.paths import Path, Tree, dotted, flatten, insert

__all__ = ["Sharded"]


class Sharded(Holder[Inner]):
    """Each rank keeps the state of its own share of the parameters (Rajbhandari et al. 2020,
    arXiv 1910.02054).

    `update` takes this rank's gradients and averages them over the group. Transforms and the guard
    see that whole average, each rank updates its share, and all ranks receive all the new weights.
    Every rank must make the same calls, `save` included, with the same set of gradients.

    Files are the plain optimizer's, and load on any number of ranks. `state` is this rank's share.
    """

    def __init__(self, optimizer: Inner, group: mx.distributed.Group | None = None) -> None:
        if not check_optimizer(optimizer)._is_shardable():
            raise BuildError(
                f"{optimizer.KIND} cannot be sharded. If it wraps an optimizer, put Sharded around "
                "that one: Ema(Sharded(AdamW(...)))."
            )
        self.optimizer = optimizer
        self.group = mx.distributed.init() if group is None else group
        self._ownership = _Ownership({}, [0] * self.group.size())
        if self._is_divided:
            self._share_random_keys()
            commit(self._prepare(optimizer._snapshot()))  # lets go of other ranks' shares
        self._is_built = True

    @property
    def _is_divided(self) -> bool:
        return self.group.size() > 1

    def __repr__(self) -> str:
        return f"Sharded({self.optimizer!r}, rank {self.group.rank()} of {self.group.size()})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "group"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, group=mx.distributed.init())

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(copy.deepcopy(self.__getstate__(), memo), group=self.group)
        return twin

    def _share_random_keys(self) -> None:
        state = self.optimizer.state
        keys = {path: key for path, key in flatten(state) if path[-2:] == ("_optim", "key")}
        shared = Collectives(self.group).broadcast(list(keys.values()), source=0)
        mx.eval(shared)
        for path, key in zip(keys, shared):
            insert(state, path, key)

    # Updates

    def _is_sharded(self) -> bool:
        return True

    def _agree(self, request: Request) -> None:
        if self._is_divided and request.when is not None:
            collectives = Collectives(self.group, after=request.parameters)
            request.when = collectives.total((~request.when).astype(mx.int32)) == 0

    def _divide(self, request: Request, collectives: Collectives) -> tuple[Request, Commit]:
        request.require_whole("Sharded exchanges whole steps")
        ownership = self._ownership.including(
            {dotted(path): p.size for path, p in zip(request.paths, request.parameters)}
        )
        share = _Share(ownership, collectives)
        return replace(request, share=share), partial(setattr, self, "_ownership", ownership)

    def _initialize(self, request: Request) -> list[Commit]:
        if not self._is_divided:
            return self.optimizer._initialize(request)
        request, keep_ownership = self._divide(request, Collectives(self.group))
        return [*self.optimizer._initialize(request), keep_ownership]

    def _propose(self, request: Request) -> Proposal:
        if not self._is_divided:
            return self.optimizer._propose(request)
        earlier = request.parameters + ([] if request.when is None else [request.when])
        collectives = Collectives(self.group, after=earlier)
        request, keep_ownership = self._divide(request, collectives)
        request.gradients = collectives.average(request.gradients)
        proposal = self.optimizer._propose(request)
        assert isinstance(request.share, _Share)
        owners = [request.share.ownership.ranks[dotted(path)] for path in request.paths]
        proposal.parameters = collectives.gather(proposal.parameters, owners)
        proposal.residuals = {}  # only the owner has one, and a wrapper must act alike on all ranks
        proposal.commits.append(keep_ownership)
        return proposal

    # State

    def _tree(self) -> dict[str, Any]:
        return self.optimizer.state

    def _release(self) -> None:
        self.optimizer._release()

    def _read(self, state: Tree) -> Snapshot:
        return _OwnShare(**vars(self.optimizer._read(state)))

    def _snapshot_header(self) -> Snapshot:
        return self.optimizer._snapshot_header()

    def load(self, path: str | os.PathLike[str]) -> None:
        whole = files.load_optimizer(path, self._snapshot_header(), self.optimizer._read)
        commit(self._prepare(whole))

    def _prepare(self, snapshot: Snapshot) -> list[Commit]:
        if not self._is_divided or isinstance(snapshot, _OwnShare):
            return self.optimizer._prepare(snapshot)
        sizes = {
            dotted(path): max((array.size for array in slots.values()), default=1)
            for part in snapshot.walk()
            for path, slots in part.slots.items()
        }
        ownership = self._ownership.including(sizes)
        share = _keep_only(snapshot, _Share(ownership, Collectives(self.group)))
        return [*self.optimizer._prepare(share), partial(setattr, self, "_ownership", ownership)]

    def _snapshot(self) -> Snapshot:
        """All the state on rank 0, and only its own share on any other."""
        snapshot = self.optimizer._snapshot()
        for part in snapshot.walk() if self._is_divided else ():
            part.slots |= _collect_on_first_rank(part.slots, Collectives(self.group))
        return snapshot

    @contextmanager
    def _writing(self) -> Iterator[bool]:
        failure = None
        try:
            yield self.group.rank() == 0
        except Exception as error:
            failure = str(error)
            raise
        finally:
            failures = Collectives(self.group).exchange(failure) if self._is_divided else [None]
        if failures[0] is not None:
            raise CheckpointError(f"Rank 0 could not write the file: {failures[0]}")


class _OwnShare(Snapshot):
    """Read from this rank's `state`, so there is nothing to leave out."""


@dataclass(frozen=True)
class _Ownership:
    """Who owns which parameter. Every rank works out the same, and an owner never changes."""

    ranks: dict[str, int]
    loads: list[int]

    def including(self, sizes: Mapping[str, int]) -> "_Ownership":
        """New parameters go, the largest first, to the rank that has the least."""
        new = sorted(sizes.keys() - self.ranks.keys(), key=lambda name: (-sizes[name], name))
        if not new:
            return self
        ranks, loads = dict(self.ranks), list(self.loads)
        for name in new:
            ranks[name] = loads.index(min(loads))
            loads[ranks[name]] += sizes[name]
        return _Ownership(ranks, loads)


@dataclass
class _Share:
    ownership: _Ownership
    collectives: Collectives

    def owns(self, path: Path) -> bool:
        return self.ownership.ranks[dotted(path)] == self.collectives.group.rank()

    def total(self, values: mx.array) -> mx.array:
        return self.collectives.total(values)


def _keep_only(snapshot: Snapshot, share: _Share) -> Snapshot:
    slots = {path: entry for path, entry in snapshot.slots.items() if share.owns(path)}
    return replace(snapshot, slots=slots, parts=[_keep_only(p, share) for p in snapshot.parts])


def _collect_on_first_rank(own: dict[Path, Slots], collectives: Collectives) -> dict[Path, Slots]:
    rank = collectives.group.rank()
    contents = [
        (path, [(name, a.shape, str(a.dtype).split(".")[-1]) for name, a in slots.items()])
        for path, slots in own.items()
    ]
    collected: dict[Path, Slots] = {}
    for source, entries in list(enumerate(collectives.exchange(contents)))[1:]:
        theirs = (
            own
            if source == rank
            else {
                tuple(path): {
                    name: mx.zeros(shape, getattr(mx, dtype)) for name, shape, dtype in forms
                }
                for path, forms in entries
            }
        )
        arrays = [array for slots in theirs.values() for array in slots.values()]
        received = collectives.broadcast(arrays, source)
        mx.eval(received)
        if rank == 0:
            in_order = iter(received)
            collected |= {
                path: {n: next(in_order) for n in slots} for path, slots in theirs.items()
            }
    return collected
