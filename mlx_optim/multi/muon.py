"""Muon for the hidden linear maps, and AdamW for the rest."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_optim.errors import BuildError
from mlx_optim.multi.optimizer import MultiOptimizer
from mlx_optim.multi.roles import MAPS, Role, output_layers, role_of
from mlx_optim.optimizers import AdamW, Muon, NorMuon
from mlx_optim.options import checks
from mlx_optim.options.scalars import Scalar
from mlx_optim.options.settings import describe, is_group
from mlx_optim.options.types import canonical_names
from mlx_optim.precision.slots import Shape
from mlx_optim.state.store import Commit
from mlx_optim.storage.snapshot import Snapshot
from mlx_optim.transforms.base import Transforms
from mlx_optim.tree.model import ModelIndex, index_model, spellings, warn_of_unmatched
from mlx_optim.tree.paths import Selector, Tree, check_selector, dotted, selects
from mlx_optim.tree.shards import with_whole_arrays

OUTER_LAYERS = ("*head.*", "*classifier.*", "output.*", "*embed*")
_BY_NAME = {"muon": Muon, "normuon": NorMuon}
_SEPARATE_MATRICES = {"batch_axes": 1}


def muon_with_adamw(
    model: Tree,
    lr: Scalar = 0.02,
    adamw_lr: Scalar = 3e-4,
    *,
    weight_decay: Scalar = 0.01,
    exclude: Selector = OUTER_LAYERS,
    transforms: Transforms = (),
    skip_nonfinite: checks.Guard = False,
    include: Selector = (),
    muon: str | type[Muon] = "Muon",
    **options: Any,
) -> "MuonWithAdamW":
    """`Muon` for the hidden linear maps, and `AdamW` with bias correction for everything else.

    Muon gets linear layers, ordinary convolutions, and stacked experts, each as its own matrix.
    AdamW gets embeddings, output layers, depthwise filters, biases, gains and other tables.
    `print(optimizer.routing(model))` shows which got what.

    Args:
        exclude: Further tensors for AdamW. With `()`, nothing counts as an output layer.
        include: Further tensors for Muon, of those with two or more axes.
        muon: "Muon" or "NorMuon", or a subclass of `Muon`.
        options: Each goes to the optimizers that have it, also within `groups`. `eps` is AdamW's.
    """
    if isinstance(muon, str):
        muon = _BY_NAME[checks.Choice(tuple(_BY_NAME))("muon", muon)]
    if not (isinstance(muon, type) and issubclass(muon, Muon)):
        raise BuildError(f"muon must be a subclass of Muon, or a name, but is {muon!r}.")
    index = with_whole_arrays(index_model(model))
    maps = MuonFilter(index, check_selector(include), check_selector(exclude))
    for_muon, for_adamw = _split_options(options, muon)
    for_adamw.setdefault("bias_correction", True)
    first = muon(lr, weight_decay=weight_decay, **for_muon)
    second = AdamW(adamw_lr, weight_decay=weight_decay, **for_adamw)
    if any(choice.role is Role.STACK for choice in maps.known.values()):
        first.groups = {Stacks(maps): _SEPARATE_MATRICES, **dict(first.groups)}
    parts = [first, second]
    return MuonWithAdamW(parts, [maps], transforms=transforms, skip_nonfinite=skip_nonfinite)


def _split_options(
    options: Mapping[str, Any], muon: type[Muon], also: Sequence[str] = ()
) -> list[dict[str, Any]]:
    """Split the options into Muon's and AdamW's."""
    takers = [{*muon._options, *also} - {"eps"}, {*AdamW._options, *also}]
    named = canonical_names(options, dict.fromkeys(sorted(set.union(*takers))), "muon_with_adamw")
    shares = [{name: x for name, x in named.items() if name in taken} for taken in takers]
    groups = named.get("groups")
    pairs = list(groups.items()) if isinstance(groups, Mapping) else groups
    if isinstance(pairs, list | tuple) and all(map(is_group, pairs)):  # else Muon raises the error
        shared = [(key, _split_options(group, muon, ["lr_scale"])) for key, group in pairs]
        for position, share in enumerate(shares):
            share["groups"] = [(key, group[position]) for key, group in shared]
    return shares


class Choice(NamedTuple):
    for_muon: bool
    role: Role
    reason: str


class MuonFilter:
    """Muon's filter. A tensor that joins the model later is judged by its name and shape alone."""

    routes_by_state = True

    def __init__(self, index: ModelIndex, include: Selector, exclude: Selector) -> None:
        self.include, self.exclude = include, exclude
        for option, selector in (("include", include), ("exclude", exclude)):
            each = selector if isinstance(selector, tuple) else [selector]
            warn_of_unmatched(option, [x for x in each if x not in OUTER_LAYERS], index)
        roles = [
            role_of(dotted(path), array.shape, index.owner(position))
            for position, (path, array) in enumerate(zip(index.paths, index.arrays))
        ]
        for position in output_layers(index, roles) if exclude != () else ():
            roles[position] = Role.OUTPUT
        self.known: dict[str, Choice] = {}
        for path, array, role in zip(index.paths, index.arrays, roles):
            names = spellings(path, index)
            self.known |= dict.fromkeys(names, self._choose(names, array, role))

    def choice(self, name: str, array: mx.array) -> Choice:
        return self.known.get(name) or self._choose([name], array, role_of(name, array.shape))

    def _choose(self, names: list[str], array: mx.array, role: Role) -> Choice:
        def is_in(selector: Selector) -> bool:
            return any(selects(selector, name, array) for name in names)

        is_usual = self.exclude == OUTER_LAYERS
        is_excluded = is_in(self.exclude)
        if array.ndim >= 2 and is_in(self.include) and (is_usual or not is_excluded):
            return Choice(True, role, "selected by include")
        # Latent attention calls its stacks of hidden maps `embed_q` and `unembed_out`.
        if role in MAPS and is_excluded and not (is_usual and role is Role.STACK):
            return Choice(False, role, "selected by exclude")
        return Choice(role in MAPS, role, role.value)

    def __call__(self, name: str, array: mx.array) -> bool:
        return self.choice(name, array).for_muon

    def __repr__(self) -> str:
        return "hidden maps"


@dataclass(frozen=True, repr=False)
class Stacks:
    """Selects the tensors whose first axis indexes separate matrices."""

    maps: MuonFilter

    def __call__(self, name: str, array: mx.array) -> bool:
        return self.maps.choice(name, array).role is Role.STACK

    def __repr__(self) -> str:
        return "stacks of linear maps"  # saved files identify the group by this string


class Route(NamedTuple):
    optimizer: str
    shape: Shape
    reason: str


class Routing(dict[str, Route]):
    """Each tensor's route by its path. It prints as a table."""

    def __str__(self) -> str:
        rows = [(name, str(r.shape), r.optimizer, r.reason) for name, r in self.items()]
        widths = [max(map(len, column)) for column in zip(*rows)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


class MuonWithAdamW(MultiOptimizer):
    """What `muon_with_adamw` returns. After a load, each tensor keeps its saved optimizer."""

    KIND = MultiOptimizer.KIND

    optimizers: tuple[Muon, AdamW]
    filters: tuple[MuonFilter]

    def routing(self, model: Tree) -> Routing:
        """The optimizer, the shape and the reason of each trainable tensor, by its path."""
        index, table = with_whole_arrays(index_model(model)), Routing()
        muon = self.optimizers[0]._settings
        for position, (path, array) in enumerate(zip(index.paths, index.arrays)):
            if position in index.frozen:
                continue
            names = spellings(path, index)
            for_muon, role, reason = self.filters[0].choice(names[0], array)
            part = self._restored_part(path, index)
            if part is not None and (part == 0) != for_muon:
                for_muon, reason = not for_muon, "as in the loaded state"
            if for_muon and role is Role.STACK:
                options = muon.merged(muon.match(names, array))
                reason += ", each alone" if options["batch_axes"] else ", as one matrix"
            table[names[0]] = Route(self.optimizers[not for_muon].KIND, array.shape, reason)
        return table

    def _prepare(self, snapshot: Snapshot) -> list[Commit]:
        """Add or remove Muon's group for stacked matrices, to match the loaded file."""
        muon, stacks = self.optimizers[0], Stacks(self.filters[0])
        saved = snapshot.parts[0].options.get("groups") if snapshot.parts else None
        (entry,) = describe({stacks: _SEPARATE_MATRICES})
        groups = dict(muon.groups)
        if not isinstance(saved, list) or (entry in saved) == (stacks in groups):
            return super()._prepare(snapshot)
        if stacks in groups:
            del groups[stacks]
            saved = [entry, *saved]
        else:
            groups = {stacks: _SEPARATE_MATRICES, **groups}
            saved = [group for group in saved if group != entry]
        first, *others = snapshot.parts
        first = replace(first, options=first.options | {"groups": saved})
        commits = super()._prepare(replace(snapshot, parts=[first, *others]))
        return [*commits, lambda: muon.configure(groups=groups)]
