"""ZeRO stage 1 on whole tensors."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import mlx.core as mx

from mlx_optim.core.averaging import AveragingOptimizer
from mlx_optim.core.composite import Inner, Wrapper, check_optimizer
from mlx_optim.distributed.collectives import Collectives, has_sum_scatter
from mlx_optim.distributed.fetching import Fetcher
from mlx_optim.distributed.order import ORDER, catch_up_at_exit, require_agreement
from mlx_optim.engine.request import Proposal, Request
from mlx_optim.errors import BuildError, CheckpointError, GradientError
from mlx_optim.options import checks
from mlx_optim.quirks.fusion import both
from mlx_optim.quirks.tracing import is_transforming
from mlx_optim.state.store import Commit, commit
from mlx_optim.storage.files import wait_for_saves
from mlx_optim.storage.snapshot import Snapshot
from mlx_optim.transforms.base import Builtin, steps_of
from mlx_optim.tree.model import ModelIndex
from mlx_optim.tree.paths import Path, Tree, dotted, flatten, pick

_SERIALS = itertools.count()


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


def _keep_only(snapshot: Snapshot, share: RankShare) -> Snapshot:
    slots = {path: entry for path, entry in snapshot.slots.items() if share.owns(path)}
    return replace(snapshot, slots=slots, parts=[_keep_only(p, share) for p in snapshot.parts])


class Sharded(Wrapper[Inner]):
    """Each rank keeps the state of its own share of the parameters (Rajbhandari et al. 2020,
    arXiv 1910.02054).

    `update` takes this rank's gradients and averages them over the group. Transforms and the guard
    see that whole average, each rank updates its share, and all ranks receive all the new weights.
    Every rank must make the same calls, `save` included, with the same set of gradients.

    Files are the plain optimizer's, and load on any number of ranks. `state` is this rank's share.

    Args:
        lazy: Do not start the step inside `update`, while the caller still holds every gradient.
            This lowers the peak by their size. Each rank must then evaluate `state` before any
            collective of your own.
    """

    def __init__(
        self, optimizer: Inner, group: mx.distributed.Group | None = None, *, lazy: bool = False
    ) -> None:
        if not check_optimizer(optimizer)._is_shardable():
            raise BuildError(
                f"{optimizer.KIND} cannot be sharded. If it wraps an optimizer, put Sharded around "
                "that one: Ema(Sharded(AdamW(...)))."
            )
        self.optimizer = optimizer
        self.group = mx.distributed.init() if group is None else group
        self._ownership = Ownership({}, [0] * self.group.size())
        self._serial, self._has_assigned_state = next(_SERIALS), False
        self._is_lazy = checks.flag("lazy", lazy)
        self._has_sum_scatter = self._is_divided and has_sum_scatter(self.group)
        if self._is_divided:
            self._join_the_order()
            snapshot = optimizer._snapshot()
            for scalars in (part.scalars for part in snapshot.walk() if "key" in part.scalars):
                scalars["key"] = Collectives(self.group).broadcast(scalars["key"], source=0)
            commit(self._prepare(snapshot))  # also drops the other ranks' shares
        self._is_built = True

    def _join_the_order(self) -> None:
        if self._is_divided:
            self.optimizer._store.capture("order", ORDER)
            catch_up_at_exit()

    @property
    def _is_divided(self) -> bool:
        return self.group.size() > 1

    def __repr__(self) -> str:
        return f"Sharded({self.optimizer!r}, rank {self.group.rank()} of {self.group.size()})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "group"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, group=mx.distributed.init())
        self._join_the_order()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = object.__new__(type(self))
        memo[id(ORDER)] = ORDER
        twin.__dict__.update(copy.deepcopy(self.__getstate__(), memo), group=self.group)
        return twin

    def _begin(
        self, call: str, details: Iterable[str] = (), after: Sequence[mx.array] = ()
    ) -> tuple[Collectives, mx.array | None]:
        """Every exchange begins by checking that all ranks are making it."""
        is_traced = is_transforming()
        is_chained = not is_traced or self.optimizer._store.is_captured()
        after = after if is_traced else ()
        collectives = Collectives(self.group, after, is_traced=is_traced, is_chained=is_chained)
        lines = [f"a call of {call} on Sharded number {self._serial}", *details]
        options = self._shared_options() if call.startswith("update") else []
        return collectives, collectives.agree(lines, options)

    def _shared_options(self) -> list[str]:
        """The options on which ranks must agree. Code, such as a schedule, cannot be compared."""
        parts = enumerate(self._snapshot_header().walk())
        return [
            f"{name}={value} in optimizer {at}, {part.kind}"
            for at, part in parts
            for name, value in part.options.items()
            if not any(path[-1:] == ("code",) for path, _ in flatten(value))
        ]

    # Updates

    def _is_sharded(self) -> bool:
        return True

    def _on_all_ranks(self, flag: mx.array, after: Sequence[mx.array] = ()) -> mx.array:
        if self._is_divided:
            collectives, _ = self._begin("`when` or `flush`", after=after)
            flag = collectives.total((~flag).astype(mx.int32)) == 0
            self._launch()
        return flag

    def _owners(self, request: Request) -> tuple[Ownership, Commit]:
        request.require_whole("Sharded exchanges whole steps")
        if request.shardings:
            raise GradientError(
                "This model's weights are sharded, so its optimizer's state is too. Use the "
                "optimizer without Sharded."
            )
        sizes = {dotted(path): p.size for path, p in zip(request.paths, request.parameters)}
        ownership = self._ownership.including(sizes)
        return ownership, partial(setattr, self, "_ownership", ownership)

    def _initialize(self, request: Request) -> list[Commit]:
        if not self._is_divided:
            return self.optimizer._initialize(request)
        ownership, keep_ownership = self._owners(request)
        share = RankShare(ownership, Collectives.unchained(self.group))
        return [*self.optimizer._initialize(replace(request, share=share)), keep_ownership]

    def _propose(self, request: Request) -> Proposal:
        if not self._is_divided:
            return self.optimizer._propose(request)
        ownership, keep_ownership = self._owners(request)
        names = list(map(dotted, request.paths))
        by_path = sorted(range(len(names)), key=lambda at: _sort_key(request.paths[at]))
        request, names = request.subset(by_path), pick(names, by_path)
        collectives, agreed = self._begin(
            "update" if request.weight is None else "update(weight=...)",
            (
                f"{n!r} of shape {g.shape} in {g.dtype} and {p.dtype}"
                for n, g, p in zip(names, request.gradients, request.parameters)
            ),
            after=request.parameters + ([] if request.when is None else [request.when]),
        )
        if ownership is not self._ownership and self._has_assigned_state and agreed is None:
            self._require_own_state(ownership, collectives)
        owners = [ownership.ranks[name] for name in names]
        request.share = RankShare(ownership, collectives, self._can_scatter())
        request.key = (request.key, tuple(owners))
        request.when = both(request.when, agreed)
        if request.weight is not None:
            request.when = both(request.when, collectives.total(request.weight) != 0)
        if request.share.is_scattered:
            request.gradients = collectives.average_for_owners(
                request.gradients, owners, request.weight, self._has_sum_scatter
            )
        else:
            request.gradients = collectives.average(request.gradients, request.weight)
        proposal = self.optimizer._propose(request)
        gathered = dict(zip(by_path, collectives.gather(proposal.parameters, owners)))
        proposal.parameters = [gathered[at] for at in range(len(gathered))]
        proposal.residuals = {}  # only the owner has one, and a wrapper must act alike on all ranks
        proposal.commits.append(keep_ownership)
        proposal.launch = None if self._is_lazy else self._launch
        return proposal

    def _require_own_state(self, ownership: Ownership, collectives: Collectives) -> None:
        """Raise if an assigned `state` has a parameter on a rank that does not own it.

        Owners depend on the order in which parameters were first seen, which `state` does not
        record.
        """
        held = {dotted(path) for part in self.optimizer._walk() for path in part._store.entries}
        rank = self.group.rank()
        strays = sorted(name for name in held if ownership.ranks.get(name, rank) != rank)
        if names := [name for each in collectives.exchange(strays[:1]) for name in each]:
            raise CheckpointError(
                f"The assigned state has {names[0]!r} on a rank that does not own it now. "
                "To resume a Sharded, use a file."
            )

    def _can_scatter(self) -> bool:
        """Whether each rank needs only the gradients that it owns.

        A custom transform may read any gradient. The built-in ones need only the others' norms.
        """
        steps = steps_of(x for part in self.optimizer._walk() for x in vars(part)["transforms"])
        return all(isinstance(step, Builtin) for step in steps)

    @contextmanager
    def _compiled_call(self) -> Iterator[None]:
        if self._is_divided and not is_transforming():
            self._begin("update by compile_step")  # the trace itself cannot compare the options
        yield
        if self._is_divided and not is_transforming():
            require_agreement()  # before any exchange whose size the ranks could differ on

    def _launch(self) -> None:
        """Start the pending collectives, so that they run before the caller's later ones."""
        if not is_transforming():
            mx.async_eval(ORDER)  # type: ignore[no-untyped-call]

    def _averages(self, model: ModelIndex) -> dict[int, mx.array]:
        own, ranks = self.optimizer._averages(model), self._ownership.ranks
        if not (self._is_divided and any(isinstance(p, AveragingOptimizer) for p in self._walk())):
            return own
        shared = sorted(
            (name, at) for at, path in enumerate(model.paths) if (name := dotted(path)) in ranks
        )
        collectives, _ = self._begin("averaged", (repr(name) for name, _ in shared))
        arrays = [own.get(at, model.arrays[at]).astype(model.arrays[at].dtype) for _, at in shared]
        gathered = collectives.gather(arrays, [ranks[name] for name, _ in shared])
        self._launch()
        return {at: average for (_, at), average in zip(shared, gathered)}

    def _mean_over_ranks(self, arrays: list[mx.array], weight: mx.array) -> list[mx.array]:
        if self._is_divided:
            collectives, _ = self._begin("save", [f"{len(arrays)} accumulated gradients"])
            mx.eval(arrays := collectives.average(arrays, weight))
        return arrays

    def _of_all_ranks(self, array: mx.array) -> mx.array:
        return self._begin("save")[0].of_all_ranks(array) if self._is_divided else array[None]

    # State

    def _tree(self) -> dict[str, Any]:
        return self.optimizer._tree()

    def _release(self) -> None:
        self.optimizer._release()

    def _read(self, state: Tree) -> Snapshot:
        return replace(self.optimizer._read(state), is_share=True)

    def _snapshot_header(self) -> Snapshot:
        return self.optimizer._snapshot_header()

    def _snapshot(self) -> Snapshot:
        return replace(self.optimizer._snapshot(), is_share=True)

    def _prepare(self, snapshot: Snapshot) -> list[Commit]:
        if not self._is_divided or snapshot.is_share:
            mark = partial(setattr, self, "_has_assigned_state", True)
            return [*self.optimizer._prepare(snapshot), mark]
        sizes = {
            dotted(path): max((array.size for array in slots.values()), default=1)
            for part in snapshot.walk()
            for path, slots in part.slots.items()
        }
        ownership = self._ownership.including(sizes)
        share = _keep_only(snapshot, RankShare(ownership, Collectives.unchained(self.group)))
        return [*self.optimizer._prepare(share), partial(setattr, self, "_ownership", ownership)]

    @contextmanager
    def _saving(self, snapshot: Snapshot) -> Iterator[bool]:
        if not self._is_divided:
            yield True
            return
        with self._together("save", "write") as collectives:
            fetcher = Fetcher(snapshot, collectives)
            if self.group.rank():
                fetcher.serve()
                yield False
            else:
                try:
                    yield True
                finally:
                    fetcher.finish()

    @contextmanager
    def _loading(self) -> Iterator[None]:
        wait_for_saves()  # so that no rank reads before rank 0 has written
        with self._together("load", "read") if self._is_divided else nullcontext():
            yield

    @contextmanager
    def _together(self, call: str, verb: str) -> Iterator[Collectives]:
        """Run a block on all ranks together. If it fails on one rank, every rank raises."""
        collectives, failure = self._begin(call)[0], None
        try:
            yield collectives
        except Exception as error:
            failure = str(error)
            raise
        finally:
            failures = collectives.exchange(failure)
        for rank, failure in enumerate(failures):
            if failure is not None:
                raise CheckpointError(f"Rank {rank} could not {verb} the file: {failure}")


def _sort_key(path: Path) -> tuple[list[str], str]:
    """Return a sort key that ignores dict order, and puts layer 10 after layer 9."""
    parts = [f"{part:0>9}" if part.isdecimal() else part for part in dotted(path).split(".")]
    return parts, repr(path)
