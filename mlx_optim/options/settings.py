"""One optimizer's checked options, with the groups that override them for some parameters."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import mlx.core as mx

from mlx_optim.errors import BuildError
from mlx_optim.options import checks
from mlx_optim.options.scalars import Rescaled, unscaled
from mlx_optim.options.types import Numeric, Option, canonical_names
from mlx_optim.options.values import Variant
from mlx_optim.tree.paths import Selector, check_selector, selects

Groups = Mapping[Any, Mapping[str, Any]] | Sequence[tuple[Selector, Mapping[str, Any]]]
"""Options by selector. Every matching group applies, and a later one wins."""

OptionIds = tuple[int, ...]
"""Which option sets apply to a parameter: 0 is the optimizer's own, and then come its groups."""

COMMON = ("transforms", "groups", "skip_nonfinite", "precision")
ANCHORS = "group_anchors"
"""The `state` key of the anchors, which tie the groups' learning rates to the optimizer's.

A scheduler or a driver (such as `Updater`) adds them, one for each group. A group's own `lr` is
multiplied by `optimizer lr / anchor`, and an anchor of 0 leaves it untied. For any other group,
`lr_scale` is divided by the anchor. The anchors are state, so they are saved and restored with the
learning rate.
"""
_WHOLE_OPTIMIZER = ("transforms", "groups", "skip_nonfinite")
_LR_SCALE = {"lr_scale": Option(Numeric(checks.non_negative))}


class ReadOnly(dict[Any, Any]):
    """A dict that rejects edits in place, which the optimizer would not notice."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("Groups cannot be edited in place. Assign new ones: opt.groups = {...}.")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return ReadOnly, (dict(self),)


class Settings:
    """An optimizer's checked options and groups. Assigning an option creates new `Settings`."""

    def __init__(self, declared: Mapping[str, Option], values: Mapping[str, Any], owner: str):
        self.declared = {**declared, **_LR_SCALE}
        self.values = {name: declared[name].clean(name, value) for name, value in values.items()}
        groups = self.values["groups"] = self._clean_groups(self.values["groups"], owner)
        own = {name: value for name, value in self.values.items() if name not in _WHOLE_OPTIMIZER}
        self.selectors: list[Selector] = list(groups)
        self.option_sets: list[Mapping[str, Any]] = [own, *groups.values()]
        self.unchecked_selectors = self.selectors
        """The selectors that have not yet been checked against a model."""
        self._variants: dict[OptionIds, Variant] = {(0,): variant_of(self.declared, own)}
        self.scheduled = [
            (at, name)
            for at, options in enumerate(self.option_sets)
            for name, value in options.items()
            if self.declared[name].is_scheduled(value)
        ]

    def _clean_groups(self, groups: Any, owner: str) -> ReadOnly:
        allowed = {name: o for name, o in self.declared.items() if name not in _WHOLE_OPTIMIZER}
        pairs = list(groups.items()) if isinstance(groups, Mapping) else groups or []
        if not isinstance(pairs, list | tuple) or not all(map(is_group, pairs)):
            raise BuildError(f"groups must map selectors to dicts of options, but is {groups!r}.")
        clean: dict[Selector, ReadOnly] = {}
        for raw, given in pairs:
            selector = check_selector(raw)
            named = canonical_names(given, allowed, f"The group {raw!r} of {owner}")
            options = {n: allowed[n].clean(f"{n} in group {raw!r}", v) for n, v in named.items()}
            while selector in clean and not _can_merge(clean, selector, options):
                selector = _respelt(selector)
            clean[selector] = ReadOnly(clean.pop(selector, {}) | options)
        return ReadOnly(clean)

    def carried_anchors(self, old: "Settings", anchors: mx.array) -> mx.array:
        """Carry `old`'s anchors over. A group with a new `lr` or `lr_scale` starts untied."""

        def learning_rates(settings: Settings) -> list[Any]:
            groups = settings.values["groups"].items()
            return [(selector, x.get("lr"), x.get("lr_scale")) for selector, x in groups]

        if (before := learning_rates(old)) == (now := learning_rates(self)):
            return anchors
        kept = [anchors[before.index(x)] if x in before else float(x[1] is None) for x in now]
        return mx.array(kept, mx.float32)

    def refuse_unscheduled_groups(self, anchors: mx.array | None = None) -> None:
        """A group that has an anchor follows the optimizer's learning rate, so it may stay."""
        if (0, "lr") not in self.scheduled:
            return
        for at, (selector, group) in enumerate(self.values["groups"].items()):
            is_number = isinstance(group.get("lr"), float) and group["lr"]
            if is_number and (anchors is None or not anchors[at]):
                raise BuildError(
                    f"lr is a schedule, but the group {selector!r} has a number, which would skip "
                    "the schedule and any warm-up. Give the group an `lr_scale` to follow the "
                    "schedule, or `schedules.constant(...)` as its lr to stay constant."
                )

    def match(self, names: Sequence[str], parameter: mx.array) -> OptionIds:
        groups = enumerate(self.selectors, start=1)
        return (0, *(at for at, s in groups if any(selects(s, n, parameter) for n in names)))

    def merged(self, ids: OptionIds) -> dict[str, Any]:
        return {name: value for at in ids for name, value in self.option_sets[at].items()}

    def variant(self, ids: OptionIds) -> Variant:
        if ids not in self._variants:
            self._variants[ids] = variant_of(self.declared, self.merged(ids))
        return self._variants[ids]

    def constants(self) -> list[dict[str, Any]]:
        """Each set's unscheduled numbers as arrays, except the main `lr`, which is in `state`."""
        step = mx.array(0)
        return [
            {
                name: self.declared[name].on_device(value, step)
                for name, value in options.items()
                if self.declared[name].is_numeric(value)
                and (at, name) not in (*self.scheduled, (0, "lr"))
            }
            for at, options in enumerate(self.option_sets)
        ]

    def structure(self) -> object:
        """Everything that a compiled step has baked in."""
        return (
            [self.values[name] for name in ("transforms", "skip_nonfinite")],
            self.selectors,
            [list(options) for options in self.option_sets],
            [self.variant((at,)) for at in range(len(self.option_sets))],
            [(at, name, self.option_sets[at][name]) for at, name in self.scheduled],
        )


def _can_merge(groups: Mapping[Any, Any], selector: Selector, options: Mapping[str, Any]) -> bool:
    """Whether a repeated selector's earlier options can move past the groups in between."""
    between = list(groups.values())[list(groups).index(selector) + 1 :]
    return set().union(*between).isdisjoint(groups[selector].keys() - options.keys())


def _respelt(selector: Selector) -> Selector:
    """Another key that selects the same parameters."""
    if callable(selector):
        return partial(selector)
    return (selector, selector) if isinstance(selector, str) else (*selector, *selector)


def variant_of(declared: Mapping[str, Option], values: Mapping[str, Any]) -> Variant:
    return Variant(
        static=tuple((n, _hashable(v)) for n, v in values.items() if not declared[n].is_numeric(v)),
        off=frozenset(n for n, v in values.items() if declared[n].is_off(v)),
    )


def _hashable(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return ReadOnly({key: _hashable(item) for key, item in value.items()})
    if isinstance(value, set):
        return frozenset(value)
    return tuple(map(_hashable, value)) if type(value) in (list, tuple) else value


def is_group(pair: Any) -> bool:
    return isinstance(pair, list | tuple) and len(pair) == 2 and isinstance(pair[1], Mapping)


def describe(value: Any) -> Any:
    """An option's value as JSON. Code is saved as its `repr`, and is never loaded from a file."""
    if isinstance(value, Mapping):
        return [[describe(key), describe(item)] for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Rescaled):
        return {name: describe(item) for name, item in vars(value).items()}
    return {"code": re.sub(r" at 0x\w+", "", repr(value))}


def scaled_as(value: Any, described: Any) -> Any:
    """An option's value, with the factors that a scheduler had given it when it was described."""
    match described:
        case {"base": base, "factor": float(factor), "floor": float(floor)}:
            return Rescaled(base if isinstance(base, float) else unscaled(value), factor, floor)
        case [*pairs] if isinstance(value, Mapping):
            return dict(value) | {
                key: scaled_as(item, pair[1])
                for (key, item), pair in zip(value.items(), pairs)
                if isinstance(pair, list) and pair[:-1] == [describe(key)]
            }
    return unscaled(value)
