"""Decides which options hold after a load: the file's numbers, and the program's code."""

import warnings
from itertools import product
from typing import Any

import mlx.core as mx

from mlx_optim.errors import CheckpointError
from mlx_optim.kernels.rule import Rule
from mlx_optim.options.settings import ANCHORS, COMMON, Settings, describe
from mlx_optim.options.values import Values
from mlx_optim.precision.residual import RESIDUAL
from mlx_optim.precision.slots import slot_of
from mlx_optim.quirks.tracing import is_transforming
from mlx_optim.state.store import Store
from mlx_optim.storage.snapshot import CLOCK, COUNT, Snapshot
from mlx_optim.tree.paths import Path, dotted


def resumed_options(settings: Settings, snapshot: Snapshot) -> dict[str, Any]:
    """The options to go on with. Numbers may have changed during the run; flags must agree."""
    values = dict(settings.values)
    for name, saved in snapshot.options.items():
        if name == ANCHORS:
            continue
        if name not in values:
            raise CheckpointError(f"The file has an option {name!r} that this optimizer lacks.")
        own, option = values[name], settings.declared[name]
        if saved == describe(own) or name in ("precision", "skip_nonfinite"):
            continue
        is_number = option.is_numeric(saved if own is None else own)
        if name in COMMON or (is_number and _has_code(saved)):
            _warn(name, saved, own, "this optimizer's, since a file holds no code")
        elif is_number:
            if option.is_scheduled(own):
                _warn(name, saved, own, "the file's")
            values[name] = saved
        else:
            raise CheckpointError(f"The file has {name}={saved!r}, but this optimizer has {own!r}.")
    lr = snapshot.scalars.get("learning_rate")
    if isinstance(values.get("lr"), float) and lr is not None and lr.shape == ():
        saved_lr = lr.astype(mx.float32).item()
        if saved_lr != mx.array(values["lr"]).item():
            values["lr"] = saved_lr
    return values


def _has_code(described: Any) -> bool:
    items = described if isinstance(described, list) else [described]
    return any(isinstance(item, dict) for item in items)


def _warn(name: str, saved: Any, own: Any, winner: str) -> None:
    warnings.warn(
        f"The file was saved with {name}={saved}, but this optimizer has {describe(own)}. "
        f"Going on with {winner}.",
        stacklevel=4,
    )


def check_slot_names(rule: type[Rule], settings: Settings, snapshot: Snapshot) -> None:
    """For a state of unknown origin, check that this rule could have written its slots."""
    variants = [settings.variant((0, at)) for at in range(len(settings.option_sets))]
    shapes = [shape for axes in range(5) for shape in product((2, 1 << 20), repeat=axes)]
    declared = [rule.slots(shape, Values(v)) for v in variants for shape in shapes]
    possible = list(map(set, declared))
    divisors = {name for each in declared for name in each if each[name].kind == "non_negative"}
    if not any(possible):  # MLX and mlx-rs keep an unused slot for SGD without momentum
        possible.append({"v"})
    for path, slots in snapshot.slots.items():
        names = set(map(slot_of, slots))
        names -= {COUNT, CLOCK, RESIDUAL, *rule.RUNNING}
        if names not in possible:
            raise CheckpointError(
                f"The state has the slots {sorted(names)} for {dotted(path)!r}, "
                f"but {rule.__name__} with these options keeps {sorted(possible[3])}."
            )
        for name in divisors & slots.keys():
            if mx.any(slots[name] < 0):
                raise CheckpointError(
                    f"The state's {name} for {dotted(path)!r} is negative, as {rule.__name__}'s "
                    "never is. Is it another optimizer's?"
                )


def warn_if_weights(store: Store, paths: list[Path], parameters: list[mx.array]) -> None:
    """Warn if a loaded momentum equals the weights.

    An mlx-rs file with one momentum per parameter has the same layout as a file of weights.
    """
    if store.kind not in ("Lion", "Sgd") or is_transforming() or store.tree["step"] != 0:
        return
    for path, parameter in zip(paths, parameters):
        slots = [x for name, x in store.entries.get(path, {}).items() if name in ("m", "v")]
        if len(slots) == 1 and parameter.any() and mx.array_equal(slots[0], parameter):
            return warnings.warn(
                f"The loaded momentum of {dotted(path)!r} equals its weights. Was a file of "
                f"weights loaded as the state of {store.kind}? `state = {{}}` starts again.",
                stacklevel=2,
            )
