"""The averaged weights in a checkpoint. A file holds no code, so no optimizer is rebuilt."""

from collections.abc import Callable, Mapping
from typing import Any

import mlx.core as mx

from mlx_optim.errors import CheckpointError
from mlx_optim.optimizers import ASGD, ScheduleFreeSgd
from mlx_optim.options.types import BETA
from mlx_optim.options.values import Values, Variant
from mlx_optim.precision.residual import RESIDUAL, exact_weight
from mlx_optim.precision.slots import decode, mismatch_of, slot_of
from mlx_optim.storage.native import ModelState
from mlx_optim.storage.snapshot import COUNT, Snapshot
from mlx_optim.tree.paths import Path, dotted, selects

_NO_FLAGS = Variant((), frozenset())
_Stored = Mapping[str, mx.array]


def averages_in(model: ModelState, optimizer: Snapshot | None) -> dict[Path, mx.array]:
    """Compute what `averaged_parameters` returned at save time, for each averaged weight."""
    if optimizer is None:
        raise CheckpointError("The file was saved without an optimizer, so it has no average.")
    kinds = [str(part.kind) for part in optimizer.walk()]
    if not _AVERAGES.keys() & kinds:
        raise CheckpointError(
            f"The file has no average: it holds {', '.join(kinds)}, and none of "
            f"{', '.join(_AVERAGES)}. Leave out --averaged."
        )
    states, averages = _State(optimizer), {}
    for path, weight in model.weights.items():
        name, tag = dotted(path), _tag(model, path)
        if part := states.averaging(name, tag.get("optimizer_id", 0)):
            formula = _AVERAGES[str(part.snapshot.kind)]
            average = formula(part.snapshot, name, weight, part.slots[name]).astype(weight.dtype)
            is_own_average = mx.isinf(weight)
            if "mask" in tag and formula is not _ema:  # a rule's slots keep changing under a mask
                is_own_average |= tag["mask"]
            averages[path] = mx.where(is_own_average, weight, average)
    return averages


class _State:
    """A snapshot keyed by dotted names, since state loaded flat is not nested like the model."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.slots = {dotted(path): stored for path, stored in snapshot.slots.items()}
        self.parts = list(map(_State, snapshot.parts))

    def holds(self, name: str) -> bool:
        return name in self.slots or any(part.holds(name) for part in self.parts)

    def averaging(self, name: str, optimizer_id: int) -> "_State | None":
        """The outermost optimizer that averages this parameter."""
        if self.snapshot.kind in _AVERAGES and self.slots.get(name):
            return self
        candidates = [part for part in self.parts if part.holds(name)]
        if len(candidates) > 1:  # the parameter changed optimizers, and the old one kept its slots
            candidates = self.parts[optimizer_id:]
        return candidates[0].averaging(name, optimizer_id) if candidates else None


def _tag(model: ModelState, path: Path) -> dict[str, Any]:
    """Return a weight's mask and optimizer id, which its nearest enclosing module stores."""
    for depth in reversed(range(len(path))):
        if marks := model.modules.get(path[:depth]):
            return marks.tags.get(dotted(path[depth:]), {})
    return {}


def _slot(stored: _Stored, slot: str, name: str, weight: mx.array) -> mx.array:
    if problem := mismatch_of(stored, slot, weight.shape):
        raise CheckpointError(f"The optimizer's state does not fit {name!r}: {problem}.")
    return decode(stored, slot, weight.shape)


def _ema(part: Snapshot, name: str, weight: mx.array, stored: _Stored) -> mx.array:
    if "lag" in map(slot_of, stored):
        return weight.astype(mx.float32) + _slot(stored, "lag", name, weight)
    return _slot(stored, "average", name, weight)


def _asgd(part: Snapshot, name: str, weight: mx.array, stored: _Stored) -> mx.array:
    count = stored.get(COUNT, part.scalars.get("step", mx.array(0)))
    slots = {COUNT: count, "average": _slot(stored, "average", name, weight)}
    return ASGD.average(weight, slots, Values(_NO_FLAGS))


def _schedule_free(part: Snapshot, name: str, weight: mx.array, stored: _Stored) -> mx.array:
    o = Values(_NO_FLAGS, {"momentum": BETA.on_device(_beta(part, name, weight), mx.array(0))})
    slots = {"lead": _slot(stored, "lead", name, weight)}
    return ScheduleFreeSgd.average(exact_weight(weight, stored.get(RESIDUAL)), slots, o)


def _beta(part: Snapshot, name: str, weight: mx.array) -> float:
    option = "betas" if "betas" in part.options else "momentum"
    value = part.options.get(option)
    groups = part.options.get("groups", [])
    for selector, pairs in groups:
        if option in (overrides := dict(pairs)):
            if isinstance(selector, dict):
                raise _needs_code(part, f"a function chose the parameters with other {option}")
            value = overrides[option] if selects(selector, name, weight) else value
    beta = value[0] if isinstance(value, list) else value
    if not isinstance(beta, int | float):
        raise _needs_code(part, f"its {option} followed a schedule")
    return beta


def _needs_code(part: Snapshot, reason: str) -> CheckpointError:
    return CheckpointError(
        f"{part.kind}'s average cannot be computed from the file alone, since {reason}. "
        "Build the optimizer, load the checkpoint, and save `averaged_parameters(model)`."
    )


_AVERAGES: dict[str, Callable[[Snapshot, str, mx.array, _Stored], mx.array]] = {
    "Ema": _ema,
    "ASGD": _asgd,
    "ScheduleFreeAdamW": _schedule_free,
    "ScheduleFreeSgd": _schedule_free,
}
