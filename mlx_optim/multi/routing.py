"""Which tensors `muon_with_adamw` gives to Muon."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import mlx.core as mx

from mlx_optim.multi.roles import MAPS, Role, output_layers, role_of
from mlx_optim.precision.slots import Shape
from mlx_optim.tree.model import ModelIndex, spellings, warn_of_unmatched
from mlx_optim.tree.paths import Selector, dotted, selects

OUTER_LAYERS = ("*head.*", "*classifier.*", "output.*", "*embed*")


class Choice(NamedTuple):
    for_muon: bool
    role: Role
    reason: str


@dataclass(frozen=True, eq=False, repr=False)
class HiddenMaps:
    """Muon's filter. A tensor that joins the model later is judged by its name and shape alone."""

    routes_by_state: ClassVar[bool] = True

    include: Selector
    exclude: Selector
    known: dict[str, Choice]

    @classmethod
    def within(cls, index: ModelIndex, include: Selector, exclude: Selector) -> "HiddenMaps":
        for option, selector in (("include", include), ("exclude", exclude)):
            each = selector if isinstance(selector, tuple) else [selector]
            warn_of_unmatched(option, [x for x in each if x not in OUTER_LAYERS], index)
        roles = [
            role_of(dotted(path), array.shape, index.owner(position))
            for position, (path, array) in enumerate(zip(index.paths, index.arrays))
        ]
        for position in output_layers(index, roles) if exclude != () else ():
            roles[position] = Role.OUTPUT
        maps = cls(include, exclude, {})
        for path, array, role in zip(index.paths, index.arrays, roles):
            names = spellings(path, index)
            maps.known.update(dict.fromkeys(names, maps._choose(names, array, role)))
        return maps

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

    maps: HiddenMaps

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
